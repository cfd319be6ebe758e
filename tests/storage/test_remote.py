import pickle
import threading
import time
import traceback
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardflow.meter import Meter
from shardflow.storage import FileChangedError, Request, Storage, StorageError, StoredFile
from shardflow.storage.download import coalesce
from tests.support import s3

DATA = np.random.default_rng(0).bytes(1_000_000)


@pytest.fixture(params=["s3", "signed http"])
def stored(request, bucket, impatient):
    """A storage, and a file of DATA behind the proxy."""
    url = f"{bucket.url}/object.bin"
    bucket.fs.pipe(url, DATA)
    storage = Storage(bucket.options)
    if request.param != "s3":
        storage, url = Storage(), type(bucket.fs)(**bucket.options).sign(url, 600)
    file = storage.find([url])[0]
    bucket.proxy.reset()
    return storage, file


def whole(storage, file):
    return bytes(storage.read(file, 0, file.size, Meter()))


def report(error):
    return "".join(traceback.format_exception(error)) + str(pickle.dumps(error))


def test_a_read_goes_on_from_the_byte_reached_through_cuts_errors_and_stalls(stored, bucket):
    bucket.proxy.fail("cut", after=300_000)
    bucket.proxy.fail(503, spare=1, times=2)
    bucket.proxy.fail("stall", after=200_000)
    assert whole(*stored) == DATA
    requests = bucket.proxy.requests()
    assert [request["fault"] for request in requests] == ["cut", 503, 503, "stall", None]
    assert int(requests[-1]["range"].removeprefix("bytes=").partition("-")[0]) >= 200_000


def test_a_lasting_fault_is_an_error_that_names_the_object_and_no_secret(stored, bucket, monkeypatch):
    monkeypatch.setenv("SHARDFLOW_RETRY_SECONDS", "0.3")
    bucket.proxy.fail(500, times=None)
    with pytest.raises(StorageError, match=r"gave up on \S*object.bin after \d+ tries") as raised:
        whole(*stored)
    shown = report(raised.value) + repr(stored)
    assert s3.SECRET not in shown and s3.KEY not in shown and "Signature" not in shown


@pytest.mark.parametrize("replacement", [DATA[::-1], DATA[:10], None], ids=["same size", "shorter", "gone"])
@pytest.mark.parametrize("was_read", [False, True])
def test_an_object_that_changed_is_an_error(stored, bucket, replacement, was_read):
    storage, file = stored
    if was_read:
        storage.read(file, 0, 10, Meter())
    bucket.fs.rm(f"{bucket.url}/object.bin")
    if replacement:
        bucket.fs.pipe(f"{bucket.url}/object.bin", replacement)
    with pytest.raises(FileChangedError, match=r"object\.bin"):
        storage.read(file, 500, 600, Meter())


def test_listing_and_writing_are_retried_too(bucket):
    storage = Storage(bucket.options)
    for method in "GET", "HEAD", "PUT":
        bucket.proxy.fail(503, method=method, times=2)
    with storage.create(f"{bucket.url}/folder/a") as file:
        file.write(b"abc")
    assert [whole(storage, file) for file in storage.find([f"{bucket.url}/folder"])] == [b"abc"]


@pytest.mark.parametrize("tail", ["", "/a.parquet", "/*.parquet"])
def test_no_bucket_and_no_credentials_each_say_so(bucket, s3_server, tail):
    with pytest.raises(FileNotFoundError, match=r"the bucket of s3://no-such-bucket.* does not exist"):
        Storage(bucket.options).find([f"s3://no-such-bucket{tail}"])
    with pytest.raises(PermissionError, match=f"no credentials for {bucket.url}"):
        Storage({"endpoint_url": bucket.proxy.endpoint}).find([bucket.url + tail])
    if s3_server.kind != "moto":  # which lets anyone in
        with pytest.raises(PermissionError, match="was denied") as raised:
            Storage(bucket.options | {"secret": "mistyped" + "-secret"}).find([bucket.url + tail])
        assert "mistyped-secret" not in report(raised.value)


def test_a_misspelt_option_is_not_retried(bucket):
    with pytest.raises(StorageError, match="secrte"):
        Storage(bucket.options | {"secrte": "x"}).find([bucket.url])


def test_requests_run_side_by_side_and_come_back_in_order(stored, bucket):
    storage, file = stored
    bucket.proxy.reset(delay=0.2)
    requests = [Request(file, [(start, start + 10)], start) for start in range(24_000, 0, -1000)]
    results = storage.map_fetched(lambda request, data: (request.tag, bytes(data[0])), requests, Meter(), 1 << 20)
    assert list(results) == [(each.tag, DATA[each.tag : each.tag + 10]) for each in requests]
    assert bucket.proxy.round_trips() < len(requests) / 2


def test_a_long_range_is_fetched_in_pieces(bucket):
    data = np.random.default_rng(0).bytes(8 << 20)
    bucket.fs.pipe(url := f"{bucket.url}/long.bin", data)
    storage = Storage(bucket.options)
    [file] = storage.find([url])
    bucket.proxy.reset()
    assert whole(storage, file) == data and len(bucket.proxy.requests()) == 2


