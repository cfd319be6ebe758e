"""The block that holds WebDataset samples until Python needs them."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardflow.block import Batches, Block, Columns, Indices, joined_positions
from shardflow.collector import collector_paused
from shardflow.gather import text_offsets
from shardflow.sources.webdataset import slots
from shardflow.sources.webdataset.names import to_bytes, to_text


class Samples(Block):
    """Dicts of bytes, as rows of `heads` (`__key__`, `__url__`) and a run of `files` rows (`field`, `data`) for each.

    Samples need not have the same fields, so a column for each field would not do. Names are kept as bytes, since
    those in a tar need not be UTF-8. `data` holds slots (see `slots`), which point into the buffer that was read.
    """

    def __init__(self, heads: Columns, files: Batches, positions: Indices | None) -> None:
        self.heads = heads
        self.files = files
        self.positions = positions

    def __len__(self) -> int:
        return len(self.heads)

    @property
    def nbytes(self) -> int:
        return self.heads.nbytes + self.files.nbytes

    @property
    def fields(self) -> list[str]:
        """The fields that these samples, or others read with them, have."""
        return self._fields[0].tolist()

    @cached_property
    def _fields(self) -> tuple[np.ndarray, np.ndarray]:
        return _distinct(self._file_table["field"])

    @collector_paused()
    def records(
        self, decoders: Mapping[str, Callable[[bytes], Any]] | None = None, *, views: bool = False
    ) -> list[Any]:
        """With `decoders`, those fields are converted first, each for all samples at once. `views` copies no bytes."""
        heads, files = self.heads.table, self._file_table
        names, numbers = self._fields
        values = (slots.to_views if views else slots.to_objects)(files["data"])
        for number, name in enumerate(names):
            if decoders and name in decoders:
                rows = np.flatnonzero(numbers == number)
                values[rows] = np.fromiter(map(decoders[name], values[rows].tolist()), object, len(rows))
        keys, (urls, shards) = _texts(heads["__key__"]), _distinct(heads["__url__"])
        records = [{"__key__": key, "__url__": url} for key, url in zip(keys, urls[shards].tolist(), strict=True)]
        owners = np.repeat(np.fromiter(records, object, len(records)), self.files.sizes).tolist()
        for record, name, value in zip(owners, names[numbers].tolist(), values.tolist(), strict=True):
            record[name] = value
        return records

    def column(self, name: str) -> pa.Array:
        """`record[name]` of every sample, without making the records. Raises KeyError if a sample lacks it."""
        if name in self.heads.table.column_names:
            return _as_text(self.heads.table[name].cast(pa.large_binary())).combine_chunks()
        files = self._file_table
        values = slots.values(files["data"].filter(pc.equal(files["field"], to_bytes(name))))
        if len(values) < len(self):
            lacking = next(record for record in self.records() if name not in record)
            raise KeyError(f"sample {lacking['__key__']!r} of {lacking['__url__']} has no field {name!r}")
        return values.combine_chunks()

    def slice(self, start: int, stop: int) -> Self:
        positions = self.positions_at(np.s_[start:stop])
        return type(self)(self.heads.slice(start, stop), self.files.slice(start, stop), positions)

    def take(self, indices: Indices) -> Self:
        return type(self)(self.heads.take(indices), self.files.take(indices), self.positions_at(indices))

    @classmethod
    def join(cls, blocks: Sequence[Self]) -> Block:
        heads, files = Columns.join([block.heads for block in blocks]), Batches.join([block.files for block in blocks])
        assert isinstance(heads, Columns) and isinstance(files, Batches)
        return cls(heads, files, joined_positions(blocks))

    def compact(self) -> Self:
        return type(self)(self.heads.compact(), self.files.compact(), self.positions)

    def to_tables(self) -> tuple[pa.Table, pa.Table, Indices]:
        """The samples as plain Arrow: a row for each, a row for each of their files, and each one's first file."""
        files = self._file_table
        plain = pa.table({"field": files["field"], "data": slots.values(files["data"])})
        return self.heads.table, plain, self.files.offsets

    @classmethod
    def from_tables(cls, heads: pa.Table, files: pa.Table, offsets: Indices, positions: Indices) -> Self:
        data = files["data"].chunk(0) if files["data"].num_chunks == 1 else files["data"].combine_chunks()
        edges = text_offsets(data)
        in_slots = slots.over(data.buffers()[2], edges[:-1], np.diff(edges))
        table = pa.table({"field": files["field"].dictionary_encode(), "data": in_slots})
        return cls(Columns(heads), Batches(Columns(table), offsets), positions)

    def __reduce__(self) -> tuple[Any, ...]:
        table = self._file_table
        table = table.set_column(table.column_names.index("data"), "data", slots.packed(table["data"]))
        return type(self), (self.heads, Batches(Columns(table), self.files.offsets), self.positions)

    @property
    def _file_table(self) -> pa.Table:
        assert isinstance(self.files.members, Columns)
        return self.files.members.table


def _as_text(names: pa.ChunkedArray) -> pa.ChunkedArray:
    """As strings, or as they are if one is not UTF-8."""
    try:
        return names.cast(pa.large_string())
    except pa.ArrowInvalid:
        return names


def _texts(names: pa.ChunkedArray) -> list[str]:
    names = _as_text(names)
    values = names.to_numpy().tolist()
    return list(map(to_text, values) if names.type == pa.large_binary() else values)


def _distinct(names: pa.ChunkedArray) -> tuple[np.ndarray, np.ndarray]:
    """A column's distinct names as text objects, and each row's index into them."""
    encoded = pc.dictionary_encode(names).combine_chunks()
    return np.array([to_text(name) for name in encoded.dictionary.to_pylist()], object), encoded.indices.to_numpy()
