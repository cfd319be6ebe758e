"""Any block as one Arrow batch, and back. The sort moves, spills and gathers nothing else."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from torch.utils.data import DataChunk

from shardflow import arrow
from shardflow.block import Batches, Block, Columns, Indices, Objects, concat, joined_positions
from shardflow.sort.pickled import Pickled, pickle_all
from shardflow.sources.webdataset.samples import Samples

Kind = Literal["columns", "samples", "batches", "lists", "values", "pickles"]

# Values that come back from a column exactly as they went in.
_VALUE_TYPES = {int: pa.int64(), float: pa.float64(), str: pa.large_string(), bytes: pa.large_binary()}
_VIEWS = {pa.string_view().id: pa.large_string(), pa.binary_view().id: pa.large_binary()}
_BATCH_KINDS: dict[type, Kind] = {DataChunk: "batches", list: "lists"}


class Keyed(Block):
    """Records, and beside each the key that the user's function gave it."""

    def __init__(self, block: Block, keys: Objects) -> None:
        self.block = block
        self.keys = keys
        self.positions = block.positions

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def nbytes(self) -> int:
        return self.block.nbytes + self.keys.nbytes

    def records(self) -> list[Any]:
        return self.block.records()

    def slice(self, start: int, stop: int) -> Self:
        part = type(self)(self.block.slice(start, stop), self.keys.slice(start, stop))
        return part.placed(self.positions_at(np.s_[start:stop]))

    def take(self, indices: Indices) -> Self:
        return type(self)(self.block.take(indices), self.keys.take(indices)).placed(self.positions_at(indices))

    @classmethod
    def join(cls, blocks: Sequence[Self]) -> Block:
        keys = Objects(list(chain.from_iterable(part.keys.items for part in blocks)))
        return cls(concat([part.block for part in blocks]), keys).placed(joined_positions(blocks))


@dataclass(frozen=True)
class Form:
    """What kind of records a batch's leading columns stand for. `schema` has their names and their own types."""

    kind: Kind
    schema: pa.Schema

    def block(self, columns: Sequence[pa.Array], positions: Indices, names: Sequence[str] | None = None) -> Block:
        """The records that `flatten` made `columns` from. `names` says which columns these are, if not all."""
        if self.kind == "pickles":
            return Pickled(columns[0], positions)
        if self.kind == "values":
            return Objects(arrow.to_values(columns[0]), positions)
        if self.kind == "columns":
            schema = self.schema if names is None else pa.schema(map(self.schema.field, names), self.schema.metadata)
            return Columns(_restored(columns, schema) if columns else pa.table({"": positions}).select([]), positions)
        *heads, members = columns
        offsets = members.offsets.to_numpy()
        table = pa.Table.from_struct_array(members.flatten())
        if self.kind == "samples":
            firsts = _restored(heads, self.schema.remove(len(heads)))
            return Samples.from_tables(firsts, table, offsets - offsets[0], positions)
        table = _restored(list(map(storable, table.columns)), pa.schema(self.schema[0].type))
        return Batches(Columns(table), offsets - offsets[0], list if self.kind == "lists" else DataChunk, positions)


PICKLES = Form("pickles", pa.schema({"record": pa.large_binary()}))


def freeze(block: Block) -> Block:
    """The same records in a block that has no Python objects for anyone to change."""
    if isinstance(block, Columns | Samples | Pickled) or _is_nested(block):
        return block
    records = block.records()
    return block if _value_type(records) else Pickled(pickle_all(records), block.positions)


def flatten(block: Block) -> tuple[Form, list[pa.Array]]:
    """A block of under 2 GiB as columns that have one row a record."""
    if isinstance(block, Columns):
        return Form("columns", block.table.schema), [storable(column) for column in block.table.columns]
    if isinstance(block, Samples):
        heads, files, offsets = block.to_tables()
        nested = _nest(files, offsets)
        schema = heads.schema.append(pa.field("files", nested.type))
        return Form("samples", schema), [*map(storable, heads.columns), nested]
    if isinstance(block, Batches) and _is_nested(block):
        schema = pa.schema({"members": pa.struct(_members(block).schema)})
        return Form(_BATCH_KINDS[block.wrapper], schema), [_nest(_members(block), block.offsets)]
    if isinstance(block, Pickled):
        return PICKLES, [block.pickles]
    records = block.records()
    if kind := _value_type(records):
        try:
            return Form("values", pa.schema({"record": kind})), [pa.array(records, kind)]
        except OverflowError, UnicodeEncodeError:
            pass
    return PICKLES, [pickle_all(records)]


def storable(column: pa.ChunkedArray | pa.Array) -> pa.Array:
    """One array, in a type of which a few rows can be sent without the data of all the others."""
    kind = column.type
    if pa.types.is_dictionary(kind) and not kind.ordered:  # an ordered one's values would lose their order
        values = {pa.string(): pa.large_string(), pa.binary(): pa.large_binary()}.get(kind.value_type, kind.value_type)
        column = column.cast(pa.dictionary(kind.index_type, _without_views(values))).cast(_without_views(values))
    elif (plain := _without_views(kind)) != kind:
        column = column.cast(plain)
    if isinstance(column, pa.Array):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def _without_views(kind: pa.DataType) -> pa.DataType:
    if not kind.num_fields:
        return _VIEWS.get(kind.id, kind)
    fields = [field.with_type(_without_views(field.type)) for field in map(kind.field, range(kind.num_fields))]
    if pa.types.is_struct(kind):
        return pa.struct(fields)
    if pa.types.is_map(kind):
        return pa.map_(*fields[0].type, kind.keys_sorted)
    if pa.types.is_large_list(kind):
        return pa.large_list(fields[0])
    return pa.list_(fields[0], getattr(kind, "list_size", -1)) if arrow.is_list(kind) else kind


def _restored(columns: Sequence[pa.Array], schema: pa.Schema) -> pa.Table:
    return pa.Table.from_arrays(list(map(_restore, columns, schema.types, strict=True)), schema=schema)


def _restore(column: pa.Array, kind: pa.DataType) -> pa.Array | pa.ChunkedArray:
    if column.type == kind:
        return column
    if not pa.types.is_dictionary(kind):
        return column.cast(kind)
    encoded = pc.dictionary_encode(column)
    if len(encoded.dictionary) <= 2 ** (kind.index_type.bit_width - 1):
        return encoded.cast(kind)
    # Rows from several dictionaries have met, and the index type cannot number all their values.
    step = 2 ** (kind.index_type.bit_width - 1)
    return pa.chunked_array([_restore(column[start : start + step], kind) for start in range(0, len(column), step)])


def _value_type(records: list[Any]) -> pa.DataType | None:
    kinds = set(map(type, records))
    return _VALUE_TYPES.get(kinds.pop()) if len(kinds) == 1 else None


def _is_nested(block: Block) -> bool:
    if not isinstance(block, Batches) or block.wrapper not in _BATCH_KINDS:
        return False
    return isinstance(block.members, Columns) and block.members.table.num_columns > 0


def _members(batches: Batches) -> pa.Table:
    assert isinstance(batches.members, Columns)
    return batches.members.table


def _nest(members: pa.Table, offsets: Indices) -> pa.Array:
    rows = pa.StructArray.from_arrays(list(map(storable, members.columns)), members.column_names)
    return pa.LargeListArray.from_arrays(offsets, rows)
