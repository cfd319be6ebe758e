"""Stages with a memory: token batches, packing, mixing, cycling, zipping and counting."""

import itertools
import json
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardflow as sf
from tests.support.chains import make_rows, write_rows
from tests.support.ranks import run_ranks


def assert_resumes_at_every_step(dp, **options):
    loader = sf.DataLoader2(dp, **options)
    states = [loader.state_dict()]
    items = [(item, states.append(loader.state_dict()))[0] for item in loader]
    for step, state in enumerate(states):
        loader.load_state_dict(json.loads(json.dumps(state)))
        assert list(loader) == items[step:]
    return items


def packed(documents, length, eos, pad):
    tokens = [(n, token) for n, each in enumerate(documents) for token in [*each, *([] if eos is None else [eos])]]
    for start in range(0, len(tokens), length):
        row = tokens[start : start + length]
        runs = [len(list(run)) for _, run in itertools.groupby(row, lambda pair: pair[0])]
        missing = length - len(row)
        yield {
            "tokens": [token for _, token in row] + [pad] * missing,
            "position_ids": [i for run in runs for i in range(run)] + [0] * missing,
            "segment_ids": [number for number, run in enumerate(runs, 1) for _ in range(run)] + [0] * missing,
        }


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.lists(st.integers(1, 9), max_size=12), max_size=25), st.integers(1, 9), st.none() | st.just(99))
def test_pack_loses_no_token_even_over_a_resume(documents, length, eos):
    dp = sf.IterableWrapper([{"tokens": each} for each in documents]).pack(length, "tokens", eos=eos, pad=-1)
    assert assert_resumes_at_every_step(dp) == list(packed(documents, length, eos, -1))


def test_a_shuffle_then_packing_resumes_in_a_new_process(tmp_path):
    path = write_rows(tmp_path, make_rows(120), [50])

    def run(states):
        dp = sf.read_parquet(path).map(dict).shuffle(buffer_size=50).sharding_filter().pack(16, "tokens", eos=-1)
        loader = sf.DataLoader2(dp.shuffle(buffer_size=4).batch(2))
        if not states:
            return [(batch, loader.state_dict()) for batch in loader]
        return [loader.load_state_dict(state) or list(loader) for state in states]

    whole = run_ranks(2, run, None)
    states = [state for _, state in whole[0]]
    for rests, steps in zip(run_ranks(2, run, states, fresh=True), whole, strict=True):
        assert rests == [[batch for batch, _ in steps[step + 1 :]] for step in range(len(steps))]
    tokens = [
        t
        for steps in whole
        for batch, _ in steps
        for row in batch
        for t, s in zip(row["tokens"], row["segment_ids"], strict=True)
        if s
    ]
    assert Counter(tokens) == Counter(token for row in make_rows(120) for token in [*row["tokens"], -1])


@pytest.mark.parametrize("layout", ["interleaved", "contiguous"])
@pytest.mark.parametrize("descending", [False, True])
def test_token_batches_fit_and_keep_ranks_in_step_when_the_last_are_single_rows(layout, descending):
    def rank():
        dp = sf.IterableWrapper([{"n": n} for n in range(1, 4097)]).sharding_filter()
        dp = dp.global_sort("n", layout=layout, descending=descending).batch_by_tokens(4096, "n")
        return [[row["n"] for row in batch] for batch in sf.DataLoader2(dp)]

    ranks = run_ranks(3, rank)
    assert len(set(map(len, ranks))) == 1
    assert all(len(batch) * max(batch) <= 4096 for batches in ranks for batch in batches)
    assert sorted(n for batches in ranks for batch in batches for n in batch) == list(range(1, 4097))


@pytest.mark.parametrize("sort", [False, True])
def test_a_record_over_the_budget_is_named_on_every_rank(sort):
    def rank():
        dp = sf.IterableWrapper([{"id": n, "n": 5000 if n == 7 else n} for n in range(1, 30)]).sharding_filter()
        dp = dp.global_sort("n", layout="interleaved") if sort else dp
        with pytest.raises(ValueError, match=r"max_tokens=4096.*'id': 7.*length 5000"):
            list(sf.DataLoader2(dp.batch_by_tokens(4096, "n")))

    run_ranks(2, rank)


