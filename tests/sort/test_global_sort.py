"""`global_sort` through the public API, on the inputs that have broken other loaders' sorts."""

import os
import threading

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch.distributed as dist

import shardflow as sf
from tests.sort.oracle import dealt, order_of
from tests.support.ranks import run_ranks

ROWS = 6001
RNG = np.random.default_rng(0)
KEYS = {
    "equal": np.zeros(ROWS, np.int64),
    "skewed": np.where(RNG.random(ROWS) < 0.9, 7, RNG.integers(0, 100, ROWS)),
    "presorted": np.arange(ROWS),
    "word": RNG.choice(["a", "ab", "b"], ROWS),
}


@pytest.fixture
def path(tmp_path):
    pq.write_table(pa.table({"id": np.arange(ROWS), **KEYS}), tmp_path / "data.parquet", row_group_size=400)
    return str(tmp_path / "data.parquet")


def sorted_ids(path, key, group=None, **arguments):
    with sf.DataLoader2(sf.read_parquet(path).sharding_filter().global_sort(key, **arguments), group=group) as loader:
        return [record["id"] for record in loader]


@pytest.mark.parametrize("memory_limit", [None, 1 << 18])
@pytest.mark.parametrize("key", [["equal"], ["skewed"], ["presorted"], [("word", "descending"), "skewed"]], ids=str)
def test_hard_keys_give_a_stable_order_and_equal_shares(path, key, memory_limit):
    columns = [(KEYS[each], False) if isinstance(each, str) else (KEYS[each[0]], True) for each in key]
    expected = order_of(*((values.tolist(), descending) for values, descending in columns))
    assert run_ranks(4, lambda: sorted_ids(path, key, memory_limit=memory_limit)) == dealt(expected, 4)


def test_subgroups_sort_apart(path):
    def work():
        groups = [dist.new_group([0, 2]), dist.new_group([1, 3])]
        return sorted_ids(path, "presorted", groups[dist.get_rank() % 2], descending=dist.get_rank() % 2 == 1)

    up, down = dealt(list(range(ROWS)), 2), dealt(list(range(ROWS))[::-1], 2)
    assert run_ranks(4, work) == [up[0], down[0], up[1], down[1]]


def test_the_default_group_needs_no_backend_for_the_cpu(path, tmp_path):
    def work():
        rank = dist.get_rank()
        dist.barrier()
        dist.destroy_process_group()
        dist.init_process_group("cuda:gloo", f"file://{tmp_path}/store", rank=rank, world_size=2)
        return sorted_ids(path, "presorted")

    assert run_ranks(2, work, fresh=True) == dealt(list(range(ROWS)), 2)


def test_an_error_in_one_ranks_key_is_raised_on_all(path):
    def work():
        return sorted_ids(path, lambda record: 1 / (record["id"] - 5000))

    assert all(isinstance(error, ZeroDivisionError) for error in run_ranks(2, work, errors="return"))


@pytest.mark.parametrize("layout", ["contiguous", "interleaved"])
def test_changing_a_batch_does_not_change_the_next_epoch(path, layout):
    def work():
        pipe = sf.read_parquet(path, columns=["id"]).sharding_filter().global_sort("id", layout=layout)
        with sf.DataLoader2(pipe.batch(500).collate()) as loader:
            for batch in loader:
                batch["id"].zero_()
            return [i for batch in loader for i in batch["id"].tolist()]

    assert run_ranks(2, work) == dealt(list(range(ROWS)), 2, layout)


def test_a_cache_folder_is_not_served_once_a_file_has_changed(path, tmp_path):
    assert sorted_ids(path, "equal", cache=tmp_path / "cache") == list(range(ROWS))
    pq.write_table(pa.table({"id": [0, 1], "equal": [1, 0]}), path)
    assert sorted_ids(path, "equal", cache=tmp_path / "cache") == [1, 0]


@pytest.mark.big
@pytest.mark.timeout(600)
def test_gigabytes_of_megabyte_values_sort_within_the_limit(tmp_path):
    count, limit = 2200, 256 << 20
    keys = np.random.default_rng(0).permutation(count)
    with pq.ParquetWriter(tmp_path / "big.parquet", pa.schema({"key": pa.int64(), "value": pa.binary()})) as writer:
        for group in keys.reshape(-1, 20).tolist():
            writer.write_table(pa.table({"key": group, "value": [key.to_bytes(4) * 250_000 for key in group]}))

    def work():
        process, done = psutil.Process(), threading.Event()
        sizes = [process.memory_info().rss]

        def watch():
            while not done.wait(0.005):
                sizes.append(process.memory_info().rss)

        threading.Thread(target=watch, daemon=True).start()
        pipe = sf.read_parquet(tmp_path / "big.parquet").global_sort("key", memory_limit=limit, scratch=tmp_path / "s")
        intact = [record == {"key": key, "value": key.to_bytes(4) * 250_000} for key, record in enumerate(pipe)]
        done.set()
        return intact, max(sizes) - sizes[0]

    ((intact, growth),) = run_ranks(1, work, fresh=True, timeout=400)
    assert intact == [True] * count
    assert growth < 1.5 * limit
    assert not os.listdir(tmp_path / "s")


@pytest.mark.parametrize("ranks", [2, 3])
def test_runs_that_go_to_their_ranks_in_parts_lose_no_row_at_the_cuts(tmp_path, ranks):
    keys = np.random.default_rng(1).integers(0, 5000, 60_000)
    table = pa.table({"key": keys, "id": np.arange(len(keys)), "pad": [bytes(1000)] * len(keys)})
    pq.write_table(table, tmp_path / "data.parquet", row_group_size=10_000)
    found = run_ranks(ranks, lambda: sorted_ids(str(tmp_path / "data.parquet"), "key"))
    assert found == dealt(np.argsort(keys, kind="stable").tolist(), ranks)


def test_a_sort_that_writes_over_its_own_scratch_space_keeps_every_row_and_dictionary(tmp_path):
    codes = np.random.default_rng(2).integers(0, 3000, 40_000)
    words = pa.DictionaryArray.from_arrays(codes, [f"{code:04}" for code in range(3000)], ordered=True)
    table = pa.table({"word": words, "id": np.arange(len(codes)), "pad": [bytes(1000)] * len(codes)})
    pq.write_table(table, tmp_path / "data.parquet", row_group_size=2000)
    found = sorted_ids(str(tmp_path / "data.parquet"), "word", memory_limit=8 << 20)
    assert found == np.argsort(codes, kind="stable").tolist()
