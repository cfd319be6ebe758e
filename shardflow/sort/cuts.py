"""Where splitters fall in a sorted run, found with the ordering that sorted it and from few of its rows."""

import math

import numpy as np
import pyarrow as pa

from shardflow.block import Indices, expand_runs
from shardflow.gather import take_rows
from shardflow.sort.rows import RowType


def cuts_of(row_type: RowType, run: pa.RecordBatch, splitters: pa.RecordBatch) -> Indices:
    """The offsets of the run's `len(splitters) + 1` buckets. A row that equals a splitter ends that one's bucket."""
    keys = row_type.key_batch(run)

    def last_before(rows: Indices) -> Indices:
        """For each splitter, how many of the run's rows reach up to the last of `rows` that is not above it."""
        order = row_type.order(pa.concat_batches([take_rows(keys, rows), splitters]))
        return np.append(0, rows + 1)[np.flatnonzero(order >= len(rows)) - np.arange(len(splitters))]

    step = max(1, math.isqrt(len(run) // len(splitters)))
    near = last_before(np.arange(step - 1, len(run), step))
    starts = np.unique(near)
    exact = last_before(expand_runs(starts, np.minimum(step, len(run) - starts)))
    return np.concatenate([[0], np.maximum(near, exact), [len(run)]])
