"""The rows that the sort works on: a record's columns, any key columns that are not among them, and its position."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from shardflow import arrow
from shardflow.block import Block, Columns, Indices, concat
from shardflow.errors import no_such_column
from shardflow.sort.digits import KeyColumn, has_digits
from shardflow.sort.forms import PICKLES, Form, Keyed, flatten, storable
from shardflow.sort.options import SortOptions
from shardflow.sort.order import sort_order
from shardflow.sort.pickled import pickle_all
from shardflow.sort.python_keys import plain_keys, typed_column

_JOIN_BYTES = 1 << 20
_ANY_INTEGER = pa.decimal128(20, 0)


class KeyField(NamedTuple):
    column: int
    kind: pa.DataType | None
    """None for pickles."""
    descending: bool


@dataclass(frozen=True)
class RowType:
    """How a batch's rows are laid out. The last of the `keys` is the position, or a number that breaks its ties."""

    form: Form
    keys: tuple[KeyField, ...]

    def key_batch(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        return batch.select([key.column for key in self.keys])

    def record_batch(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        return batch.select(range(len(self.form.schema)))

    def order(self, key_batch: pa.RecordBatch) -> Indices:
        pairs = zip(key_batch.columns, self.keys, strict=True)
        return sort_order([KeyColumn(values, key.descending, key.kind is None) for values, key in pairs])


def to_rows(blocks: Iterable[Block], options: SortOptions, max_bytes: int) -> Iterator[tuple[RowType, pa.RecordBatch]]:
    """The blocks as batches that are neither tiny nor, unless they are one record, over `max_bytes`."""
    waiting: list[Block] = []
    nbytes, enough = 0, min(_JOIN_BYTES, max_bytes // 2)
    for block in blocks:
        if not len(block):
            continue
        size = block.nbytes
        if waiting and size >= enough:  # joining would copy a block that is large enough as it is
            yield from _cut(concat(waiting), options, max_bytes)
            waiting, nbytes = [], 0
        waiting.append(block)
        nbytes += size
        del block
        if nbytes >= enough:
            yield from _cut(concat(waiting), options, max_bytes)
            waiting, nbytes = [], 0
    if waiting:
        yield from _cut(concat(waiting), options, max_bytes)


def common_type(types: Sequence[RowType], *, numbered: bool) -> RowType:
    """A type that rows of all these types can take. `numbered` adds a last key, for rows that share a position."""
    first = types[0]
    if all(other == first for other in types):
        form, keys = first.form, list(first.keys)
    else:
        form = first.form if all(other.form == first.form for other in types) else PICKLES
        keys = [
            KeyField(column, _common_kind({field.kind for field in fields}), fields[0].descending)
            for column, fields in enumerate(zip(*(other.keys for other in types), strict=True), len(form.schema))
        ]
    if numbered:
        keys.append(KeyField(keys[-1].column + 1, pa.int64(), False))
    return RowType(form, tuple(keys))


def convert(batch: pa.RecordBatch, source: RowType, target: RowType, first_number: int) -> pa.RecordBatch:
    """The batch in the type that `common_type` chose."""
    columns = source.record_batch(batch).columns
    if source.form != target.form:
        columns = [pickle_all(source.form.block(columns, np.arange(len(batch))).records())]
    for old, new in zip(source.keys, target.keys, strict=False):
        if new.column >= len(columns):
            values = batch.column(old.column)
            if new.kind != old.kind:
                values = pickle_all(_python_values(values)) if new.kind is None else values.cast(new.kind)
            columns.append(values)
    if len(target.keys) > len(source.keys):
        columns.append(pa.array(np.arange(first_number, first_number + len(batch))))
    return _batch_of(columns)


def _cut(block: Block, options: SortOptions, max_bytes: int) -> Iterator[tuple[RowType, pa.RecordBatch]]:
    parts = min(len(block), -(-block.nbytes // max_bytes))
    if parts <= 1:
        yield _to_rows(block, options)
        return
    for part in range(parts):
        yield from _cut(block.slice(len(block) * part // parts, len(block) * (part + 1) // parts), options, max_bytes)


def _to_rows(block: Block, options: SortOptions) -> tuple[RowType, pa.RecordBatch]:
    form, columns = flatten(block.block if isinstance(block, Keyed) else block)
    keys = []
    directions = [descending for _, descending in options.columns] or [options.descending]
    for values, descending in zip(_key_values(block, form, columns, options), directions, strict=True):
        if isinstance(values, pa.Array) and not has_digits(values.type):
            values = _python_values(values)
        typed = typed_column(values) if isinstance(values, list) else values
        column = next((index for index, other in enumerate(columns) if other is typed), len(columns))
        if column == len(columns):
            columns.append(pickle_all(values) if typed is None else typed)
        keys.append(KeyField(column, None if typed is None else typed.type, descending))
    keys.append(KeyField(len(columns), pa.int64(), False))
    columns.append(pa.array(block.positions, pa.int64()))
    return RowType(form, tuple(keys)), _batch_of(columns)


def _key_values(block: Block, form: Form, columns: list[pa.Array], options: SortOptions) -> list[Any]:
    """Each part of the key, as an array or a list."""
    if options.runs_user_code:
        assert isinstance(block, Keyed), "SortOptions.key_stage must run before the sort"
        return [block.keys.items]
    names = [name for name, _ in options.columns]
    if not names:
        if form.kind in ("columns", "samples"):
            raise TypeError(
                "global_sort cannot compare records that are dicts; give it a key, "
                f"such as one of {list(block.slice(0, 1).records()[0])}"
            )
        return [columns[0] if form.kind == "values" else plain_keys(block.records())]
    if isinstance(block, Columns):
        if missing := [name for name in names if name not in form.schema.names]:
            raise KeyError(f"global_sort: {no_such_column(missing[0], form.schema.names)}")
        return [columns[form.schema.names.index(name)] for name in names]
    if hasattr(block, "column"):
        return [storable(block.column(name)) for name in names]
    records = block.records()
    return [plain_keys(_field_of(records, name, block)) for name in names]


def _field_of(records: list[Any], name: str, block: Block) -> list[Any]:
    values: list[Any] = []
    try:
        values.extend(record[name] for record in records)
    except LookupError, TypeError:
        record = records[len(values)]
        place = "a record" if block.positions is None else f"record {block.positions[len(values)]}"
        if hasattr(record, "keys"):
            raise KeyError(f"global_sort: {place} has no column {name!r}; it has {list(record.keys())}") from None
        raise TypeError(
            f"global_sort: the key {name!r} names a column, but {place} is {record!r:.100}, not a dict; "
            "give a function as the key"
        ) from None
    return values


def _python_values(values: pa.Array) -> list[Any]:
    if not pa.types.is_struct(values.type):
        return plain_keys(arrow.to_values(values))
    tuples = zip(*map(_python_values, values.flatten()), strict=True)
    return [key if valid else None for key, valid in zip(tuples, values.is_valid().to_pylist(), strict=True)]


def _common_kind(kinds: set[pa.DataType | None]) -> pa.DataType | None:
    kinds = kinds - {pa.null()} or kinds
    if len(kinds) == 1:
        return kinds.pop()
    if None in kinds:
        return None
    if all(map(pa.types.is_integer, kinds)):
        return _ANY_INTEGER if pa.uint64() in kinds else pa.int64()
    if all(map(pa.types.is_floating, kinds)):
        return pa.float64()
    return pa.large_string() if kinds == {pa.string(), pa.large_string()} else None


def _batch_of(columns: list[pa.Array]) -> pa.RecordBatch:
    return pa.RecordBatch.from_arrays(columns, list(map(str, range(len(columns)))))
