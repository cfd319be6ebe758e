"""0.9's steps on files, where shardflow is stricter than torchdata, and its other deliberate differences."""

import bz2
import csv
import gzip
import io
import json
import lzma
import os
import subprocess
import sys
import tarfile
import traceback
import zipfile
from itertools import islice

import pytest
import torch

import shardflow as sf
from shardflow.datapipes import functional_datapipe
from shardflow.datapipes.iter import FileLister, FSSpecFileLister, IterableWrapper, IterDataPipe
from tests.support.ranks import run_ranks

OPENERS = {
    "text": lambda path: IterableWrapper([str(path)]).open_files(),
    "binary": lambda path: IterableWrapper([str(path)]).open_files_by_fsspec("rb"),
    "torch's": lambda path: torch.utils.data.datapipes.iter.FileOpener([str(path)], encoding="utf-8"),
}


def written(path, data):
    path.write_bytes(data)
    return path


def tar_of(members):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for name, data in members:
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


@pytest.mark.parametrize("opened", OPENERS.values(), ids=OPENERS)
def test_a_byte_order_mark_crlf_and_quoted_line_breaks_are_read_right(opened, tmp_path):
    table = written(tmp_path / "a.csv", '\ufeff"id",text\r\n1,"a\r\nb\n\nc"\r\n2,é\u2028\r\n'.encode())
    assert list(opened(table).parse_csv_as_dict()) == [
        {"id": "1", "text": "a\r\nb\n\nc"},
        {"id": "2", "text": "é\u2028"},
    ]
    lines = written(tmp_path / "a.txt", "\ufeffa\r\n\r\nb\x0c".encode())
    assert list(opened(lines).readlines(decode=True, return_path=False)) == ["a", "", "b\x0c"]
    value = written(tmp_path / "a.json", '\ufeff{"a":\r\n"é"}'.encode())
    assert list(opened(value).parse_json_files()) == [(str(value), {"a": "é"})]


@pytest.mark.parametrize("opened", OPENERS.values(), ids=OPENERS)
def test_undecodable_bytes_and_broken_files_are_errors_that_name_the_file(opened, tmp_path):
    latin = written(tmp_path / "latin.txt", '"café"'.encode("latin-1"))
    for pipe in opened(latin).parse_csv(), opened(latin).readlines(decode=True), opened(latin).parse_json_files():
        with pytest.raises(UnicodeDecodeError, match=r"latin\.txt.*encoding="):
            list(pipe)
    with pytest.raises(csv.Error, match=r"line 3.*open\.csv"):
        list(opened(written(tmp_path / "open.csv", b'a,b\n1,"2\n3,4\n')).parse_csv())
    with pytest.raises(csv.Error, match=r"delimiter=.*line 2.*wide\.csv"):
        list(opened(written(tmp_path / "wide.csv", b"a;b\n1;2,5\n")).parse_csv_as_dict())
    with pytest.raises(json.JSONDecodeError, match=r"cut\.json"):
        list(opened(written(tmp_path / "cut.json", b'{"a"')).parse_json_files())


def test_another_encoding_is_read_when_it_is_named(tmp_path):
    path = written(tmp_path / "wide.csv", "é;1\r\nü;2\r\n".encode("utf-16"))
    assert list(OPENERS["binary"](path).parse_csv(encoding="utf-16", delimiter=";")) == [["é", "1"], ["ü", "2"]]


def test_decompress_knows_each_kind_by_its_ending(tmp_path):
    for ending, module in {"gz": gzip, "bz2": bz2, "xz": lzma}.items():
        pipe = OPENERS["binary"](written(tmp_path / f"a.{ending}", module.compress(b"data"))).decompress().shuffle()
        assert list(sf.DataLoader2(pipe.map(lambda pair: pair[1].read()), num_workers=1)) == [b"data"]
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("inner", "data")
    assert [each.read("inner") for _, each in OPENERS["binary"](tmp_path / "a.zip").decompress()] == [b"data"]
    with pytest.raises(RuntimeError, match=r"a\.raw.*file_type"):
        list(OPENERS["binary"](written(tmp_path / "a.raw", b"")).decompress())


def test_a_cut_tar_or_a_repeated_field_is_an_error_and_macos_files_are_passed_over(tmp_path):
    def samples(data):
        return list(OPENERS["binary"](written(tmp_path / "a.tar", data)).load_from_tar().webdataset())

    whole = tar_of([("1.jpg", b"j"), ("._1.cls", b"?"), ("1.cls", b"c"), ("2.jpg", b"k")])
    assert [list(sample) for sample in samples(whole)] == [["__key__", ".jpg", ".cls"], ["__key__", ".jpg"]]
    with pytest.raises(sf.CorruptDataError, match=r"a\.tar is truncated"):
        samples(whole[:2048])
    with pytest.raises(sf.CorruptDataError, match=r"1\.jpg comes twice"):
        samples(tar_of([("1.jpg", b"j"), ("1.jpg", b"k")]))
    with pytest.raises(TypeError, match="mode='rb'"):
        list(OPENERS["text"](tmp_path / "a.tar").load_from_tar())


