"""Ranges of a buffer as an Arrow array, with no copy.

Arrow's binary values must touch, while a tar has headers between its files. So a *slot* is a pair of values: the gap
before a range, marked null, and the range. Arrow slices, joins and takes slots like any rows; `take` drops the gaps.
"""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardflow.block import Indices
from shardflow.gather import text_offsets

_SECOND_OF_EACH_PAIR = b"\xaa"


def over(buffer: Any, starts: Indices, sizes: Indices) -> pa.FixedSizeListArray:
    """Slots for ranges that rise and do not overlap."""
    edges = np.zeros(2 * len(starts) + 1, np.int64)
    edges[1::2], edges[2::2] = starts, starts + sizes
    buffers = [_SECOND_OF_EACH_PAIR * (len(starts) // 4 + 1), edges, buffer]
    pairs = pa.Array.from_buffers(pa.large_binary(), 2 * len(starts), list(map(pa.py_buffer, buffers)))
    return pa.FixedSizeListArray.from_arrays(pairs, 2)


def values(slots: pa.Array | pa.ChunkedArray) -> Any:
    """A copy of the ranges, as a binary array."""
    return pc.list_flatten(slots).drop_null()


def to_objects(slots: pa.ChunkedArray) -> np.ndarray:
    """The ranges as `bytes` objects."""
    return np.array(pc.list_flatten(slots).to_numpy()[1::2])


def to_views(slots: pa.ChunkedArray) -> np.ndarray:
    """The ranges as memoryviews."""
    views = []
    for pairs in pc.list_flatten(slots).chunks:
        data, edges = memoryview(pairs.buffers()[2]), text_offsets(pairs).tolist()
        views += [data[start:stop] for start, stop in zip(edges[1::2], edges[2::2], strict=True)]
    return np.fromiter(views, object, len(views))


def packed(slots: pa.ChunkedArray) -> pa.ChunkedArray:
    """A copy without the gaps' bytes."""
    return pa.chunked_array([chunk.take(np.arange(len(chunk))) for chunk in slots.chunks], slots.type)