def test_sorted_token_steps_are_shuffled_alike_with_almost_no_padding(tmp_path):
    lengths = np.random.default_rng(0).lognormal(4, 0.5, 20_001).astype("int32") + 1
    offsets = np.concatenate([[0], lengths.cumsum()]).astype("int32")
    ids = pa.ListArray.from_arrays(offsets, np.ones(offsets[-1], "int32"))
    pq.write_table(pa.table({"id": range(len(lengths)), "length": lengths, "ids": ids}), tmp_path / "a.parquet", 999)

    def rank():
        dp = sf.read_parquet(tmp_path).sharding_filter().global_sort("length", layout="interleaved")
        loader = sf.DataLoader2(dp.batch_by_tokens(2048, length="length").shuffle().collate(pad=0), num_workers=2)
        return [[(*batch["ids"].shape, batch["ids"].sum().item()) for batch in loader] for _ in range(2)]

    steps = np.array(run_ranks(2, rank))  # rank, epoch, step, (rows, width, tokens)
    rows, widths, tokens = np.moveaxis(steps, -1, 0)
    assert tokens[:, 0].sum() == lengths.sum() > 0.99 * (rows * widths)[:, 0].sum()
    assert np.median(abs(widths[0] - widths[1]) / widths[0]) < 0.02
    assert (widths[0, 0] != widths[0, 1]).any() and (np.diff(widths[0, 0]) < 0).mean() > 0.3


def test_fixed_batches_of_a_sort_are_shuffled_alike_too():
    def rank():
        dp = sf.IterableWrapper(range(101)).sharding_filter().global_sort(layout="interleaved")
        return list(sf.DataLoader2(dp.map(abs).batch(5).shuffle()))

    even, odd = run_ranks(2, rank)
    assert sorted(x for batch in even + odd for x in batch) == list(range(101)) and even != sorted(even)
    assert all(abs(ours[0] - theirs[0]) <= 1 for ours, theirs in zip(even, odd, strict=True))


def labelled(label, count):
    return sf.IterableWrapper([(label, i) for i in range(count)])


def test_mix_holds_its_weights_and_drops_nothing():
    items = assert_resumes_at_every_step(sf.mix([labelled("a", 80), labelled("b", 60)], [0.8, 0.2]))
    assert 39 <= sum(label == "a" for label, _ in items[:50]) <= 41
    assert [item for item in items if item[0] == "b"] == list(labelled("b", 60)) and len(items) == 140


def test_mix_can_end_with_the_first_source():
    items = assert_resumes_at_every_step(sf.mix([labelled("a", 20), labelled("b", 5).cycle()], [1, 2], stop="first"))
    counts = Counter(label for label, _ in items)
    assert counts["a"] == 20 and 40 <= counts["b"] <= 42


def test_mix_ends_with_tiny_empty_and_unweighted_sources():
    def rank():
        pipes = [labelled(*each).sharding_filter() for each in (("a", 40), ("b", 3), ("c", 9), ("d", 0))]
        return list(sf.DataLoader2(sf.mix(pipes, [0.8, 0.2, 0, 1]).map(tuple).batch(4), num_workers=2))

    first, second = run_ranks(2, rank)
    assert len(first) == len(second)
    assert sorted(item for batch in first + second for item in batch) == [*labelled("a", 40), *labelled("b", 3)]


def test_cycle_reshuffles_each_pass():
    items = assert_resumes_at_every_step(sf.IterableWrapper(range(12)).shuffle().cycle().header(36))
    passes = [items[start : start + 12] for start in (0, 12, 24)]
    assert all(sorted(each) == list(range(12)) for each in passes) and len(set(map(tuple, passes))) == 3


def test_an_endless_cycle_of_nothing_ends_and_cannot_be_sorted():
    assert list(sf.IterableWrapper(range(4)).filter(lambda _: False).cycle()) == []
    with pytest.raises(ValueError, match="endless"):
        list(sf.IterableWrapper([1]).cycle().global_sort())


def test_zip_keeps_a_shared_shuffle_aligned_and_enumerate_counts():
    shuffled = sf.IterableWrapper(range(20)).shuffle()
    for other in shuffled.map(str), shuffled.map(str).filter(bool):
        items = assert_resumes_at_every_step(shuffled.zip(other).enumerate(5))
        assert [number for number, _ in items] == list(range(5, 25))
        assert all(str(x) == text for _, (x, text) in items)


def test_header_is_global_before_sharding_and_a_ranks_after():
    def rank():
        source = sf.IterableWrapper(range(30))
        chains = (
            source.header(5).sharding_filter(),
            source.sharding_filter().header(2),
            source.sharding_filter().batch(2).header(1),
        )
        return [(list(loader), len(loader)) for loader in map(sf.DataLoader2, chains)]

    assert run_ranks(2, rank) == [
        [([0, 2, 4], 3), ([0, 2], 2), ([[0, 2]], 1)],
        [([1, 3], 2), ([1, 3], 2), ([[1, 3]], 1)],
    ]
