"""Which columns and rows of the files are asked for."""

from collections.abc import Collection, Sequence
from itertools import chain

import numpy as np
import pyarrow as pa

from shardflow.block import Columns
from shardflow.errors import CorruptDataError
from shardflow.gather import take_table
from shardflow.sources.parquet.catalog import Entry
from shardflow.sources.parquet.chunks import Chunk, chunks_of
from shardflow.sources.parquet.filters import Filter
from shardflow.sources.parquet.footers import Footer, check_row_group, corruption, is_corruption, open_reader
from shardflow.sources.parquet.schema import conform
from shardflow.storage import StoredFile


class Selection:
    """`wanted` is the schema of the blocks, and `needed` adds the columns that only the row filter looks at."""

    def __init__(self, wanted: pa.Schema, needed: pa.Schema, row_filter: Filter | None) -> None:
        self.wanted, self.needed, self.filter = wanted, needed, row_filter
        self._may_keep_nan = row_filter and row_filter.may_keep_nan(needed)
        self._leaves: dict[bytes, list[list[int]]] = {}

    def narrowed(self, columns: Sequence[str] | None) -> Selection:
        if columns is None:
            return self
        looked_at = set(columns)
        wanted = pa.schema(field for field in self.wanted if field.name in looked_at)
        names = dict.fromkeys([*wanted.names, *(self.filter.columns(self.needed) if self.filter else [])])
        return Selection(wanted, pa.schema(map(self.needed.field, names)), self.filter)

    def chunks(self, file: StoredFile, footer: Footer, group: int) -> list[list[Chunk]] | CorruptDataError:
        """For each needed column that the file has, its chunks in the row group: a nested column has several."""
        try:
            columns = self._leaves_of(footer)
            check_row_group(footer, file, group, list(chain.from_iterable(columns)))
            metadata = footer.metadata.row_group(group)
            return [chunks_of(metadata, footer.metadata.schema, leaves) for leaves in columns]
        except Exception as error:
            if not is_corruption(error):
                raise
            return corruption(file, "the footer", file.size - len(footer.tail), error)

    def _leaves_of(self, footer: Footer) -> list[list[int]]:
        if footer.summary.schema not in self._leaves:
            leaves: dict[str, list[int]] = {name: [] for name in self.needed.names}
            for leaf, path in enumerate(open_reader(pa.py_buffer(footer.tail), footer.metadata).column_paths):
                leaves.get(path[0], []).append(leaf)
            self._leaves[footer.summary.schema] = list(filter(None, leaves.values()))
        return self._leaves[footer.summary.schema]

    def possible_groups(self, entry: Entry, footer: Footer) -> Collection[int]:
        if not self.filter or self._may_keep_nan:
            return range(footer.metadata.num_row_groups)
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
            table = take_table(table, positions - span.start)
        table = conform(table, self.needed, entry.constants)
        if not self.filter:
            return Columns(table, positions, are_own=True)
        kept = np.flatnonzero(self.filter.matches(table))
        block = Columns(table.select(range(len(self.wanted))), positions)
        return block if len(kept) == len(block) else block.take(kept)
