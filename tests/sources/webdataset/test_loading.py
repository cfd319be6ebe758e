"""Shards through the public API."""

import gzip
import os
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
import webdataset

import shardflow as sf
from shardflow.errors import CorruptDataError
from shardflow.sources.index import write_index
from shardflow.sources.webdataset import WebDatasetFiles
from tests.support.ranks import run_ranks
from tests.support.tars import numbered_members, tar_bytes, webdataset_samples


def key_of(sample):
    return sample["__key__"]


def comparable(sample):
    """Images as lists, and without the `__local_path__` that webdataset adds for its cache."""
    values = {name: value for name, value in sample.items() if name != "__local_path__"}
    return {name: np.asarray(value).tolist() if name == "png" else value for name, value in values.items()}


@pytest.fixture(params=["compressed.tar", "mpdata.tar", "sample.tgz"])
def corpus_shard(request):
    if "SHARDFLOW_CORPUS" not in os.environ:
        pytest.skip("needs SHARDFLOW_CORPUS")
    return str(Path(os.environ["SHARDFLOW_CORPUS"], "webdataset", request.param).absolute())


def test_the_corpus_reads_as_in_webdataset_raw_and_decoded(corpus_shard):
    oracle = webdataset.WebDataset(corpus_shard, shardshuffle=False)
    assert list(map(comparable, sf.read_webdataset(corpus_shard))) == list(map(comparable, oracle))
    decoded = sf.read_webdataset(corpus_shard).decode()
    assert list(map(comparable, decoded)) == list(map(comparable, oracle.decode("pil")))


