import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data.datapipes.iter import IterableWrapper as TorchWrapper

import shardflow as sf
from tests.support.chains import deal, make_rows, write_rows
from tests.support.ranks import run_ranks

DEFAULT, DISTRIBUTED, MULTIPROCESSING = sf.SHARDING_PRIORITIES
groups = st.sampled_from(list(sf.SHARDING_PRIORITIES))


def outcome(dp, applications):
    try:
        for application in applications:
            dp.apply_sharding(*application)
    except (ValueError, RuntimeError) as error:
        return type(error)
    return list(dp), len(dp)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(
    st.integers(0, 40),
    st.none() | groups,
    st.lists(st.tuples(st.integers(1, 4), st.integers(0, 4), groups), max_size=3),
)
def test_sharding_filter_equals_torchs(length, only, applications):
    ours, torchs = (wrap(range(length)).sharding_filter(only) for wrap in (sf.IterableWrapper, TorchWrapper))
    assert outcome(ours, applications) == outcome(torchs, applications)


def test_a_negative_id_is_refused():
    with pytest.raises(ValueError, match=r"instance_id\(-1\)"):
        sf.IterableWrapper([1]).sharding_filter().apply_sharding(2, -1)


@pytest.mark.parametrize("contiguous", [False, True])
def test_torch_can_shard_a_chain_over_files(tmp_path, contiguous):
    rows = make_rows(50)
    dp = sf.read_parquet(write_rows(tmp_path, rows, [20, 0, 9])).sharding_filter(contiguous=contiguous).map(dict)
    for instance, expected in enumerate(deal(rows, 3, contiguous)):
        torch.utils.data.graph_settings.apply_sharding(dp, 3, instance)
        assert (list(dp), len(dp)) == (expected, len(expected))


def test_a_rank_maps_only_its_own_records():
    seen = []
    dp = sf.IterableWrapper(range(20)).map(lambda x: seen.append(x) or x).sharding_filter()
    dp.apply_sharding(4, 1)
    assert list(dp) == seen == [1, 5, 9, 13, 17]


def test_two_filters_must_heed_different_groups():
    by_rank = sf.IterableWrapper(range(12)).sharding_filter(DISTRIBUTED)
    by_worker = by_rank.sharding_filter(MULTIPROCESSING)
    by_rank.apply_sharding(2, 1, DISTRIBUTED)
    by_worker.apply_sharding(3, 2, MULTIPROCESSING)
    assert list(by_worker) == [5, 11]
    for second in None, DISTRIBUTED:
        with pytest.raises(RuntimeError, match="two sharding_filters"):
            list(by_rank.sharding_filter(second))


def test_a_filter_by_rank_then_one_by_worker_deal_each_record_once():
    def rank():
        dp = sf.IterableWrapper(range(21)).sharding_filter(DISTRIBUTED).map(abs).sharding_filter(MULTIPROCESSING)
        return list(sf.DataLoader2(dp, num_workers=2))

    assert run_ranks(2, rank) == deal(list(range(21)), 2, False)


def test_unsharded_files_are_refused_on_every_rank_but_a_local_loader_reads_them(tmp_path):
    path = write_rows(tmp_path, make_rows(9), [])

    def rank():
        with pytest.raises(ValueError, match="no sharding_filter"):
            list(sf.DataLoader2(sf.read_parquet(path)))
        if torch.distributed.get_rank() == 0:
            return len(list(sf.DataLoader2(sf.read_parquet(path), reading_service=sf.InProcessReadingService())))

    assert run_ranks(2, rank) == [9, None]


def test_ranks_may_bring_their_own_records():
    def rank():
        me = torch.distributed.get_rank()
        own = sf.IterableWrapper([(i % 3, me, i) for i in range([2, 11, 0][me])])
        return list(sf.DataLoader2(own.batch(2))), list(sf.DataLoader2(own.global_sort(lambda r: r[0])))

    batched, ordered = zip(*run_ranks(3, rank), strict=True)
    everything = [(i % 3, me, i) for me, count in enumerate([2, 11]) for i in range(count)]
    assert [len(batches) for batches in batched] == [3, 3, 3]
    assert sorted(r for batches in batched for batch in batches for r in batch) == sorted(everything)
    assert list(ordered) == deal(sorted(everything), 3, True)


def test_peers_of_equal_group_rank_get_identical_batches():
    def rank():
        dist = torch.distributed
        group = [dist.new_group([0, 2]), dist.new_group([1, 3])][dist.get_rank() % 2]
        dp = sf.IterableWrapper(range(40)).shuffle().sharding_filter().filter(lambda x: x % 7 > 0)
        return list(sf.DataLoader2(dp.map(lambda x: (x, torch.rand(()).item())).batch(4), group=group))

    first, second, third, fourth = run_ranks(4, rank)
    assert (first, third) == (second, fourth)
    assert sorted(x for batch in first + third for x, _ in batch) == [x for x in range(40) if x % 7]


def test_a_set_is_dealt_in_one_order_everywhere():
    assert list(sf.IterableWrapper({"pear", "apple", "fig"})) == ["apple", "fig", "pear"]
