import dataclasses
import math
import pickle

import numpy as np
import pytest
import torch
import torch.distributed as dist

from shardflow.distributed.stats import EpochStats
from tests.support.ranks import run_ranks


def updates(rank):
    """Rank 1 sees nothing, and the others see different names, counts and kinds of value."""
    rng = np.random.default_rng(rank)
    for step in range([700, 0, 3, 40][rank]):
        yield {"loss": float(rng.normal(rank)), f"only{rank}": torch.tensor(step)}, int(rng.integers(0, 9))
        yield {"far": torch.from_numpy(1e9 + rng.normal(size=rng.integers(0, 200)))}, 1
        yield {"loss": torch.from_numpy(rng.normal(size=4)).float()}, torch.from_numpy(rng.random(4))


def expected(all_updates):
    seen = {}
    for values, weight in all_updates:
        for name, value in values.items():
            entries = np.atleast_1d(np.asarray(value)).astype(np.longdouble)
            seen.setdefault(name, []).append(np.stack(np.broadcast_arrays(entries, np.asarray(weight))))
    for name, pairs in seen.items():
        values, weights = np.hstack(pairs)
        mean = np.average(values, weights=weights)
        var = np.average((values - mean) ** 2, weights=weights)
        counted = values[weights > 0]
        yield name, (weights.sum(), (values * weights).sum(), mean, var, var**0.5, counted.min(), counted.max())


@pytest.mark.parametrize("world_size", [1, 2, 4])
def test_statistics_equal_those_of_all_values_together(world_size):
    def work():
        stats = EpochStats()
        for values, weight in updates(dist.get_rank()):
            stats.update(values, weight)
        first = stats.reduce()
        assert stats.reduce() == first
        return first

    results = run_ranks(world_size, work)
    oracle = dict(expected(update for rank in range(world_size) for update in updates(rank)))
    assert all(result == results[0] for result in results) and results[0].keys() == oracle.keys()
    for name, summary in results[0].items():
        assert dataclasses.astuple(summary) == pytest.approx(tuple(map(float, oracle[name])), rel=1e-7)


def test_ranks_that_saw_nothing_get_nothing():
    assert run_ranks(2, lambda: EpochStats().reduce()) == [{}, {}]


def test_nan_propagates_unless_it_has_no_weight():
    stats = EpochStats()
    stats.update({"bad": torch.tensor([1, math.nan]), "good": 2, "empty": torch.ones(0)})
    stats.update({"good": math.nan}, weight=0)
    result = stats.reduce()
    assert dataclasses.astuple(result["good"]) == (1, 2, 2, 0, 0, 2, 2)
    assert result["bad"].count == 2 and all(map(math.isnan, dataclasses.astuple(result["bad"])[1:]))
    assert (result["empty"].count, result["empty"].sum) == (0, 0) and math.isnan(result["empty"].mean)


def test_update_copies_its_values_and_keeps_no_graph():
    stats, values = EpochStats(), torch.ones(3, requires_grad=True) * 2
    stats.update({"x": values})
    values += 5
    assert pickle.loads(pickle.dumps(stats)).reduce()["x"].sum == 6


def test_update_never_reads_a_device_tensor_and_keeps_little():
    stats = EpochStats()  # reading a meta tensor raises, where reading a GPU's would wait
    for _ in range(300):
        stats.update({"mean": torch.ones((), device="meta"), "each": torch.ones(4, device="meta")}, weight=2)
        stats.update({"number": 1.0}, weight=torch.ones((), device="meta"))
    numbers = EpochStats()
    for step in range(20_000):
        numbers.update({"x": step})
    assert len(pickle.dumps(numbers)) < 10_000


@pytest.mark.parametrize(
    ("values", "weight", "error", "words"),
    [
        ({"ok": 1, "x": torch.ones(2, 2)}, 1, ValueError, r"'x' has shape \(2, 2\)"),
        ({"ok": 1, "x": "3"}, 1, TypeError, "'x' must be a real number"),
        ({"x": None}, 1, TypeError, "got None"),
        ({"x": 1}, -1, ValueError, "not negative"),
        ({"x": torch.ones(2)}, torch.tensor([1, math.nan]), ValueError, "finite"),
        ({"x": torch.ones(2)}, torch.ones(3), ValueError, "2 entries, but weight has 3"),
        (0.5, 1, TypeError, "takes a dict"),
    ],
)
def test_a_bad_update_is_named_and_changes_nothing(values, weight, error, words):
    stats = EpochStats()
    with pytest.raises(error, match=words):
        stats.update(values, weight)
    assert stats.reduce() == {}