@pytest.mark.parametrize("name", ["plain", "a b+c%2F=é&d#e;f/g"])
def test_one_signature_serves_the_ranges_of_an_object_until_it_is_old(bucket, monkeypatch, name):
    bucket.fs.pipe(url := f"{bucket.url}/{name}", DATA)
    storage = Storage(bucket.options)
    file = storage.stat(url)

    def signatures():
        bucket.proxy.reset()
        for start in range(0, 5000, 1000):
            assert storage.read(file, start, start + 700, Meter()) == DATA[start : start + 700]
        requests = bucket.proxy.requests()
        assert len(requests) == 5
        return {request["call"] for request in requests}

    monkeypatch.setattr("shardflow.storage.s3._SIGNATURE_SECONDS", 0)
    assert len(signatures()) == 5
    monkeypatch.setattr("shardflow.storage.s3._SIGNATURE_SECONDS", 60)
    assert len(signatures()) == 1


@pytest.mark.parametrize("status", [301, 400, 403, 503])
def test_a_refused_signature_is_made_anew_and_a_second_refusal_is_explained(bucket, impatient, status):
    bucket.fs.pipe(url := f"{bucket.url}/object.bin", DATA)
    storage = Storage(bucket.options)
    storage.read(file := storage.stat(url), 0, 10, Meter())
    bucket.proxy.reset()
    bucket.proxy.fail(status)
    assert storage.read(file, 10, 20, Meter()) == DATA[10:20]
    assert len({request["call"] for request in bucket.proxy.requests()}) == 2
    bucket.proxy.fail(403, times=None)
    with pytest.raises(PermissionError, match="was denied") as raised:
        storage.read(file, 20, 30, Meter())
    assert s3.KEY not in report(raised.value)


@pytest.mark.parametrize("result_bytes", [1500, 5000, 50_000])
def test_downloads_and_their_larger_results_together_stay_within_the_bound(stored, result_bytes):
    (storage, file), meter, worked = stored, Meter(), []
    requests = [Request(file, [(start, start + 1000)], start, result_bytes) for start in range(0, 24_000, 1000)]
    results = storage.map_fetched(lambda request, data: worked.append(1) or bytes(data[0]), requests, meter, 12_000)
    for taken, data in enumerate(results):
        time.sleep(0.01)
        unpacked = len(worked)
        held = (unpacked - taken) * result_bytes + meter.counts["bytes_fetched"] - unpacked * 1000
        assert data == DATA[taken * 1000 :][:1000] and held <= 12_000 + 2 * result_bytes
    assert taken == 23


@settings(deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(0, 3000), st.integers(0, 200)), max_size=20))
def test_coalescing_covers_every_range_and_wastes_little(pairs):
    runs = coalesce((start, start + length) for start, length in pairs)
    wanted = {byte for start, length in pairs for byte in range(start, start + length)}
    covered = [byte for start, stop in runs for byte in range(start, stop)]
    assert covered == sorted(set(covered)) and wanted <= set(covered)
    assert len(covered) <= 1.04 * len(wanted)


@contextmanager
def serving(handler):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.handle_error = lambda *_: None  # we hang up once we have our range
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.mark.parametrize("protocol", ["http", "s3"])
@pytest.mark.parametrize("sent", [None, (1000, 900_000), (5001, 6000)], ids=["all", "more", "less"])
def test_a_server_that_sends_another_range_never_gives_wrong_bytes(protocol, sent):
    class Handler(SimpleHTTPRequestHandler):
        def do_GET(self):
            start, stop = sent or (0, len(DATA))
            self.send_response_only(206 if sent else 200)
            self.send_header("Content-Length", stop - start)
            if sent:
                self.send_header("Content-Range", f"bytes {start}-{stop - 1}/{len(DATA)}")
            self.end_headers()
            self.wfile.write(DATA[start:stop])

    with serving(Handler) as endpoint:
        storage = Storage(s3.storage_options(endpoint) if protocol == "s3" else None)
        file = StoredFile("s3://bucket/a" if protocol == "s3" else f"{endpoint}/a", len(DATA), "1")
        for _ in range(2):
            if sent and sent[0] > 5000:
                with pytest.raises(StorageError, match="from 5001 on, not from 5000"):
                    storage.read(file, 5000, 6000, Meter())
            else:
                assert storage.read(file, 5000, 6000, Meter()) == DATA[5000:6000]


def test_a_plain_web_server_without_ranges_can_be_read(tmp_path):
    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

    for name in "a.bin", "b.bin", "_hidden.bin":
        (tmp_path / name).write_bytes(DATA)
    with serving(partial(Handler, directory=tmp_path)) as url:
        storage = Storage()
        for path in f"{url}/*.bin", f"{url}/", url + "/{a,b}.bin":
            files = storage.find([path])
            assert [file.name for file in files] == ["a.bin", "b.bin"]
        assert storage.read(files[1], 300_000, 400_000, Meter()) == DATA[300_000:400_000]
        with pytest.raises(FileNotFoundError, match=r"missing\.bin"):
            storage.find([f"{url}/missing.bin"])
