import random

import numpy as np
import pytest

from shardflow.meter import Meter
from shardflow.storage import Cache, Storage, StoredFile

DATA = np.random.default_rng(0).bytes(500_000)


def disk_bytes(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


@pytest.fixture
def url(bucket):
    bucket.fs.pipe(f"{bucket.url}/object", DATA)
    return f"{bucket.url}/object"


def test_no_byte_is_fetched_twice_however_ranges_overlap(bucket, url, tmp_path):
    rng, meter, seen = random.Random(0), Meter(), set()
    for _ in range(30):
        storage = Storage(bucket.options, tmp_path)
        start, stop = sorted(rng.sample(range(5000), 2))
        assert storage.read(storage.stat(url), start, stop, meter) == DATA[start:stop]
        seen.update(range(start, stop))
    assert meter.counts["bytes_fetched"] == bucket.proxy.bytes_sent() == len(seen)


def test_an_object_written_again_is_fetched_again(bucket, url, tmp_path):
    storage = Storage(bucket.options, tmp_path)
    storage.read(storage.stat(url), 0, 100, Meter())
    bucket.fs.pipe(url, DATA[::-1])
    assert storage.read(storage.stat(url), 0, 100, Meter()) == DATA[::-1][:100]


def test_a_damaged_entry_is_not_served(bucket, url, tmp_path):
    storage = Storage(bucket.options, tmp_path)
    storage.read(storage.stat(url), 0, 1000, Meter())
    [entry] = tmp_path.glob("*/*/*")
    entry.write_bytes(entry.read_bytes()[:500])
    assert storage.read(storage.stat(url), 0, 1000, Meter()) == DATA[:1000]


def test_the_limit_holds_and_evicts_only_the_caches_own_least_used_entries(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    cache, buffer = Cache(tmp_path, 100_000), memoryview(bytearray(20_000))
    files = [StoredFile(f"s3://bucket/{number}", len(DATA), "v1") for number in range(20)]
    for file in files:
        cache.save(file, 0, memoryview(DATA)[:20_000])
        assert cache.load(files[0], 0, buffer) == []
        assert disk_bytes(tmp_path) <= 100_000
    cache.save(files[1], 0, memoryview(DATA))
    assert cache.load(files[1], 0, buffer) == [(0, 20_000)]
    assert cache.load(files[-1], 0, buffer) == [] and buffer == DATA[:20_000]
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_a_cache_folder_that_cannot_be_made_is_an_error(bucket, url, tmp_path):
    (tmp_path / "file").write_text("")
    storage = Storage(bucket.options, tmp_path / "file")
    with pytest.raises(NotADirectoryError, match="file"):
        storage.read(storage.stat(url), 0, 10, Meter())
