from unittest import mock

import pytest
import torch
import torch.distributed as dist

import shardflow as sf
from tests.support.chains import make_rows, write_rows
from tests.support.ranks import run_ranks


def epoch(count, build, **options):
    loader = sf.DataLoader2(build(sf.IterableWrapper([{"id": i} for i in range(count)]).sharding_filter()), **options)
    return list(loader), dict(loader.stats())


def ids(batches):
    return [[row["id"] for row in batch] for batch in batches]


def not_rank_one(row):
    return row["id"] % 3 != 1 or row["id"] < 6


def test_a_trainer_that_reduces_every_step_gets_each_kept_record_once(tmp_path):
    path = write_rows(tmp_path, make_rows(1350), [1000, 10, 0, 333], 100)

    def rank():
        dp = sf.read_parquet(path, columns=["id"]).sharding_filter(contiguous=True)
        loader = sf.DataLoader2(dp.filter(lambda row: row["id"] >= 1000).batch(8).collate(), num_workers=2)
        seen = [[(batch["id"].tolist(), dist.all_reduce(torch.ones(1)))[0] for batch in loader] for _ in range(2)]
        return seen, loader.stats().filtered

    results, filtered = zip(*run_ranks(3, rank), strict=True)
    for ranks in zip(*results, strict=True):
        assert len(set(map(len, ranks))) == 1
        assert sorted(x for batches in ranks for batch in batches for x in batch) == list(range(1000, 1350))
    assert sum(filtered) == 1000


def test_balance_cuts_the_last_batches_before_it_moves_records():
    results = run_ranks(2, epoch, 9, lambda dp: dp.batch(4))
    assert [ids(batches) for batches, _ in results] == [[[0, 2, 4, 6], [8]], [[1, 3, 5], [7]]]


@pytest.mark.parametrize(("count", "size"), [(2, 4), (10, 1)])
def test_where_no_cut_exists_every_rank_hears_the_choices(count, size):
    def rank():
        dp = sf.IterableWrapper(range(count)).sharding_filter()
        for known in dp.batch(size), dp.batch(size).shuffle():
            with pytest.raises(sf.UnevenError, match=r"'drop'.*'pad'.*'keep'"):
                next(iter(sf.DataLoader2(known)))
        with pytest.raises(sf.UnevenError):
            list(sf.DataLoader2(dp.filter(lambda _: True).batch(size)))

    run_ranks(3, rank)


@pytest.mark.parametrize(
    ("build", "options", "kept", "steps"),
    [
        (lambda dp: dp.batch(4), {"uneven": "drop"}, 25, 2),
        (lambda dp: dp.batch(3, drop_last=True), {}, 25, 2),
        (lambda dp: dp.batch(3, drop_last=True).shuffle(), {}, 25, 2),
        (lambda dp: dp.global_sort("id").batch(3, drop_last=True).shuffle(), {}, 25, 2),
        (lambda dp: dp.filter(not_rank_one).batch(2).fullsync(), {}, 19, 1),
    ],
)
def test_dropping_is_asked_for_and_counted(build, options, kept, steps):
    batches, stats = zip(*run_ranks(3, lambda: epoch(25, build, **options)), strict=True)
    delivered = [x for each in batches for batch in ids(each) for x in batch]
    assert list(map(len, batches)) == [steps] * 3 and len(set(delivered)) == len(delivered)
    assert sum(each["delivered"] for each in stats) == len(delivered) == kept - sum(each["dropped"] for each in stats)


@pytest.mark.parametrize(("count", "size", "keep"), [(25, 4, None), (2, 1, None), (26, 3, not_rank_one)])
def test_padding_is_marked_and_counted(count, size, keep):
    results = run_ranks(
        3, lambda: epoch(count, lambda dp: (dp.filter(keep) if keep else dp).batch(size).collate(), uneven="pad")
    )
    batches, stats = zip(*results, strict=True)
    assert len({tuple(len(batch["id"]) for batch in each) for each in batches}) == 1
    valid = [x for each in batches for batch in each for x in batch["id"][batch["__valid__"]].tolist()]
    assert sorted(valid) == [i for i in range(count) if not keep or keep({"id": i})]
    padded = sum((~batch["__valid__"]).sum().item() for each in batches for batch in each)
    assert 0 < padded == sum(each["padded"] for each in stats)


@pytest.mark.parametrize("build", [lambda dp: dp.batch(4), lambda dp: dp.filter(not_rank_one).batch(4)])
def test_keep_lets_a_rank_leave_early_and_shadow_the_others_collectives(build):
    def rank():
        steps = 0
        for _ in sf.DataLoader2(
            build(sf.IterableWrapper([{"id": i} for i in range(25)]).sharding_filter()), uneven="keep"
        ):
            steps += 1
            dist.all_reduce(torch.ones(1))
        for _ in range(steps, 3):
            dist.all_reduce(torch.ones(1))
        return steps

    assert run_ranks(3, rank) in ([3, 2, 2], [3, 1, 2])


def test_known_lengths_need_no_votes_and_unknown_ones_few():
    def rank():
        from shardflow.distributed.peers import Peers

        counts, gather = [], Peers.gather
        Peers.gather = lambda self, value: counts.append(1) or gather(self, value)
        try:
            dp = sf.IterableWrapper(range(20_000)).sharding_filter()
            return [
                (counts.clear(), len(list(sf.DataLoader2(each.batch(2)))), len(counts))[1:]
                for each in (dp, dp.filter(bool))
            ]
        finally:
            Peers.gather = gather

    for (steps, known), (_, unknown) in run_ranks(2, rank):
        assert steps == 5000 and known == 2 and unknown < 100


def test_batches_made_inside_an_opaque_part_are_cut_before_they_are_collated():
    class Passing(torch.utils.data.IterDataPipe):
        def __init__(self, source):
            self.source = source

        def __iter__(self):
            yield from self.source

    def rank():
        dp = sf.IterableWrapper(Passing(sf.IterableWrapper(range(9)).sharding_filter().batch(4))).collate()
        return [batch.tolist() for batch in sf.DataLoader2(dp)]

    first, second = run_ranks(2, rank)
    assert len(first) == len(second) == 2 and sorted(x for batch in first + second for x in batch) == list(range(9))


def test_the_length_of_a_voting_round_changes_no_batch_or_state():
    def epoch():
        dp = sf.IterableWrapper(range(3000)).sharding_filter().filter(lambda x: x % 6 != 1).batch(2)
        loader = sf.DataLoader2(dp)
        steps = [(list(batch), loader.state_dict()) for batch in loader]
        return steps, sum(span.stage == "other ranks" for span in loader.stats().spans)

    def rank():
        with (
            mock.patch.multiple("shardflow.engine.votes", _ROUND_SECONDS=0, _MIN_ROUND_STEPS=3),
            mock.patch("shardflow.streams.transform._TASK_SECONDS", 0),
        ):
            in_short_rounds = epoch()
        return epoch(), in_short_rounds

    delivered = []
    for (steps, votes), (same_steps, more_votes) in run_ranks(2, rank):
        assert steps == same_steps and more_votes > 2 * votes
        delivered += [x for batch, _ in steps for x in batch]
    assert sorted(delivered) == [x for x in range(3000) if x % 6 != 1]
