import itertools
import random

import numpy as np
import pytest

import shardflow as sf
from shardflow.testing import check
from tests.support.chains import make_rows, write_rows
from tests.support.ranks import run_ranks


def numbers():
    return sf.IterableWrapper(range(50)).sharding_filter()


def test_sound_chains_pass(tmp_path):
    rows = sf.read_parquet(write_rows(tmp_path, make_rows(60), [25])).sharding_filter()
    summary = check(rows.global_sort("key").batch_by_tokens(24, "tokens").shuffle().collate(pad=0), world_sizes=[3])
    assert "60 records" in summary
    assert "60 records" in check(rows.shuffle().pack(8, "tokens").batch(2).collate(), world_sizes=[2], resumes=1)
    noisy = numbers().filter(lambda _: random.random() < 0.8).map(lambda x: x + random.random()).batch(4)
    assert all("50 records" in summary for summary in run_ranks(2, check, noisy))


def stateful():
    count = itertools.count()
    return numbers().map(lambda x: (x, next(count)))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: sf.IterableWrapper(range(50)).batch(4), r"not exactly once: 0 came 2 time"),
        (lambda: numbers().map(lambda _: np.random.default_rng().random()), "0 workers instead of 2 changed step 0"),
        (stateful, "changed step"),
    ],
)
def test_faulty_chains_are_named(build, message):
    with pytest.raises(AssertionError, match=message):
        check(build(), world_sizes=[2])
