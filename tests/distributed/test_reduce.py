import math
import os
import time

import numpy as np
import pytest
import torch
import torch.distributed as dist

from shardflow.distributed.peers import Peers
from shardflow.distributed.reduce import all_reduce
from shardflow.errors import PeerError
from tests.support.ranks import run_ranks


def test_with_no_process_group_it_acts_as_one_rank():
    assert all_reduce(torch.tensor([[2.5]])) == 2.5
    assert all_reduce([1, np.float32(0.5), True], "sum") == (1, 0.5, 1)
    assert all_reduce({"a": torch.tensor(3)}, "max") == {"a": 3}
    assert all_reduce({}) == {} and all_reduce([]) == ()


@pytest.mark.parametrize(
    ("inputs", "op", "error", "words"),
    [
        (1, "product", ValueError, "op must be"),
        (1, dist.ReduceOp.SUM, ValueError, "op must be"),
        ({"loss": torch.ones(3)}, "sum", ValueError, r"inputs\['loss'\] has shape \(3,\)"),
        ([1, "2"], "sum", TypeError, r"inputs\[1\] must be a real number"),
        (torch.tensor(1j), "sum", TypeError, "real number"),
        (None, "sum", TypeError, "got None"),
    ],
)
def test_bad_input_is_named(inputs, op, error, words):
    with pytest.raises(error, match=words):
        all_reduce(inputs, op)


def test_results_are_exact_python_numbers_whatever_each_rank_passed():
    def work():
        rank = dist.get_rank()
        loss = torch.tensor(rank + 0.5, requires_grad=True)
        values = {
            "loss": loss,
            "count": torch.tensor(2**62 + rank),
            "mixed": [0, 0.5, np.int8(2)][rank],
            "nan": math.nan if rank == 1 else rank,
            "tiny": 1 + 2**-50,
        }
        values = dict(reversed(values.items())) if rank else values
        results = {op: all_reduce(values, op) for op in ("mean", "sum", "max", "min")}
        assert loss.item() == rank + 0.5 and list(results["sum"]) == list(values)
        return results, all_reduce([rank, 1], "sum"), all_reduce(rank)

    for results, pair, single in run_ranks(3, work):
        assert all(math.isnan(result.pop("nan")) for result in results.values())
        assert results["sum"] == {"loss": 4.5, "count": 3 * 2**62 + 3, "mixed": 2.5, "tiny": 3 + 3 * 2**-50}
        assert results["mean"] == {"loss": 1.5, "count": float(2**62), "mixed": 2.5 / 3, "tiny": 1 + 2**-50}
        assert results["max"] == {"loss": 2.5, "count": 2**62 + 2, "mixed": 2, "tiny": 1 + 2**-50}
        assert results["min"] == {"loss": 0.5, "count": 2**62, "mixed": 0, "tiny": 1 + 2**-50}
        assert (type(results["min"]["count"]), type(results["min"]["mixed"])) == (int, float)
        assert (pair, single) == ((3, 3), 1.0)


def test_many_values_take_one_message_and_any_number_of_them_works():
    def work():
        before = dist.group.WORLD._get_sequence_number_for_group()
        all_reduce({f"metric{index}": 0.5 for index in range(500)})
        messages = dist.group.WORLD._get_sequence_number_for_group() - before
        return messages, all_reduce([index * dist.get_rank() for index in range(50_000)], "sum")

    assert run_ranks(2, work) == [(1, tuple(range(50_000)))] * 2


def test_ranks_that_disagree_all_get_an_error_and_can_go_on():
    def work():
        rank = dist.get_rank()
        for inputs, op, error, words in [
            ({"a": 1, "bc"[rank]: 2}, "sum", ValueError, "keys 'b', 'c'"),
            ([1.5] * (1 + 9000 * rank), "sum", ValueError, "length 9001"),
            ([1, {"a": 1}][rank], "sum", ValueError, "a dict"),
            (1, ["sum", "max"][rank], ValueError, "op='max'"),
            ([1, None][rank], "sum", TypeError, "got None"),
        ]:
            with pytest.raises(error, match=words):
                all_reduce(inputs, op)
        return all_reduce(1, "sum")

    assert run_ranks(2, work) == [2, 2]


def test_only_the_members_of_a_group_take_part():
    def work():
        group = dist.new_group([0, 2])
        return all_reduce(dist.get_rank() + 1, "sum", group)

    first, outsider, last = run_ranks(3, work, fresh=True, errors="return")
    assert first == last == 4 and "not a member" in str(outsider)


def test_a_dead_rank_is_an_error():
    def work():
        if dist.get_rank():
            time.sleep(0.1)
            os._exit(1)
        all_reduce(1)

    assert isinstance(run_ranks(2, work, fresh=True, errors="return")[0], PeerError)


def test_a_rank_whose_loader_failed_is_not_waited_for():
    def work():
        peers = Peers.connect()
        return peers.fail(OSError("unreadable shard")) if peers.rank else all_reduce(1)

    error, _ = run_ranks(2, work, fresh=True, errors="return")
    assert type(error) is OSError and "unreadable shard [raised in rank 1]" in str(error)
