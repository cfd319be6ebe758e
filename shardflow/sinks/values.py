"""Python values as Arrow arrays that read back equal.

pyarrow's own inference goes by the first record's keys and coerces mixed values: text to bytes, a datetime to a date.
Here it only ever sees values of one kind, and kinds meet where `widen` says that they can.
"""

import datetime
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial, reduce
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from shardflow import arrow
from shardflow.block import offsets_of
from shardflow.sources.parquet.schema import TypeConflict, widen

# All values of one of these types have the same Arrow type, or else pyarrow raises.
_PLAIN = {bool, int, float, str, bytes, datetime.date, datetime.timedelta}


def to_table(records: Sequence[Any], schema: pa.Schema | None) -> pa.Table:
    """Dict records as a table. A key that a record lacks is null there. `schema` is heeded only for maps."""
    for record in records:
        if not isinstance(record, Mapping) or not record:
            raise TypeError(f"write_parquet: records must be dicts with at least one key, not {record!r:.80}")
    columns = {}
    for name in _keys(records):
        values = [record.get(name) for record in records]
        asked = schema.field(name).type if schema and name in schema.names else None
        try:
            # Python has no values that say "map".
            columns[name] = pa.array(values, asked) if asked and _holds_map(asked) else to_array(values)
        except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
            raise TypeError(
                f"write_parquet: column {name!r} cannot be stored as it is: {error}. Convert its values in a map."
            ) from None
    return pa.table(columns)


def _keys(mappings: Sequence[Mapping[Any, Any]]) -> list[str]:
    keys = list(dict.fromkeys(chain.from_iterable(mappings)))
    for key in keys:
        if not isinstance(key, str):
            raise TypeError(f"Parquet's names are text, and a dict has the key {key!r}")
    return keys


def _holds_map(kind: pa.DataType) -> bool:
    return pa.types.is_map(kind) or any(_holds_map(kind.field(i).type) for i in range(kind.num_fields))


def to_array(values: list[Any]) -> pa.Array:
    types = set(map(type, values)) - {type(None)}
    if len(types) <= 1 and types <= _PLAIN:
        return _plain_array(values)
    groups: defaultdict[object, list[int]] = defaultdict(list)
    values = [_from_tensor(value) if isinstance(value, torch.Tensor) else value for value in values]
    for position, value in enumerate(values):
        groups[_kind(value)].append(position)
    arrays = [_array_of_one_kind([values[position] for position in group]) for group in groups.values()]
    if len(arrays) == 1:
        return arrays[0]
    try:
        common = reduce(partial(widen, by_value=True), (array.type for array in arrays))
    except TypeConflict:
        raise TypeError("it mixes " + " and ".join(str(a.type) for a in arrays if a.type != pa.null())) from None
    order = np.argsort(np.concatenate(list(groups.values())))
    return pa.concat_arrays([array.cast(common) for array in arrays]).take(order)


def _from_tensor(tensor: torch.Tensor) -> np.ndarray:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


def _kind(value: Any) -> object:
    if isinstance(value, np.ndarray | np.generic):
        return type(value), value.dtype, value.ndim
    if isinstance(value, datetime.datetime | datetime.time):
        return type(value), value.tzinfo is None
    return list if isinstance(value, tuple) else type(value)


def _plain_array(values: list[Any]) -> pa.Array:
    try:
        return pa.array(values)
    except OverflowError:
        return pa.array(values, pa.uint64())


def _array_of_one_kind(values: list[Any]) -> pa.Array:
    first = values[0]
    if isinstance(first, np.ma.MaskedArray):
        return to_array([value.tolist() for value in values])
    if isinstance(first, np.ndarray):
        return _from_ndarrays(values)
    if isinstance(first, list | tuple):
        return _lists([len(value) for value in values], to_array(list(chain.from_iterable(values))))
    if isinstance(first, Mapping):
        if not (keys := _keys(values)):
            return pa.array(values, pa.struct([]))
        return pa.StructArray.from_arrays([to_array([value.get(key) for value in values]) for key in keys], keys)
    if isinstance(first, set | frozenset) or (isinstance(first, datetime.time) and first.tzinfo):
        raise TypeError(f"Parquet has no type for {first!r:.80}")
    if hasattr(first, "nanosecond"):  # a pandas timestamp
        return pa.array(values, pa.timestamp("ns", pa.array(values[:1]).type.tz))
    return _plain_array(values)


def _from_ndarrays(arrays: list[np.ndarray]) -> pa.Array:
    """Arrays of one dtype and rank, as lists nested to that depth."""
    flat = np.concatenate([array.ravel() for array in arrays])
    result = to_array(flat.tolist()) if flat.dtype.kind in "OSUT" else pa.array(flat)
    shapes = np.array([array.shape for array in arrays], np.int64)
    for axis in reversed(range(arrays[0].ndim)):
        result = _lists(np.repeat(shapes[:, axis], shapes[:, :axis].prod(axis=1)), result)
    return result


def _lists(sizes: Any, items: pa.Array) -> pa.Array:
    return pa.ListArray.from_arrays(pa.array(offsets_of(sizes), pa.int32()), items)


def unstored_field(kind: pa.DataType, stored: pa.DataType) -> str | None:
    """The name of a field, at any depth of `kind`, that a cast to `stored` would drop."""
    if arrow.is_list(kind) and arrow.is_list(stored):
        return unstored_field(kind.value_type, stored.value_type)
    if pa.types.is_struct(kind) and pa.types.is_struct(stored):
        for field in kind:
            if stored.get_field_index(field.name) < 0:
                return str(field.name)
            if inner := unstored_field(field.type, stored.field(field.name).type):
                return f"{field.name}.{inner}"
    return None
