"""Gathering rows, which is most of what the sort spends its time on, and weighing them."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardflow.block import Indices

_TEXT_OFFSETS = {pa.string().id: "i4", pa.binary().id: "i4", pa.large_string().id: "i8", pa.large_binary().id: "i8"}


def take_rows(batch: pa.RecordBatch, indices: Indices) -> pa.RecordBatch:
    """`batch.take(indices)` for indices that are known to be in range."""
    wanted = pa.array(indices)
    return pa.RecordBatch.from_arrays([_take(column, wanted) for column in batch.columns], schema=batch.schema)


def _take(column: pa.Array, indices: pa.Array) -> pa.Array:
    kind = column.type
    if len(indices) and not column.null_count:
        if kind.id in _TEXT_OFFSETS:
            return _take_texts(column, indices)
        if (pa.types.is_list(kind) or pa.types.is_large_list(kind)) and _is_packed(column.values):
            return _take_lists(column, indices)
    return pc.take(column, indices, boundscheck=False)


def _is_packed(values: pa.Array) -> bool:
    numbers = pa.types.is_integer(values.type) or pa.types.is_floating(values.type)
    return bool(numbers and len(values) and not values.null_count)


def _take_lists(column: pa.Array, indices: pa.Array) -> pa.Array:
    """Arrow gathers a list's items one by one. As a string of bytes, it is one copy: nine times as fast for tokens."""
    values, offsets = column.values, column.offsets.to_numpy()
    width = values.type.byte_width
    byte_offsets = pa.py_buffer((offsets.astype(np.int64) + values.offset) * width)
    texts = pa.Array.from_buffers(pa.large_binary(), len(column), [None, byte_offsets, values.buffers()[1]])
    _, taken_offsets, data = _take_texts(texts, indices).buffers()
    ends = (np.frombuffer(taken_offsets, np.int64, len(indices) + 1) // width).astype(offsets.dtype)
    items = pa.Array.from_buffers(values.type, int(ends[-1]), [None, data])
    return pa.Array.from_buffers(column.type, len(indices), [None, pa.py_buffer(ends)], children=[items])


def _take_texts(column: pa.Array, indices: pa.Array) -> pa.Array:
    """Values of one length (hashes, ids, embeddings) need no look at their offsets, which halves the time."""
    offsets = _text_offsets(column)
    first, width = int(offsets[0]), int(offsets[1] - offsets[0])
    is_even = 0 < width * len(indices) < 2**31 and offsets[-1] - first == width * len(column)
    # The check reads every offset, which a few rows do not repay.
    if not is_even or 16 * len(indices) < len(column) or (offsets[1:] - offsets[:-1] != width).any():
        return pc.take(column, indices, boundscheck=False)
    fixed = pa.Array.from_buffers(pa.binary(width), len(column), [None, column.buffers()[2].slice(first)])
    ends = np.arange(0, width * len(indices) + 1, width, dtype=offsets.dtype)
    data = pc.take(fixed, indices, boundscheck=False).buffers()[1]
    return pa.Array.from_buffers(column.type, len(indices), [None, pa.py_buffer(ends), data])


def _text_offsets(column: pa.Array) -> np.ndarray:
    offsets = np.frombuffer(column.buffers()[1], _TEXT_OFFSETS[column.type.id], column.offset + len(column) + 1)
    return offsets[column.offset :]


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
    if kind.id in _TEXT_OFFSETS:
        offsets = _text_offsets(column)
        return offsets[rows] + rows * offsets.itemsize
    if pa.types.is_fixed_size_list(kind):
        return _bytes_before(column.values, (rows + column.offset) * kind.list_size)
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_map(kind):
        offsets = column.offsets.to_numpy()
        return _bytes_before(column.values, offsets[rows].astype(np.int64)) + rows * offsets.itemsize
    if pa.types.is_struct(kind):
        return sum((_bytes_before(column.field(index), rows) for index in range(kind.num_fields)), np.zeros_like(rows))
    return rows * (column.nbytes // len(column) if kind.num_fields else max(1, kind.bit_width // 8))
