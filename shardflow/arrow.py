"""Arrow operations that pyarrow's own calls do slowly or not at every size."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import repeat
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardflow.collector import collector_paused

# A binary, string or list array has 32-bit offsets.
_MAX_ARRAY_BYTES = 2**31 - 1


def table_bytes(table: pa.Table) -> int:
    try:
        return int(table.nbytes)
    except pa.ArrowTypeError:  # view types cannot say what a slice of them holds
        return int(table.get_total_buffer_size())


def take(table: pa.Table, indices: NDArray[np.int64], each: Callable[..., Iterable[Any]] = map) -> pa.Table:
    """`table.take` for indices known to be in range, also where a column is past Arrow's 2 GiB an array.

    `each` maps over the columns, and may be a thread pool's.
    """
    if not table.num_columns:
        return pa.table({"": indices}).select([])
    if each is map and table.get_total_buffer_size() < _MAX_ARRAY_BYTES:
        return pc.take(table, indices, boundscheck=False)
    return pa.Table.from_arrays(list(each(_take_column, table.columns, repeat(indices))), schema=table.schema)


def _take_column(column: pa.ChunkedArray, indices: NDArray[np.int64]) -> pa.ChunkedArray:
    if column.num_chunks == 1 or not len(indices):
        return pa.chunked_array([pc.take(column.chunk(0), indices, boundscheck=False)])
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


@collector_paused()
def to_records(table: pa.Table) -> list[dict[str, Any]]:
    """What `table.to_pylist()` gives, faster."""
    if not table.num_columns:
        return [{} for _ in range(table.num_rows)]
    rows = zip(*map(to_values, table.columns), strict=True)
    return list(map(dict, map(zip, repeat(table.column_names), rows)))


def to_values(column: pa.ChunkedArray | pa.Array) -> list[Any]:
    """A column's Python values. A timestamp too fine for `datetime` becomes a `numpy.datetime64`."""
    if is_number(column.type) and not column.null_count:
        return list(column.to_numpy(zero_copy_only=False).tolist())
    try:
        return list(column.to_pylist())
    except ValueError:
        if not (pa.types.is_timestamp(column.type) or pa.types.is_duration(column.type)):
            raise
        exact = column.to_numpy(zero_copy_only=False)
        return [value if value.astype(np.int64) % 1000 and scalar.is_valid else scalar.as_py()
                for value, scalar in zip(exact, column, strict=True)]  # fmt: skip


def is_number(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind))


def is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def to_ipc(table: pa.Table) -> pa.Buffer:
    # Measuring first spares the copies of a buffer that grows.
    measure = pa.MockOutputStream()
    _write_ipc(table, measure)
    buffer = pa.allocate_buffer(measure.size())
    _write_ipc(table, pa.FixedSizeBufferWriter(buffer))
    return buffer


def _write_ipc(table: pa.Table, sink: pa.NativeFile) -> None:
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)


def from_ipc(buffer: Any) -> pa.Table:
    """A table that points into `buffer`."""
    return pa.ipc.open_stream(pa.py_buffer(buffer)).read_all()


def one_batch(table: pa.Table) -> pa.RecordBatch:
    batches = table.to_batches()
    return batches[0] if len(batches) == 1 else pa.concat_batches(batches)


def transpose(records: Sequence[Any]) -> dict[Any, list[Any]]:
    """Dict records as lists by key. All must have the same keys."""
    first = records[0]
    if not isinstance(first, Mapping):
        raise TypeError(f"columns are made from dict records, not from {type(first).__name__}")
    names = first.keys()
    for record in records:
        if record.keys() != names:
            raise ValueError(f"only some records of a batch have {sorted(map(str, record.keys() ^ names))}")
    return {name: [record[name] for record in records] for name in names}


def from_records(records: Sequence[Any]) -> pa.Table:
    return pa.table(transpose(records))