def test_the_corpus_reads_as_in_webdataset_after_sharding_and_a_sort(corpus_shard):
    def on_rank():
        shared = sf.read_webdataset(corpus_shard).sharding_filter()
        with sf.DataLoader2(shared) as plain, sf.DataLoader2(shared.global_sort("__key__", descending=True)) as ordered:
            return list(plain), list(ordered)

    expected = webdataset_samples(Path(corpus_shard))
    shares, ranges = zip(*run_ranks(2, on_rank), strict=True)
    assert shares == (expected[::2], expected[1::2])
    assert ranges[0] + ranges[1] == sorted(expected, key=key_of, reverse=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Samples 0 to 119 in shards of unequal size, one compressed and one empty, with an index."""
    folder = tmp_path_factory.mktemp("shards")
    for number, ids in enumerate([range(50), range(50, 53), range(0), range(53, 90), range(90, 120)]):
        data = tar_bytes(numbered_members(ids, 30_000))
        (folder / f"{number}.tar").write_bytes(gzip.compress(data) if number == 3 else data)
    write_index(WebDatasetFiles(folder), folder / "shards.index")
    return folder


@pytest.fixture(params=["no index", "index"])
def options(request, folder):
    return {"index": folder / "shards.index"} if request.param == "index" else {}


def ids_of(batches):
    return [batch["json"]["id"].tolist() for batch in batches]


def test_ranks_get_each_sample_once_in_equal_steps_on_any_number_of_workers(folder, options):
    def on_rank(num_workers):
        pipe = sf.read_webdataset(folder, **options).shuffle().sharding_filter().decode().map(dict).batch(8).collate()
        with sf.DataLoader2(pipe, num_workers=num_workers) as loader:
            return ids_of(loader)

    ranks = run_ranks(2, on_rank, 0)
    assert len(ranks[0]) == len(ranks[1]) and run_ranks(2, on_rank, 2) == ranks
    assert sorted(number for batches in ranks for batch in batches for number in batch) == list(range(120))


@pytest.mark.parametrize("shuffled", [False, True])
def test_resuming_at_any_step_gives_the_rest(folder, options, shuffled):
    def make():
        pipe = sf.read_webdataset(folder, **options)
        return sf.DataLoader2((pipe.shuffle() if shuffled else pipe).decode().batch(10).collate())

    with make() as loader:
        steps = [(batch, loader.state_dict()) for batch in loader]
    for step, (_, state) in enumerate(steps, 1):
        with make() as resumed:
            resumed.load_state_dict(state)
            assert ids_of(resumed) == ids_of(batch for batch, _ in steps[step:])


def test_a_sort_by_a_raw_or_decoded_field_keeps_samples_whole(folder, options):
    expected = sorted(webdataset_samples(*sorted(folder.glob("*.tar"))), key=lambda sample: sample["cls"])
    samples = sf.read_webdataset(folder, **options)
    assert list(samples.global_sort("cls")) == list(samples.global_sort("cls", memory_limit=2 << 20)) == expected
    assert list(map(key_of, samples.decode().global_sort("cls"))) == list(map(key_of, expected))


def test_an_index_gives_a_length(folder):
    assert len(sf.read_webdataset(folder, index=folder / "shards.index").decode()) == 120
    with pytest.raises(TypeError):
        len(sf.read_webdataset(folder))


def test_a_truncated_shard_is_an_error_or_is_counted_with_steps_kept_equal(tmp_path):
    for number in range(4):
        data = tar_bytes(numbered_members(range(number * 20, number * 20 + 20)))
        (tmp_path / f"{number}.tar").write_bytes(data[: data.index(b"000025.cls")] if number == 1 else data)

    def on_rank():
        pipe = sf.read_webdataset(tmp_path, on_error="skip").sharding_filter().decode().batch(4).collate()
        with sf.DataLoader2(pipe) as loader:
            batches = []
            for batch in loader:
                dist.all_reduce(torch.ones(1))
                batches.append(batch)
            return ids_of(batches), loader.stats().skipped

    with pytest.raises(CorruptDataError, match=r"1\.tar is truncated"):
        list(sf.read_webdataset(tmp_path))
    (first, first_skipped), (second, second_skipped) = run_ranks(2, on_rank)
    assert len(first) == len(second) and first_skipped + second_skipped == 1
    assert sorted(number for batch in first + second for number in batch) == [*range(25), *range(40, 80)]


def test_a_sample_that_cannot_be_decoded_is_skipped_only_on_request_and_counted(tmp_path):
    (tmp_path / "a.tar").write_bytes(tar_bytes([("1.cls", b"1"), ("2.jpg", b"\xff\xd8"), ("3.cls", b"3")]))
    with pytest.raises(CorruptDataError, match=r"field 'jpg' of sample '2' in .*a\.tar"):
        list(sf.read_webdataset(tmp_path).decode())
    with sf.DataLoader2(sf.read_webdataset(tmp_path).decode(on_error="skip")) as loader:
        assert list(map(key_of, loader)) == ["1", "3"] and loader.stats().skipped == 1


def test_scattered_files_give_an_error_before_any_half_sample(tmp_path):
    (tmp_path / "a.tar").write_bytes(tar_bytes((name, b"x") for name in ("1.jpg", "2.jpg", "1.txt", "2.txt")))
    with pytest.raises(ValueError, match=r"a\.tar: the files of sample '1'"):
        next(iter(sf.read_webdataset(tmp_path)))


def test_the_first_batch_of_many_indexed_shards_takes_few_round_trips(bucket, tmp_path):
    for number in range(100):
        (tmp_path / f"{number:03d}.tar").write_bytes(tar_bytes(numbered_members(range(number * 4, number * 4 + 4))))
    url, index = bucket.upload(tmp_path), f"{bucket.url}/shards.index"
    write_index(WebDatasetFiles(url, storage_options=bucket.options), index)
    bucket.proxy.reset(delay=0.05)
    with sf.DataLoader2(sf.read_webdataset(url, index=index, storage_options=bucket.options).batch(8)) as loader:
        assert len(next(iter(loader))) == 8 and bucket.proxy.round_trips() < 10
    assert not any("list-type" in request["path"] for request in bucket.proxy.requests())


def test_fields_decoded_ahead_on_threads_keep_their_order_and_a_fault_waits_its_turn(tmp_path):
    members = [
        (f"{number:03}.{field}", data)
        for number in range(300)
        for field, data in [("txt.gz", b"bad" if number == 200 else gzip.compress(b"%d" % number)), ("bin", b"raw")]
    ]
    (tmp_path / "a.tar").write_bytes(tar_bytes(members))
    expected = [(str(number), b"raw") for number in range(300)]
    found = []
    with pytest.raises(CorruptDataError, match="sample '200'"):
        found.extend((sample["txt.gz"], sample["bin"]) for sample in sf.read_webdataset(tmp_path).decode())
    assert found and found == expected[: len(found)]
    skipping = list(sf.read_webdataset(tmp_path).decode(on_error="skip"))
    assert [(sample["txt.gz"], sample["bin"]) for sample in skipping] == expected[:200] + expected[201:]
    assert {type(sample["bin"]) for sample in skipping} == {bytes}
