"""The block that holds WebDataset samples until Python needs them."""

from collections.abc import Sequence
from itertools import chain
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardflow.block import Batches, Block, Columns, Indices, joined_positions
from shardflow.sources.webdataset.names import to_bytes, to_text


class Samples(Block):
    """Dicts of bytes, as rows of `heads` (`__key__`, `__url__`) and a run of `files` rows (`field`, `data`) for each.

    Samples need not have the same fields, so a column for each field would not do. Names are kept as bytes, since
    those in a tar need not be UTF-8.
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

    def records(self) -> list[Any]:
        heads, files = self.heads.table, self._file_table
        keys = map(to_text, heads["__key__"].to_pylist())
        records: list[dict[str, Any]] = [
            {"__key__": key, "__url__": url} for key, url in zip(keys, _repeated_texts(heads["__url__"]), strict=True)
        ]
        owners = np.repeat(np.fromiter(records, object, len(records)), self.files.sizes).tolist()
        contents = chain.from_iterable(chunk.to_numpy(zero_copy_only=False).tolist() for chunk in files["data"].chunks)
        for record, field, data in zip(owners, _repeated_texts(files["field"]), contents, strict=True):
            record[field] = data
        return records

    def column(self, name: str) -> pa.Array:
        """`record[name]` of every sample, without making the records. Raises KeyError if a sample lacks it."""
        if name in self.heads.table.column_names:
            names = self.heads.table[name].combine_chunks()
            try:
                return names.cast(pa.large_string())
            except pa.ArrowInvalid:  # not UTF-8
                return names
        files = self._file_table
        values = files["data"].filter(pc.equal(files["field"], to_bytes(name))).combine_chunks()
        if len(values) < len(self):
            lacking = next(record for record in self.records() if name not in record)
            raise KeyError(f"sample {lacking['__key__']!r} of {lacking['__url__']} has no field {name!r}")
        return values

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

    @property
    def _file_table(self) -> pa.Table:
        assert isinstance(self.files.members, Columns)
        return self.files.members.table


def _repeated_texts(names: pa.ChunkedArray) -> list[str]:
    """Names as text, with one object for each distinct name."""
    encoded = names.combine_chunks().dictionary_encode()
    texts = np.array([to_text(name) for name in encoded.dictionary.to_pylist()], object)
    return list(texts[encoded.indices.to_numpy()].tolist())
