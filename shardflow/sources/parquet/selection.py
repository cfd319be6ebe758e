"""Which columns and rows of the files are asked for."""

from collections.abc import Collection, Sequence

import numpy as np
import pyarrow as pa

from shardflow import arrow
from shardflow.block import Columns
from shardflow.sources.parquet.catalog import Entry
from shardflow.sources.parquet.chunks import Chunk, chunks_of
from shardflow.sources.parquet.filters import Filter
from shardflow.sources.parquet.footers import Footer, open_reader
from shardflow.sources.parquet.schema import conform


class Selection:
    """`wanted` is the schema of the blocks, and `needed` adds the columns that only the row filter looks at."""

    def __init__(self, wanted: pa.Schema, needed: pa.Schema, row_filter: Filter | None) -> None:
        self.wanted, self.needed, self.filter = wanted, needed, row_filter
        self._leaves: dict[bytes, list[list[int]]] = {}

    def narrowed(self, columns: Sequence[str] | None) -> "Selection":
        if columns is None:
            return self
        looked_at = set(columns)
        wanted = pa.schema(field for field in self.wanted if field.name in looked_at)
        names = dict.fromkeys([*wanted.names, *(self.filter.columns(self.needed) if self.filter else [])])
        return Selection(wanted, pa.schema(map(self.needed.field, names)), self.filter)

    def chunks(self, footer: Footer, group: int) -> list[list[Chunk]]:
        """For each needed column that the file has, its chunks in the row group: a nested column has several."""
        if footer.summary.schema not in self._leaves:
            leaves: dict[str, list[int]] = {name: [] for name in self.needed.names}
            for leaf, path in enumerate(open_reader(pa.py_buffer(footer.tail), footer.metadata).column_paths):
                leaves.get(path[0], []).append(leaf)
            self._leaves[footer.summary.schema] = list(filter(None, leaves.values()))
        metadata = footer.metadata.row_group(group)
        return [chunks_of(metadata, leaves) for leaves in self._leaves[footer.summary.schema]]

    def possible_groups(self, entry: Entry, footer: Footer) -> Collection[int]:
        assert self.filter
        stored = pa.ipc.read_schema(pa.py_buffer(footer.summary.schema)).names if entry.constants else []
        constants = {
            name: value.cast(self.needed.field(name).type)
            for name, value in entry.constants.items()
            if name in self.needed.names and name not in stored
        }
        return self.filter.possible_groups(footer.tail, self.needed, constants)

    def block(self, entry: Entry, table: pa.Table, first: int, span: range) -> Columns:
        """The selected records of `span`, from a decoded table that holds the positions from `first` on."""
        positions = np.arange(span.start, span.stop, span.step)
        if len(span) < table.num_rows:
            table = table.slice(span.start - first, span[-1] + 1 - span.start)
        if len(span) < table.num_rows:
            table = arrow.take(table, positions - span.start)
        table = conform(table, self.needed, entry.constants)
        if not self.filter:
            return Columns(table, positions)
        kept = np.flatnonzero(self.filter.matches(table))
        block = Columns(table.select(range(len(self.wanted))), positions)
        return block if len(kept) == len(block) else block.take(kept)
