"""Storage's promises, kept through the public API with real ranks and workers."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import shardflow as sf
from shardflow.storage import Cache, StorageError
from tests.support.parquet import ids, write_shards
from tests.support.ranks import Died, run_ranks


@pytest.fixture
def url(tmp_path, bucket):
    """20 shards of 50 records and 50 kB."""
    return bucket.upload(write_shards(tmp_path / "shards", 20, 50, width=1000, row_group_size=25))


def epoch(pipe, **options):
    with sf.DataLoader2(pipe, **options) as loader:
        return list(loader)


@pytest.mark.parametrize("context", ["fork", "spawn", "forkserver"])
def test_workers_started_after_the_parent_used_the_store_read_it_too(url, bucket, context):
    options = bucket.options

    def read_shard(number):
        return ids(sf.read_parquet(f"{url}/part-{number:03}.parquet", storage_options=options))

    assert ids(sf.read_parquet(url, storage_options=options)) == list(range(1000))
    pipe = sf.read_parquet(url, storage_options=options).header(3).flatmap(lambda record: read_shard(record["id"]))
    service = sf.MultiProcessingReadingService(1, multiprocessing_context=context)
    assert epoch(pipe, reading_service=service) == list(range(150))


def test_passing_faults_give_a_clean_run_and_a_lasting_one_names_the_object(url, bucket, impatient):
    pipe = sf.read_parquet(url, storage_options=bucket.options).shuffle().batch(64)
    clean = epoch(pipe)
    bucket.proxy.fail("cut", after=10_000)
    bucket.proxy.fail(503, match="part-007", times=2)
    bucket.proxy.fail("stall", match="part-011", after=10_000)
    assert epoch(pipe) == clean
    assert sorted(str(each["fault"]) for each in bucket.proxy.requests() if each["fault"]) == [
        "503",
        "503",
        "cut",
        "stall",
    ]
    bucket.proxy.fail(503, match="part-013", times=None)
    with pytest.raises(StorageError, match="part-013"):
        epoch(pipe)


def test_no_secret_is_in_a_repr_a_plan_or_a_state(url, bucket):
    signed = type(bucket.fs)(**bucket.options).sign(f"{url}/part-000.parquet", 600)
    for pipe in sf.read_parquet(url, storage_options=bucket.options), sf.read_parquet(signed):
        with sf.DataLoader2(pipe.batch(8)) as loader:
            next(iter(loader))
            shown = f"{pipe!r} {pipe.explain()} {loader.state_dict()} {loader.stats()}"
        assert bucket.options["secret"] not in shown and bucket.options["key"] not in shown


def test_processes_that_stop_early_exit_though_downloads_hang(url, bucket, monkeypatch):
    monkeypatch.setenv("SHARDFLOW_STALL_SECONDS", "600")
    bucket.proxy.fail("stall", match="part-002", after=10_000, times=None)
    # Each child ends by leaving the interpreter in the usual way, with its iterator open.
    script = f"""
import itertools, os, shardflow as sf, s3fs
for count in 1, 30, 60:
    if not os.fork():
        records = iter(sf.read_parquet({url!r}, storage_options={bucket.options!r}))
        print(len(list(itertools.islice(records, count))))
        break
    assert os.wait()[1] == 0
"""
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", script]  # Python warns of the fork
    result = subprocess.run(command, capture_output=True, text=True, timeout=90)
    assert (result.returncode, result.stdout.split(), result.stderr) == (0, ["1", "30", "60"], "")


def test_four_ranks_together_fetch_a_shuffled_epoch_once(tmp_path, bucket):
    folder, options = write_shards(tmp_path, 4, 3000, width=1000, row_group_size=250), bucket.options
    url = bucket.upload(folder)
    shares = run_ranks(4, lambda: ids(epoch(sf.read_parquet(url, storage_options=options).sharding_filter().shuffle())))
    assert sorted(id_ for share in shares for id_ in share) == list(range(12_000))
    assert bucket.proxy.bytes_sent() < 1.1 * sum(path.stat().st_size for path in folder.iterdir())


def cached_epoch(url, options, cache):
    pipe = sf.read_parquet(url, storage_options=options, cache=cache).sharding_filter().shuffle()
    return epoch(pipe.map(lambda record: (record["id"], record["payload"])), num_workers=2)


def die_while_caching(url, options, cache):
    Path.rename = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    list(sf.read_parquet(url, storage_options=options, cache=cache))


def test_a_small_cache_shared_by_ranks_stays_bounded_and_right_after_a_kill(url, bucket, tmp_path):
    expected = [tuple(record.values()) for record in pq.read_table(tmp_path / "shards").to_pylist()]
    cache = Cache(tmp_path / "cache", 160_000)
    assert run_ranks(1, die_while_caching, url, bucket.options, cache, errors="return") == [Died(0)]
    partials = list(tmp_path.glob("cache/*/*/partial-*"))
    for path in partials:
        path.write_bytes(bytes(path.stat().st_size))
    first, second = run_ranks(2, cached_epoch, url, bucket.options, cache)
    assert sorted(first + second) == expected
    assert partials and not any(path.exists() for path in partials)
    assert sum(path.stat().st_size for path in tmp_path.glob("cache/*/*/*")) <= 160_000


def test_a_second_run_fetches_nothing_through_the_cache(url, bucket, tmp_path):
    run_ranks(2, cached_epoch, url, bucket.options, tmp_path / "cache")
    bucket.proxy.reset()
    assert ids(sf.read_parquet(url, storage_options=bucket.options, cache=tmp_path / "cache")) == list(range(1000))
    assert bucket.proxy.bytes_sent() == 0


@pytest.mark.skipif("SHARDFLOW_CORPUS" not in os.environ, reason="needs the folder of public test files")
def test_files_of_other_writers_survive_sharding_sorting_and_writing(tmp_path):
    paths = sorted(Path(os.environ["SHARDFLOW_CORPUS"], "parquet").glob("*.parquet"))

    def job():
        results = []
        for path in paths:
            pipe = sf.read_parquet(path).sharding_filter()
            results.append([list(map(repr, epoch(each))) for each in (pipe, pipe.global_sort(repr))])
            sf.read_parquet(path).sharding_filter(contiguous=True).write_parquet(tmp_path / path.stem)
        return results

    for path, first, second in zip(paths, *run_ranks(2, job), strict=True):
        expected = list(map(repr, pq.read_table(path).to_pylist()))
        assert (first[0], second[0]) == (expected[::2], expected[1::2]), path
        assert first[1] + second[1] == sorted(expected), path
        assert list(map(repr, pq.read_table(tmp_path / path.stem).to_pylist())) == expected, path


def test_a_plain_loop_starts_with_one_request_and_a_loader_with_several(tmp_path, bucket):
    url = bucket.upload(write_shards(tmp_path / "shards", 1, 20_000, width=1000, row_group_size=1000))
    pipe = sf.read_parquet(url, storage_options=bucket.options)
    assert len(pipe) == 20_000
    counts = []
    for records in pipe, sf.DataLoader2(pipe):
        bucket.proxy.reset(delay=0.2)
        assert next(iter(records))["id"] == 0
        counts.append(sum(request["range"] is not None for request in bucket.proxy.requests()))
    assert counts[0] == 1 and counts[1] >= 4
