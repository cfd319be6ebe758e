"""Gathering Arrow rows, which is most of what shuffling and sorting spend their time on."""

from collections.abc import Callable
from itertools import repeat

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardflow.arrow import is_number
from shardflow.threads import cpu_pool, thread_count

_MAX_ARRAY_BYTES = 2**31 - 1  # a binary, string or list array has 32-bit offsets
_THREADED_ROWS = 20_000
_TASKS_A_THREAD = 4  # few, as each must win the GIL back from a busy trainer
TEXT_OFFSETS = {pa.string().id: "i4", pa.binary().id: "i4", pa.large_string().id: "i8", pa.large_binary().id: "i8"}


def take_table(table: pa.Table, indices: NDArray[np.int64], chunk_rows: int | None = None) -> pa.Table:
    """`table.take` for indices known to be in range, also where a column is past Arrow's 2 GiB an array.

    Columns of numbers come in chunks of `chunk_rows`, each in memory of its own.
    """
    if not table.num_columns:
        return pa.table({"": indices}).select([])
    wanted = pa.array(indices)
    if chunk_rows:
        wanted = pa.chunked_array(wanted[start : start + chunk_rows] for start in range(0, len(wanted), chunk_rows))
    if all(map(is_number, table.schema.types)):  # one call for all, however many they are
        return pc.take(table, wanted, boundscheck=False)
    columns = [
        pc.take(column, wanted, boundscheck=False) if is_number(column.type) else _take_column(column, indices)
        for column in table.columns
    ]
    return pa.Table.from_arrays(columns, schema=table.schema)


def begin_take(table: pa.Table, indices: NDArray[np.int64], chunk_rows: int) -> Callable[[], pa.Table]:
    """Starts `take_table`, in the thread pool if that pays, and returns the function that awaits it.

    Columns are let go of as they are gathered. If the caller drops the table, the result reuses its memory.
    """
    if len(table) < _THREADED_ROWS or table.num_columns < 2:
        taken = take_table(table, indices, chunk_rows)
        return lambda: taken
    groups = np.array_split(np.arange(table.num_columns), min(table.num_columns, _TASKS_A_THREAD * thread_count()))
    tables, schema = [table.select(group.tolist()) for group in groups], table.schema
    narrow = indices.astype(np.int32) if len(table) < 2**31 else indices  # each column reads them all again
    parts = cpu_pool().map(take_table, tables, repeat(narrow), repeat(chunk_rows))
    return lambda: pa.Table.from_arrays([column for part in parts for column in part.columns], schema=schema)


def _take_column(column: pa.ChunkedArray, indices: NDArray[np.int64]) -> pa.ChunkedArray:
    if column.num_chunks == 1 or not len(indices):
        return pa.chunked_array([_take(column.chunk(0), pa.array(indices))])
    if column.get_total_buffer_size() < _MAX_ARRAY_BYTES:
        return _take_column(pa.chunked_array([pa.concat_arrays(column.chunks)]), indices)
    starts = np.cumsum([0, *map(len, column.chunks)])
    order = np.argsort(indices)
    ascending = indices[order]
    cuts = np.searchsorted(ascending, starts)
    parts = [chunk.take(ascending[cuts[i] : cuts[i + 1]] - starts[i]) for i, chunk in enumerate(column.chunks)]
    picked = pa.chunked_array(parts)
    if picked.get_total_buffer_size() < _MAX_ARRAY_BYTES or len(indices) == 1:
        return picked.take(np.argsort(order))
    del parts, picked
    halves = [_take_column(column, half) for half in np.array_split(indices, 2)]
    return pa.chunked_array([chunk for half in halves for chunk in half.chunks])


def take_rows(batch: pa.RecordBatch, indices: NDArray[np.int64]) -> pa.RecordBatch:
    """`batch.take(indices)` for indices that are known to be in range."""
    wanted = pa.array(indices)
    return pa.RecordBatch.from_arrays([_take(column, wanted) for column in batch.columns], schema=batch.schema)


def _take(column: pa.Array, indices: pa.Array) -> pa.Array:
    kind = column.type
    if len(indices) and not column.null_count:
        if kind.id in TEXT_OFFSETS:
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
    offsets = text_offsets(column)
    first, width = int(offsets[0]), int(offsets[1] - offsets[0])
    is_even = 0 < width * len(indices) < 2**31 and offsets[-1] - first == width * len(column)
    # The check reads every offset, which a few rows do not repay.
    if not is_even or 16 * len(indices) < len(column) or (offsets[1:] - offsets[:-1] != width).any():
        return pc.take(column, indices, boundscheck=False)
    fixed = pa.Array.from_buffers(pa.binary(width), len(column), [None, column.buffers()[2].slice(first)])
    ends = np.arange(0, width * len(indices) + 1, width, dtype=offsets.dtype)
    data = pc.take(fixed, indices, boundscheck=False).buffers()[1]
    return pa.Array.from_buffers(column.type, len(indices), [None, pa.py_buffer(ends), data])


def text_offsets(column: pa.Array) -> np.ndarray:
    offsets = np.frombuffer(column.buffers()[1], TEXT_OFFSETS[column.type.id], column.offset + len(column) + 1)
    return offsets[column.offset :]
