"""Arrow operations that pyarrow's own calls do slowly or not at every size."""

from collections.abc import Mapping, Sequence
from itertools import repeat
from operator import itemgetter
from types import SimpleNamespace
from typing import Any

import numpy as np
import pyarrow as pa

from shardflow.collector import collector_paused


def table_bytes(table: pa.Table) -> int:
    try:
        return int(table.nbytes)
    except pa.ArrowTypeError:  # view types cannot say what a slice of them holds
        return int(table.get_total_buffer_size())


@collector_paused()
def to_records(table: pa.Table) -> list[dict[str, Any]]:
    """What `table.to_pylist()` gives, faster."""
    if not (table.num_columns and table.num_rows):
        return [{} for _ in range(table.num_rows)]
    try:
        return list(table.to_struct_array().to_pylist())
    except ValueError:  # a timestamp that `datetime` cannot hold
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


def ipc_parts(table: pa.Table) -> list[Any]:
    """`to_ipc` as buffers to lay end to end, of which the large ones are the table's own."""
    parts: list[Any] = []
    _write_ipc(table, pa.PythonFile(SimpleNamespace(write=parts.append, closed=False), "w"))
    return parts


def _write_ipc(table: pa.Table, sink: pa.NativeFile) -> None:
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)


def from_ipc(buffer: Any) -> pa.Table:
    """A table that points into `buffer`."""
    return pa.ipc.open_stream(pa.py_buffer(buffer)).read_all()


def one_batch(table: pa.Table) -> pa.RecordBatch:
    return joined(table.to_batches())


def joined(batches: Sequence[pa.RecordBatch]) -> pa.RecordBatch:
    """`concat_batches`, which would copy a single batch too."""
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
    return {name: list(map(itemgetter(name), records)) for name in names}


def from_records(records: Sequence[Any]) -> pa.Table:
    return pa.table(transpose(records))
