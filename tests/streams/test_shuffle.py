import random
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import shardflow as sf
from shardflow import seeds
from tests.support.chains import make_rows, write_rows
from tests.support.ranks import run_ranks


def epochs(dp, count=3, **options):
    with sf.DataLoader2(dp, **options) as loader:
        return [list(loader) for _ in range(count)]


def test_each_epoch_has_its_own_order_and_a_rerun_has_the_same(tmp_path):
    for source in sf.IterableWrapper(make_rows(60)), sf.read_parquet(write_rows(tmp_path, make_rows(60), [25])):
        dp = source.shuffle().sharding_filter().map(lambda row: row["id"])
        orders = epochs(dp, num_workers=2)
        assert len(set(map(tuple, orders))) == 3 and all(sorted(order) == list(range(60)) for order in orders)
        assert orders == epochs(dp) == [list(dp) for _ in range(3)] != epochs(dp, seed=1)


def test_set_epoch_picks_an_order_and_a_shuffles_own_seed_outranks_the_loaders():
    dp = sf.IterableWrapper(range(30)).shuffle(seed=5)
    loader = sf.DataLoader2(dp, seed=9)
    loader.set_epoch(2)
    assert list(loader) == epochs(dp)[2]


@pytest.mark.parametrize("shard_first", [False, True])
def test_ranks_are_disjoint_whatever_they_seeded_and_trade_records_between_epochs(tmp_path, shard_first):
    path = write_rows(tmp_path, make_rows(200), [90, 11])

    def rank():
        torch.manual_seed(torch.distributed.get_rank())
        dp = sf.read_parquet(path).map(lambda row: row["id"])
        return epochs(dp.sharding_filter().shuffle() if shard_first else dp.shuffle().sharding_filter(), 2)

    first, second = zip(*run_ranks(3, rank), strict=True)
    for shares in first, second:
        assert sorted(x for share in shares for x in share) == list(range(200))
        assert list(map(len, shares)) == [67, 67, 66]
    assert set(first[0]) != set(second[0])


def test_ragged_row_groups_give_full_batches(tmp_path):
    rng, start = random.Random(0), 0
    with pq.ParquetWriter(tmp_path / "a.parquet", pa.schema({"id": pa.int64()})) as writer:
        while start < 1024:
            writer.write_table(pa.table({"id": range(start, start := min(1024, start + rng.randint(1, 200)))}))
    ranks = run_ranks(2, lambda: epochs(sf.read_parquet(tmp_path).shuffle().sharding_filter().batch(32), 1)[0])
    assert [list(map(len, batches)) for batches in ranks] == [[32] * 16] * 2


def test_a_shuffled_rank_fetches_only_its_share(tmp_path):
    table = pa.table({"x": np.random.default_rng(0).random(400_000)})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=4000, use_dictionary=False)

    def rank():
        loader = sf.DataLoader2(sf.read_parquet(tmp_path).sharding_filter().shuffle().batch(1000).collate())
        len(loader)  # reads the footer
        assert sum(len(batch["x"]) for batch in loader) == 100_000
        return loader.stats().bytes_fetched

    assert table.nbytes <= sum(run_ranks(4, rank)) <= 1.1 * table.nbytes


def test_windows_see_every_file_in_proportion(tmp_path):
    for label in range(4):
        pq.write_table(pa.table({"label": [label] * 2000}), tmp_path / f"{label}.parquet", row_group_size=100)
    for batch in sf.read_parquet(tmp_path).shuffle(buffer_size=400).batch(100).collate():
        assert len(batch["label"].unique()) == 4


def test_a_sequences_orders_are_equally_likely():
    dp = sf.IterableWrapper(range(3)).shuffle()
    counts = Counter(tuple(dp) for _ in range(600))
    assert len(counts) == 6 and min(counts.values()) > 70


def test_a_huge_sequence_is_shuffled_without_a_table():
    sample = list(sf.IterableWrapper(range(10**12)).shuffle().header(1000))
    assert len(set(sample)) == 1000 and 0.45e12 < np.mean(sample) < 0.55e12
    count = seeds._MAX_TABLED + 5
    assert (np.bincount(seeds.Permutation(1, count)[np.arange(count)], minlength=count) == 1).all()


def test_random_maps_repeat_nothing_across_workers_ranks_or_epochs():
    def rank():
        dp = sf.IterableWrapper(range(300)).sharding_filter()
        dp = dp.map(lambda _: (random.random(), np.random.rand(), torch.rand((), dtype=torch.float64).item()))
        return epochs(dp, 2, num_workers=2)

    draws = [x for rank in run_ranks(2, rank) for epoch in rank for record in epoch for x in record]
    assert len(set(draws)) == len(draws) == 1800


def test_workers_do_not_change_a_shuffled_filtered_random_chain():
    dp = sf.IterableWrapper(range(5000)).shuffle().sharding_filter().filter(lambda _: random.random() < 0.7)
    dp = dp.map(lambda x: (x, np.random.randn(), torch.rand(()).item())).batch(32)
    assert epochs(dp, 1) == epochs(dp, 1, num_workers=1) == epochs(dp, 1, num_workers=3)
