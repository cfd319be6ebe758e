import pickle
import threading
import time
import traceback
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardflow.meter import Meter
from shardflow.storage import FileChangedError, Request, Storage, StorageError
from shardflow.storage.download import coalesce
from shardflow.threads import pool_size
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
def test_an_object_that_changed_is_an_error(stored, bucket, replacement):
    storage, file = stored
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


def test_a_long_range_is_cut_finer_when_it_is_wanted_at_once(bucket):
    data = np.random.default_rng(0).bytes(8 << 20)
    bucket.fs.pipe(url := f"{bucket.url}/long.bin", data)
    storage = Storage(bucket.options)
    [file] = storage.find([url])
    bucket.proxy.reset()
    assert whole(storage, file) == data and len(bucket.proxy.requests()) == 2

    bucket.proxy.reset(delay=0.5)  # so that the short ones are still ahead of it when it starts
    requests = [Request(file, [(0, stop)], None) for stop in [1] * pool_size() * 2 + [file.size]]
    *_, last = storage.map_fetched(lambda _, buffers: bytes(buffers[0]), requests, Meter(), 1 << 30)
    assert last == data and len(bucket.proxy.requests()) == len(requests)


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


def test_a_plain_web_server_without_ranges_can_be_read(tmp_path):
    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

    for name in "a.bin", "b.bin", "_hidden.bin":
        (tmp_path / name).write_bytes(DATA)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        server.handle_error = lambda *_: None  # we hang up once we have our range
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            storage, url = Storage(), f"http://127.0.0.1:{server.server_port}"
            for path in f"{url}/*.bin", f"{url}/", url + "/{a,b}.bin":
                files = storage.find([path])
                assert [file.name for file in files] == ["a.bin", "b.bin"]
            assert storage.read(files[1], 300_000, 400_000, Meter()) == DATA[300_000:400_000]
            with pytest.raises(FileNotFoundError, match=r"missing\.bin"):
                storage.find([f"{url}/missing.bin"])
        finally:
            server.shutdown()
