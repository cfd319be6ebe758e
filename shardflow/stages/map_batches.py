"""The stage that calls a user's function on many records at once."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from shardflow import arrow
from shardflow.block import Block, Columns, Objects
from shardflow.errors import add_context
from shardflow.stages.functions import Column, FunctionStage, describe_record

FORMATS = ("list", "arrow", "numpy")


class MapBatches(FunctionStage):
    name = "map_batches"
    one_to_one = False
    multiplies = True

    def __init__(self, function: Callable[..., Any], batch_size: int, format: str, input_col: Column) -> None:
        super().__init__(function, input_col)
        if format not in FORMATS:
            raise ValueError(f"map_batches(): format is one of {FORMATS}, not {format!r}")
        if input_col is not None and format != "list":
            raise ValueError("map_batches(): input_col goes with format='list'")
        self.group_size = batch_size
        self.format = format

    def identity(self) -> str:
        return f"{super().identity()[:-1]}, {self.group_size}, format={self.format!r})"

    def apply(self, block: Block) -> Iterator[Block]:
        for start in range(0, len(block), self.group_size):
            group = block.slice(start, min(len(block), start + self.group_size))
            try:
                result = _as_block(self.function(self._argument(group)))
            except Exception as error:
                add_context(error, f"in {self!r}, on the {len(group)} records from {describe_record(group, 0)}")
                raise
            # Results that do not pair with the records take the first one's position.
            yield result.placed(group.positions_at(np.s_[:] if len(result) == len(group) else [0] * len(result)))

    def _argument(self, group: Block) -> Any:
        if self.format == "list":
            records = group.records()
            if isinstance(self.input_col, list | tuple):
                return [tuple(record[column] for column in self.input_col) for record in records]
            return records if self.input_col is None else [record[self.input_col] for record in records]
        if self.format == "numpy" and not isinstance(group, Columns):
            return {name: _stack(values) for name, values in arrow.transpose(group.records()).items()}
        batch = arrow.one_batch(group.table if isinstance(group, Columns) else arrow.from_records(group.records()))
        if self.format == "arrow":
            return batch
        return {name: _to_numpy(column) for name, column in zip(batch.column_names, batch.columns, strict=True)}


def _stack(values: list[Any]) -> np.ndarray:
    first = values[0]
    # NumPy's own text arrays drop trailing NULs.
    if isinstance(first, str | bytes | list) or any(np.shape(value) != np.shape(first) for value in values):
        return np.fromiter(values, object, len(values))
    return np.array(values)


def _to_numpy(column: pa.Array) -> np.ndarray:
    if pa.types.is_fixed_size_list(column.type) and not column.null_count:
        items = _to_numpy(column.flatten())
        return items.reshape(len(column), column.type.list_size, *items.shape[1:])
    if pa.types.is_integer(column.type) and column.null_count:  # Arrow would round them to floats
        return np.array(column.to_pylist(), object)
    return np.asarray(column.to_numpy(zero_copy_only=False, writable=True))


def _as_block(result: Any) -> Block:
    """Records, an Arrow table or batch, or a mapping from names to columns."""
    if isinstance(result, pa.RecordBatch | pa.Table):
        return Columns(pa.table(result))
    if result is None:
        raise TypeError("the function returned None instead of the batch's results")
    if not isinstance(result, Mapping):
        return Objects(list(result))
    lengths = {name: len(column) for name, column in result.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"the function returned columns of different lengths: {lengths}")
    arrays = {name: _to_arrow(column) for name, column in result.items()}
    if all(array is not None for array in arrays.values()):
        return Columns(pa.table(arrays))
    values = [result[name] if array is None else arrow.to_values(array) for name, array in arrays.items()]
    return Objects([dict(zip(result, row, strict=True)) for row in zip(*values, strict=True)])


def _to_arrow(column: Any) -> pa.Array | None:
    """The column as Arrow, where its type is plain from the column itself and not guessed from its values."""
    if isinstance(column, pa.Array | pa.ChunkedArray):
        return column
    if not isinstance(column, np.ndarray):
        return None
    if column.ndim == 2 and column.dtype.kind in "biuf" and column.shape[1]:
        return pa.FixedSizeListArray.from_arrays(column.ravel(), column.shape[1])
    if column.ndim == 1 and (column.dtype.kind in "biufmMU" or set(map(type, column)) in ({str}, {bytes})):
        return pa.array(column)
    return None
