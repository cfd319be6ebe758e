"""The arithmetic that the sorts of records and of tensors share: which rows to sample, and where ranges begin."""

from collections.abc import Iterator

import numpy as np

from shardflow.block import Indices

SAMPLES_PER_BUCKET = 256
MAX_SAMPLES = 1 << 20


def sample_count(rows: int, total: int, samples: int) -> int:
    """A rank's part of about `samples` rows among `total`. The sum follows the number of buckets, never its square."""
    return min(rows, -(-rows * samples // max(1, total)))


def sample_rows(rows: int, total: int, samples: int, rank: int) -> Indices:
    """One row from each of `sample_count` equal stretches: at random, or a period in the data would skew them."""
    count = sample_count(rows, total, samples)
    edges = np.arange(count + 1) * rows // max(1, count)
    return np.random.default_rng(rank).integers(edges[:-1], edges[1:])


def splitter_places(samples: int, buckets: int) -> Indices:
    """Which of the sorted samples end each bucket but the last. Of two samples or more, the greatest is never one."""
    return np.maximum(0, np.arange(1, buckets) * samples // buckets - 1)


def share_start(total: int, shares: int, share: int) -> int:
    """Where a contiguous share begins: each has `total // shares`, and the first `total % shares` one more."""
    return share * (total // shares) + min(share, total % shares)


def deal_contiguous(first: int, count: int, total: int, shares: int) -> Iterator[tuple[int, int, slice]]:
    """For `count` rows from sorted position `first`: each share that gets some, where in it they start, and which."""
    size, longer = divmod(total, shares)
    share = first // (size + 1) if first < longer * (size + 1) else (first - longer) // max(1, size)
    done = 0
    while done < count:
        stop = min(count, share_start(total, shares, share + 1) - first)
        yield share, first + done - share_start(total, shares, share), slice(done, stop)
        share, done = share + 1, stop


def deal_interleaved(first: int, count: int, total: int, shares: int) -> Iterator[tuple[int, int, slice]]:
    """The same, where position p goes to share `p % shares`."""
    for row in range(min(count, shares)):
        start, share = divmod(first + row, shares)
        yield share, start, slice(row, count, shares)
