"""Random chains against plain lists, on real ranks, with a resume at every step.

SHARDFLOW_CHAINS=2000 tries more of them.
"""

import os
from itertools import chain as flatten

import pytest

import shardflow as sf
from tests.support.chains import Chain, canonical, quiet
from tests.support.ranks import run_ranks

SEEDS = range(int(os.environ.get("SHARDFLOW_CHAINS", "60")))


def run_epoch(chain, folder, workers, state=None):
    """The items, and the state before each of them and after the last."""
    with sf.DataLoader2(chain.pipe(folder), num_workers=workers, seed=3) as loader:
        if state:
            loader.load_state_dict(state)
        items, states = [], [loader.state_dict()]
        try:
            for item in loader:
                items.append(item)
                states.append(loader.state_dict())
        except sf.UnevenError:
            return None
        try:
            length = len(loader)
        except TypeError:
            length = None
        return items, states, length


def resume_everywhere(chain, folder, states):
    with sf.DataLoader2(chain.pipe(folder)) as loader:
        rests = []
        for state in states:
            loader.load_state_dict(state)
            rests.append([(item, loader.state_dict()) for item in loader])
        return rests


def own_states(chain, folder, by_rank):
    import torch.distributed as dist

    return resume_everywhere(chain, folder, by_rank[dist.get_rank()])


def records_of(chain, items):
    return list(flatten.from_iterable(items)) if chain.batching else items


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_chain_keeps_every_promise(seed, tmp_path):
    chain, ranks = Chain.random(seed), 1 + seed % 4
    chain.write(tmp_path)
    expected = chain.records()
    results = run_ranks(ranks, run_epoch, chain, tmp_path, 0)
    if None in results:
        assert results == [None] * ranks
        assert len(expected) < ranks * 2, "a cut exists"
        return
    items, states, lengths = zip(*results, strict=True)
    records = [records_of(chain, each) for each in items]

    # Exactly once, in the contract's order.
    assert canonical(flatten(*records)) == canonical(expected)
    shares = chain.shares(ranks)
    if shares and (not chain.batching or ranks == 1 or (chain.batching == "batch" and spread(shares) <= 1)):
        assert [[quiet(row) for row in each] for each in records] == shares
    assert all(length in (None, len(each)) for length, each in zip(lengths, items, strict=True))

    # Ranks stay in step.
    if chain.batching:
        assert len({len(each) for each in items}) == 1
        assert all(each == states[0] for each in states)
        for batch in flatten(*items):
            cost = len(batch) * (8 if chain.batching == "batch" else max(len(row["tokens"]) for row in batch))
            assert 0 < cost <= chain.budget

    # Workers are invisible.
    assert run_ranks(ranks, run_epoch, chain, tmp_path, 1 + seed % 3 % 2) == results

    # Resume is exact at every step.
    stride = 1 + max(map(len, items)) // 25
    stops = range(0, min(map(len, items)) + 1, stride)
    rests = run_ranks(ranks, own_states, chain, tmp_path, [[each[stop] for stop in stops] for each in states])
    for rank in range(ranks):
        for stop, rest in zip(stops, rests[rank], strict=True):
            assert rest == list(zip(items[rank][stop:], states[rank][stop + 1 :], strict=True))

    # On another world size, and on yet another after that, each remaining record comes once.
    if chain.batching or ranks == 1:
        stop = len(items[0]) // 3
        delivered, state = [row for each in items for row in records_of(chain, each[:stop])], states[0][stop]
        for hop, others in enumerate([1 + (seed // 4 + ranks) % 4, 1 + (seed // 7) % 4]):
            resumed = run_ranks(others, run_epoch, chain, tmp_path, hop, state)
            if None in resumed:
                assert len(expected) - len(delivered) < 2 * others or chain.batching == "tokens"
                return
            assert canonical(delivered + [row for each, *_ in resumed for row in records_of(chain, each)]) == canonical(
                expected
            )
            if not chain.batching:
                return
            assert len({len(each) for each, *_ in resumed}) == 1
            stop = len(resumed[0][0]) // 2
            delivered += [row for each, *_ in resumed for row in records_of(chain, each[:stop])]
            state = resumed[0][1][stop]


def spread(shares):
    return max(map(len, shares)) - min(map(len, shares))