def test_tars_are_read_in_the_workers(tmp_path):
    paths = [str(written(tmp_path / f"{n}.tar", tar_of([(f"{n}.cls", b"c")]))) for n in range(4)]
    members = IterableWrapper(paths).sharding_filter().open_files_by_fsspec("rb").load_from_tar()
    pipe = members.map(lambda member: (member[0], os.getpid())).webdataset().map(lambda sample: sample[".cls"])
    assert len(set(sf.DataLoader2(pipe, num_workers=2)) - {os.getpid()}) == 2


def test_a_shuffle_of_many_files_holds_none_open(tmp_path):
    paths = [str(written(tmp_path / "a", b"a"))] * 3000
    streams = list(IterableWrapper(paths).open_files().shuffle())
    assert len(os.listdir("/proc/self/fd")) < 1000
    assert streams[-1][1].read() == "a"


def test_remote_files_are_listed_streamed_and_sought_with_no_secret_in_errors(bucket, tmp_path):
    rows = [[str(number), "x" * 200] for number in range(12_000)]
    (tmp_path / "inner").mkdir()
    written(tmp_path / "inner" / "c.csv", b"deeper")
    written(tmp_path / "a.csv", "".join(",".join(row) + "\n" for row in rows).encode())
    written(tmp_path / "b.tar.gz", gzip.compress(tar_of([("1.txt", b"one")])))
    url = bucket.upload(tmp_path)

    def opened(mask):
        files = FSSpecFileLister(url, mask, **bucket.options).sharding_filter()
        return files.open_files_by_fsspec("rb", **bucket.options)

    assert list(FSSpecFileLister(url, **bucket.options)) == [f"{url}/{name}" for name in ("a.csv", "b.tar.gz", "inner")]
    assert list(FSSpecFileLister(f"{url}/a.csv", **bucket.options)) == [f"{url}/a.csv"]
    assert list(sf.DataLoader2(opened("*.csv").parse_csv(), num_workers=2)) == rows
    assert [stream.read() for _, stream in opened("*.gz").decompress().load_from_tar()] == [b"one"]
    ((_, stream),) = opened("*.csv")
    assert (stream.seek(-3, 2), stream.read(), stream.seek(0), stream.read(2))[1::2] == (b"xx\n", b"0,")

    missing = IterableWrapper([f"{url}/none"]).open_files_by_fsspec(**bucket.options)
    for pipe in missing, opened("*.csv").parse_json_files().map(len):
        with pytest.raises((FileNotFoundError, ValueError)) as caught:
            list(pipe)
        assert bucket.options["secret"] not in "".join(traceback.format_exception(caught.value)) + repr(pipe)


def test_the_distributed_service_drops_surplus_records_only_after_fullsync():
    def on_rank():
        pipe = IterableWrapper(range(7)).sharding_filter()
        return [
            len(list(sf.DataLoader2(each, None, sf.DistributedReadingService()))) for each in (pipe, pipe.fullsync())
        ]

    assert run_ranks(2, on_rank) == [[4, 3], [3, 3]]


@pytest.mark.parametrize("stage", ["bucketbatch", "max_token_bucketize"])
def test_bucketed_batches_keep_ranks_in_step_and_resume(stage):
    def make():
        words = IterableWrapper(["x" * (1 + n % 2 * 6 + n % 3) + f"{n:02}" for n in range(61)]).sharding_filter()
        options = {"sort_key": sorted, "batch_num": 2} if stage == "bucketbatch" else {"buffer_size": 5}
        return sf.DataLoader2(getattr(words, stage)(5 if stage == "bucketbatch" else 30, **options).map(tuple))

    def on_rank():
        whole, loader, resumed = list(make()), make(), make()
        head = list(islice(loader, 3))
        resumed.load_state_dict(loader.state_dict())
        assert head + list(resumed) == whole
        return whole

    first, second = run_ranks(2, on_rank)
    assert len(first) == len(second)
    assert sorted(int(word[-2:]) for batch in first + second for word in batch) == list(range(61))


def test_pin_memory_pins_in_the_rank_process_or_not_at_all(monkeypatch):
    def pinned():
        batches = IterableWrapper(range(4)).batch(2).map(sum)
        return list(sf.DataLoader2(batches.pin_memory("dev", lambda *args: (os.getpid(), *args)), num_workers=1))

    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
    assert pinned() == [1, 5]
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    assert pinned() == [(os.getpid(), 1, "dev"), (os.getpid(), 5, "dev")]


def test_a_missing_name_says_what_to_use_and_is_free_for_a_users_own_stage(monkeypatch):
    for statement in "import shardflow.datapipes.map", "from shardflow.datapipes.iter.util.header import Header":
        with pytest.raises(ImportError, match="is not in shardflow; use "):
            exec(statement)
    with pytest.raises(AttributeError, match="use enumerate"):
        FileLister(".").add_index()
    monkeypatch.setattr(IterDataPipe, "functions", dict(IterDataPipe.functions))

    @functional_datapipe("add_index")
    class Own(IterDataPipe):
        def __init__(self, source):
            self.source = source

        def __iter__(self):
            return enumerate(self.source)

    assert list(IterableWrapper("ab").add_index()) == [(0, "a"), (1, "b")]


def test_importing_shardflow_alone_takes_no_name_of_torchdatas_from_torchs_pipes():
    script = """
import shardflow, torch
names = torch.utils.data.IterDataPipe.functions
assert shardflow.IterableWrapper([]).readlines and "readlines" not in names
assert shardflow.datapipes.iter.LineReader and "readlines" in names
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)
