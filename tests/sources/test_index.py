import os
import shutil
from pathlib import Path

import pytest

from shardflow.meter import Meter
from shardflow.sources import index as index_module
from shardflow.sources.index import write_index
from shardflow.sources.parquet import ParquetFiles
from shardflow.sources.webdataset import WebDatasetFiles
from shardflow.storage import FileChangedError
from tests.support.parquet import blocks_of, ids, read, write, write_shards


@pytest.fixture
def indexed(tmp_path):
    folder = write_shards(tmp_path / "data", 4, 10, row_group_size=4)
    write_index(ParquetFiles(folder), folder / "_index")
    return folder


def test_an_index_gives_the_layout_that_the_footers_give(indexed):
    plain, pinned = ParquetFiles(indexed).open(Meter()), ParquetFiles(None, index=indexed / "_index").open(Meter())
    for name in "bounds", "files", "record_bytes", "schema", "fingerprint":
        assert str(getattr(plain, name)) == str(getattr(pinned, name))


def test_building_reports_progress(indexed):
    calls = []
    write_index(ParquetFiles(indexed), indexed / "_index", progress=lambda *call: calls.append(call))
    assert calls == [(1, 4), (2, 4), (3, 4), (4, 4)]


def test_files_added_later_are_read_only_once_the_index_is_rebuilt(indexed):
    files = ParquetFiles(indexed, index=indexed / "_index")
    write(indexed / "part-999.parquet", {"id": [40]})
    assert files.open(Meter()).bounds[-1] == 40
    write_index(ParquetFiles(indexed), indexed / "_index")
    assert files.open(Meter(), refresh=True).bounds[-1] == 41


def test_an_index_moves_with_its_data_or_alone(indexed, tmp_path, bucket):
    everything = list(range(40))
    url = bucket.upload(indexed)
    assert ids(read(None, index=f"{url}/_index", storage_options=bucket.options)) == everything
    alone = shutil.copy(indexed / "_index", tmp_path / "alone")
    assert ids(read(None, index=alone)) == everything
    moved = indexed.rename(tmp_path / "moved")
    assert ids(read(None, index=moved / "_index")) == everything
    assert ids(read(moved, index=alone)) == everything
    assert ids(read(f"{url}/*.parquet", index=alone, storage_options=bucket.options)) == everything


def test_paths_pick_among_the_indexed_files(indexed):
    index = indexed / "_index"
    assert ids(read(indexed / "part-{002..001}.parquet", index=index)) == [*range(20, 30), *range(10, 20)]
    assert ids(read(indexed / "*[03].parquet", index=index)) == [*range(10), *range(30, 40)]
    with pytest.raises(FileNotFoundError, match=r"no file in the index .* matches .*other"):
        read(indexed / "other*", index=index)


@pytest.mark.parametrize("moved", [False, True])
@pytest.mark.parametrize("change", ["size", "content", "gone"])
def test_a_pinned_file_that_changed_is_an_error(indexed, tmp_path, moved, change):
    folder = shutil.copytree(indexed, tmp_path / "copy") if moved else indexed
    path = folder / "part-002.parquet"
    data = path.read_bytes()
    path.unlink()
    if change != "gone":
        path.write_bytes(data.replace(b"payload", b"PAYLOAD") if change == "content" else b"x" + data)
    with pytest.raises(FileChangedError, match="part-002"):
        read(None, index=folder / "_index", on_error="skip")


def test_the_first_block_of_many_remote_files_takes_a_few_round_trips(tmp_path, bucket):
    url = bucket.upload(write_shards(tmp_path, 100, 2))
    write_index(ParquetFiles(url, storage_options=bucket.options), f"{url}/_index")
    files = ParquetFiles(None, index=f"{url}/_index", storage_options=bucket.options)
    bucket.proxy.reset(delay=0.3)  # long enough that requests sent together overlap on a busy machine
    assert ids(next(blocks_of(files)).records()) == [0, 1]
    requests = bucket.proxy.requests()
    assert len(requests) < 25 and not any("list-type" in request["path"] for request in requests)
    assert bucket.proxy.round_trips() < 10


def test_what_is_not_an_index_is_neither_read_nor_replaced(indexed):
    with pytest.raises(ValueError, match="not a shardflow index"):
        read(None, index=indexed / "part-000.parquet")
    with pytest.raises(FileExistsError, match="is not an index"):
        write_index(ParquetFiles(indexed), indexed / "part-000.parquet")
    with pytest.raises(FileNotFoundError, match="shardflow index"):
        read(None, index=indexed / "missing")
    with pytest.raises(ValueError, match="is an index for read_parquet"):
        WebDatasetFiles(None, index=indexed / "_index").open(Meter())


def test_a_damaged_index_is_an_error_and_never_other_records(indexed):
    data = (indexed / "_index").read_bytes()
    for offset in range(0, len(data), 13):
        for damaged in data[:offset], data[:offset] + bytes([data[offset] ^ 1]) + data[offset + 1 :]:
            (indexed / "_index").write_bytes(damaged)
            with pytest.raises(ValueError, match="index"):
                read(None, index=indexed / "_index")


def test_an_index_of_a_later_version_is_refused(indexed, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(index_module, "VERSION", 2)
        write_index(ParquetFiles(indexed), indexed / "_index")
    with pytest.raises(ValueError, match="version 2"):
        read(None, index=indexed / "_index")


def test_an_index_of_version_1_still_opens():
    index = Path(__file__).parent / "parquet/fixtures/index-v1/_index"
    assert read(None, index=index) == [{"id": 0, "year": 2020}, {"id": 1, "year": 2020}, {"id": 2, "year": 2021}]


def test_names_that_are_not_utf8_survive(tmp_path):
    write_shards(tmp_path, 1, 2)
    os.rename(tmp_path / "part-000.parquet", os.fsencode(tmp_path) + b"/\xff.parquet")
    write_index(ParquetFiles(tmp_path), tmp_path / "_index")
    assert ids(read(None, index=tmp_path / "_index")) == ids(read(tmp_path)) == [0, 1]
