"""One schema for tables whose schemas differ, where that loses nothing."""

from collections.abc import Iterable, Sequence

import pyarrow as pa
from pyarrow import types

from shardflow.arrow import is_list

_UNITS = ["s", "ms", "us", "ns"]
_SIGNED = {8: pa.int8(), 16: pa.int16(), 32: pa.int32(), 64: pa.int64()}
_FLOATS = {16: pa.float16(), 32: pa.float32(), 64: pa.float64()}
_TEXT = (pa.string(), pa.large_string())


class TypeConflict(ValueError):
    """No type holds the values of two others."""


def unify(schemas: Iterable[tuple[str, Sequence[pa.Field]]], remedy: str, by_value: bool = False) -> pa.Schema:
    """The narrowest schema that holds them all. Each comes with where it is from, which a conflict names.

    Columns keep the order in which they first appear, and one that a schema lacks may be null. With `by_value`,
    types also meet where only some of their values fit, as int64 and float64 do, and `conform` raises for the rest.
    """
    merged: dict[str, pa.Field] = {}
    sightings: dict[str, dict[pa.DataType, str]] = {}
    for number, (origin, fields) in enumerate(schemas):
        for name in merged.keys() - {field.name for field in fields}:
            merged[name] = merged[name].with_nullable(True)
        for field in fields:
            seen = sightings.setdefault(field.name, {})
            try:
                earlier = merged.get(field.name, field.with_nullable(True) if number else field)
                merged[field.name] = _widen_field(earlier, field, by_value)
            except TypeConflict:
                kind = next((kind for kind in seen if not _can_widen(kind, field.type, by_value)), list(seen)[-1])
                raise TypeConflict(
                    f"column {field.name!r} is {kind} in {seen[kind]} but {field.type} in {origin}, "
                    f"and no type holds both without loss. {remedy}"
                ) from None
            seen.setdefault(field.type, origin)
    return pa.schema(merged.values())


def _can_widen(a: pa.DataType, b: pa.DataType, by_value: bool) -> bool:
    try:
        widen(a, b, by_value)
    except TypeConflict:
        return False
    return True


def _widen_field(a: pa.Field, b: pa.Field, by_value: bool) -> pa.Field:
    return a if a.equals(b) else a.with_type(widen(a.type, b.type, by_value)).with_nullable(a.nullable or b.nullable)


def widen(a: pa.DataType, b: pa.DataType, by_value: bool) -> pa.DataType:
    if a == b or types.is_null(b):
        return a
    if types.is_null(a):
        return b
    if types.is_dictionary(a) or types.is_dictionary(b):
        a, b = (kind.value_type if types.is_dictionary(kind) else kind for kind in (a, b))
        return widen(a, b, by_value)
    if all(types.is_integer(kind) or types.is_floating(kind) for kind in (a, b)):
        return _widen_numbers(a, b, by_value)
    if a in _TEXT and b in _TEXT:
        return pa.large_string()
    if all(kind in (pa.binary(), pa.large_binary()) or types.is_fixed_size_binary(kind) for kind in (a, b)):
        return pa.large_binary() if pa.large_binary() in (a, b) else pa.binary()
    if types.is_timestamp(a) and types.is_timestamp(b) and a.tz and b.tz and a.tz != b.tz:
        a, b = pa.timestamp(a.unit, "UTC"), pa.timestamp(b.unit, "UTC")
    if any(
        is_kind(a) and is_kind(b) and getattr(a, "tz", None) == getattr(b, "tz", None)
        for is_kind in (types.is_timestamp, types.is_duration, types.is_time)
    ):
        return max(a, b, key=lambda kind: _UNITS.index(kind.unit))
    if types.is_decimal(a) and types.is_decimal(b):
        scale = max(a.scale, b.scale)
        precision = max(a.precision - a.scale, b.precision - b.scale) + scale
        if precision <= 76:
            return (pa.decimal128 if precision <= 38 else pa.decimal256)(precision, scale)
    if is_list(a) and is_list(b):
        item = _widen_field(a.value_field, b.value_field, by_value)
        if types.is_large_list(a) or types.is_large_list(b):
            return pa.large_list(item)
        sizes = {getattr(kind, "list_size", -1) for kind in (a, b)}
        return pa.list_(item, sizes.pop() if len(sizes) == 1 else -1)
    if types.is_map(a) and types.is_map(b):
        return pa.map_(
            _widen_field(a.key_field, b.key_field, by_value), _widen_field(a.item_field, b.item_field, by_value)
        )
    if types.is_struct(a) and types.is_struct(b):
        return pa.struct(unify([("", list(a)), ("", list(b))], "", by_value))
    raise TypeConflict


def _widen_numbers(a: pa.DataType, b: pa.DataType, by_value: bool) -> pa.DataType:
    if types.is_unsigned_integer(a) and types.is_unsigned_integer(b):
        return max(a, b, key=lambda kind: kind.bit_width)
    floats = types.is_floating(a) or types.is_floating(b)
    is_native, by_width = (types.is_floating, _FLOATS) if floats else (types.is_signed_integer, _SIGNED)
    # An integer fits a float of twice its width, and an unsigned one a signed one of twice its width.
    bits = max(kind.bit_width * (1 if is_native(kind) else 2) for kind in (a, b))
    if bits in by_width:
        return by_width[bits]
    if by_value:
        return pa.float64() if floats else pa.uint64()
    raise TypeConflict


def workable(kind: pa.DataType) -> pa.DataType:
    """`kind`, or one with the same values on which Arrow can join, take and measure."""
    if types.is_string_view(kind):
        return pa.large_string()
    if types.is_binary_view(kind):
        return pa.large_binary()
    if types.is_dictionary(kind):  # the dictionaries of many row groups must fit one index type
        return pa.dictionary(pa.int32(), workable(kind.value_type), kind.ordered)
    if types.is_struct(kind):
        return pa.struct(map(workable_field, kind))
    if types.is_map(kind):
        return pa.map_(workable_field(kind.key_field), workable_field(kind.item_field), kind.keys_sorted)
    if types.is_large_list(kind):
        return pa.large_list(workable_field(kind.value_field))
    if is_list(kind):
        return pa.list_(workable_field(kind.value_field), getattr(kind, "list_size", -1))
    return kind


def workable_field(field: pa.Field) -> pa.Field:
    kind = workable(field.type)
    return field if kind == field.type else field.with_type(kind)


def conform(table: pa.Table, schema: pa.Schema, constants: dict[str, pa.Scalar] | None = None) -> pa.Table:
    """`table` with a schema that `unify` gave. Columns that it lacks are filled from `constants`, or with nulls."""
    if table.schema.equals(schema):
        return table
    if not schema.names:
        return table.select([])
    present = dict(zip(table.column_names, table.columns, strict=True))

    def column(field: pa.Field) -> pa.ChunkedArray | pa.Array:
        if field.name in present:
            try:
                return present[field.name].cast(field.type)
            except pa.ArrowException as error:
                raise ValueError(f"column {field.name!r} does not fit {field.type} ({error})") from None
        if constants and field.name in constants:
            return pa.repeat(constants[field.name].cast(field.type), table.num_rows)
        return pa.nulls(table.num_rows, field.type)

    return pa.Table.from_arrays(list(map(column, schema)), schema=schema)
