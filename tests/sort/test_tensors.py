"""`sample_sort` against Python's `sorted` of all ranks' values."""

import numpy as np
import pytest
import torch
import torch.distributed as dist

from shardflow.sort import sample_sort, tensors
from tests.sort.oracle import dealt
from tests.support.ranks import run_ranks

INTEGERS = [getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = [torch.float8_e5m2, torch.float16, torch.bfloat16, torch.float32, torch.float64]


def random_values(dtype, count, rng):
    if dtype == torch.bool:
        return torch.from_numpy(rng.random(count) < 0.9)
    raw = np.frombuffer(rng.bytes(count * dtype.itemsize + 8), np.uint8).copy()  # extremes, infinities and NaN too
    return torch.from_numpy(raw).view(dtype)[:count]


def cases(ranks):
    rng = np.random.default_rng(ranks)
    for dtype in [torch.bool, *INTEGERS, *FLOATS]:
        yield [random_values(dtype, int(count), rng) for count in rng.choice([0, 1, 50, 3000], ranks)]
    yield [torch.empty(0)] * ranks
    yield [torch.tensor([2**53 + 1, 2**53]), *[torch.empty(0, dtype=torch.int64)] * (ranks - 1)]
    yield [torch.full((2000,), 7.0)] * ranks
    yield [torch.tensor([float("nan"), -float("nan")] * 450 + [float("inf"), 1.0] * 50)] * ranks
    yield [torch.arange(3000 * rank, 3000 * rank + 3000)[::3] for rank in reversed(range(ranks))]


def check_all_cases(device="cpu", group=None):
    rank, ranks = (dist.get_rank(group), dist.get_world_size(group)) if dist.is_initialized() else (0, 1)
    for pieces in cases(ranks):
        mine = pieces[rank].to(device)
        before = repr(mine.tolist())
        result = sample_sort(mine, group)
        values = sorted((value for piece in pieces for value in piece.tolist()), key=lambda x: (x != x, x == x and x))
        assert (result.dtype, result.device, repr(mine.tolist())) == (mine.dtype, mine.device, before)
        assert [x if x == x else None for x in result.tolist()] == [
            x if x == x else None for x in dealt(values, ranks)[rank]
        ]


def test_without_a_process_group_it_sorts_the_tensor():
    check_all_cases()


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_each_rank_gets_its_exact_range(ranks):
    run_ranks(ranks, check_all_cases)


def test_the_path_for_accelerators_gives_the_same_ranges_on_cpu_tensors():
    def work():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(tensors, "_empty", lambda length, dtype, device: torch.empty(length, dtype=dtype))
            check_all_cases()

    run_ranks(3, work)


def test_torchs_default_device_plays_no_part():
    def work():
        values = torch.arange(9.0) * (-1) ** dist.get_rank()
        with torch.device("meta"):
            return sample_sort(values).tolist()

    assert run_ranks(2, work) == dealt(sorted([*range(9), *range(0, -9, -1)]), 2)


def test_only_the_members_of_a_subgroup_take_part():
    def work():
        group = dist.new_group([1, 3])
        if dist.get_rank() in (1, 3):
            check_all_cases(group=group)

    run_ranks(4, work)


def test_an_empty_tensor_takes_the_dtype_of_the_others():
    results = run_ranks(2, lambda: sample_sort(torch.tensor([[], [3, 1]][dist.get_rank()])))
    assert [(result.tolist(), result.dtype) for result in results] == [([1], torch.int64), ([3], torch.int64)]


@pytest.mark.parametrize(
    ("odd", "error", "message"),
    [
        (torch.ones(2, 2), ValueError, "1-D tensor, but rank 1"),
        (torch.ones(2, dtype=torch.int8), TypeError, "torch.int8 on rank 1"),
        (torch.ones(2, dtype=torch.complex64), TypeError, "real dtype"),
        ([1.0], TypeError, "dense tensor"),
    ],
)
def test_one_ranks_bad_argument_is_an_error_on_all(odd, error, message):
    def work():
        with pytest.raises(error, match=message):
            sample_sort(odd if dist.get_rank() else torch.ones(2))

    run_ranks(2, work)
