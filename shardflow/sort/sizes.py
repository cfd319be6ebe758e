"""Weighing runs of rows."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from shardflow.block import Indices
from shardflow.gather import TEXT_OFFSETS, text_offsets


def bytes_between(columns: Iterable[pa.Array], cuts: Indices) -> Indices:
    """The size of the rows from each cut to the next. Unlike `nbytes`, the sum is the same however they are cut."""
    before = sum((_bytes_before(column, cuts) for column in columns), np.zeros_like(cuts))
    return before[1:] - before[:-1]


def _bytes_before(column: pa.Array, rows: Indices) -> Indices:
    kind = column.type
    if not len(column) or pa.types.is_null(kind):
        return np.zeros_like(rows)
    if isinstance(kind, pa.BaseExtensionType):
        return _bytes_before(column.storage, rows)
    if kind.id in TEXT_OFFSETS:
        offsets = text_offsets(column)
        return offsets[rows] + rows * offsets.itemsize
    if pa.types.is_fixed_size_list(kind):
        return _bytes_before(column.values, (rows + column.offset) * kind.list_size)
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_map(kind):
        offsets = column.offsets.to_numpy()
        return _bytes_before(column.values, offsets[rows].astype(np.int64)) + rows * offsets.itemsize
    if pa.types.is_struct(kind):
        return sum((_bytes_before(column.field(index), rows) for index in range(kind.num_fields)), np.zeros_like(rows))
    return rows * (column.nbytes // len(column) if kind.num_fields else max(1, kind.bit_width // 8))
