"""`read_parquet`'s arguments, and how they become a source."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from os import PathLike
from typing import Any

import numpy as np
import pyarrow as pa

from shardflow.errors import CorruptDataError, no_such_column
from shardflow.meter import Meter
from shardflow.sources.index import Index, IndexableFiles, Progress, is_current, read_index
from shardflow.sources.parquet.catalog import Entry, from_index, to_index
from shardflow.sources.parquet.filters import Filter, Filters
from shardflow.sources.parquet.footers import Footer, Footers, Summary
from shardflow.sources.parquet.partitions import partition_path, partition_table
from shardflow.sources.parquet.schema import unify, workable_field
from shardflow.sources.parquet.selection import Selection
from shardflow.sources.parquet.source import ParquetSource
from shardflow.storage import CacheArgument, Paths, Storage, StoredFile, check_paths, describe
from shardflow.storage.urls import absolute

# What commonly lies in a folder beside Parquet files. Any other name is data: Hive's files have no extension.
_SIDECAR = re.compile(r"(\.(crc|\w*idx|\w*index|json|md|tar|ya?ml)|/(index|README|LICENSE)(\.(?!parq|pq)\w+)?)$")


class ParquetFiles(IndexableFiles):
    name = "read_parquet"

    def __init__(
        self,
        paths: Paths | None,
        *,
        columns: Sequence[str] | None = None,
        filters: Filters | None = None,
        index: str | PathLike[str] | None = None,
        storage_options: Mapping[str, Any] | None = None,
        cache: CacheArgument = None,
        on_error: str = "raise",
    ) -> None:
        if paths is None and index is None:
            raise TypeError("read_parquet needs `paths` or `index`")
        if on_error not in ("raise", "skip"):
            raise ValueError(f"read_parquet: on_error must be 'raise' or 'skip', not {on_error!r}")
        self.storage = Storage(storage_options, cache)
        self.paths = () if paths is None else check_paths(paths)
        self.index = None if index is None else absolute(index)
        self._columns = _check_columns(columns)
        self._filter = None if filters is None else Filter(filters)
        self._skip = on_error == "skip"
        self._footers = Footers(self.storage)
        self._summaries: dict[StoredFile, Summary | None] = {}
        self._source: ParquetSource | None = None

        options = [] if self._columns is None else [f"columns={self._columns}"]
        if self._filter:
            # With an index, row groups are pruned as they are read, so records have other positions.
            options.append(f"filters={self._filter.identity()}" + (" (indexed)" if index else ""))
        if self._skip:
            options.append("on_error='skip'")
        self.options = ", ".join(options)

    def __repr__(self) -> str:
        arguments = [
            describe(self.paths) if self.paths else "",
            f"index={describe((self.index,))}" if self.index else "",
            self.options if len(self.options) <= 160 else self.options[:157] + "...",
        ]
        return f"{self.name}({', '.join(filter(None, arguments))})"

    def open(self, meter: Meter, *, refresh: bool = False) -> ParquetSource:
        if self._source and not refresh:
            return self._source
        if self.index:
            if self._source and is_current(self.storage, self.index, self._source.revision):
                return self._source
            index = read_index(self.storage, self.index, self.name, self.paths, meter)
            summaries, partitions = from_index(index)
            self._summaries = dict(zip(index.files, summaries, strict=True))
            partitions = _partition_paths(index.files) if self.paths else partitions
            self._source = self._plan(index.files, partitions, index.revision, meter)
            return self._source
        files = self._list()
        revision = hashlib.sha256(repr([file[:3] for file in files]).encode()).hexdigest()
        if not self._source or self._source.revision != revision:
            self._summaries = {file: self._summaries[file] for file in files if file in self._summaries}
            self._source = self._plan(files, _partition_paths(files), revision, meter)
        return self._source

    def build_index(self, progress: Progress) -> Index:
        files = self._list()
        summaries = []
        for footer in self._footers.read(files, Meter()):
            if isinstance(footer, CorruptDataError):
                raise footer
            summaries.append(footer.summary)
            progress(len(summaries), len(files))
        return to_index(files, summaries, _partition_paths(files))

    def _list(self) -> list[StoredFile]:
        if not self.paths:
            raise TypeError("building an index needs `paths`")
        return self.storage.find(self.paths, lambda url: bool(_SIDECAR.search(url)))

    def _plan(self, files: Sequence[StoredFile], paths: Sequence[str], revision: str, meter: Meter) -> ParquetSource:
        partitions = partition_table(paths)
        possible = self._filter.possible_files(partitions) if self._filter else None
        kept = list(range(len(files))) if possible is None else np.flatnonzero(possible).tolist()
        # A data set that the filter empties still has a schema.
        consulted = kept or [0]
        self._summarise([files[row] for row in consulted], meter)
        columns = dict(zip(partitions.column_names, partitions.columns, strict=True))
        entries = [
            Entry(files[row], self._summaries[files[row]], {name: column[row] for name, column in columns.items()})
            for row in consulted
        ]
        selection = self._select(entries, partitions.schema)
        fingerprint = [
            (entry.file.name, f"{paths[row]} {entry.summary.digest if entry.summary else 'corrupt'}".lstrip())
            for row, entry in zip(kept, entries, strict=False)
        ]
        return ParquetSource(
            self.storage,
            self._footers,
            entries if kept else [],
            selection,
            meter,
            fingerprint=fingerprint,
            revision=revision,
            skip=self._skip,
            prune=not self.index,
        )

    def _summarise(self, files: Sequence[StoredFile], meter: Meter) -> None:
        new = [file for file in dict.fromkeys(files) if file not in self._summaries]
        for file, footer in zip(new, self._footers.read(new, meter), strict=True):
            if isinstance(footer, CorruptDataError) and not self._skip:
                raise footer
            self._summaries[file] = footer.summary if isinstance(footer, Footer) else None

    def _select(self, entries: Sequence[Entry], partitions: pa.Schema) -> Selection:
        stored = list(_distinct_schemas(entries))
        # Only the columns in use need agree between files, so the filter is first fitted to any one type of each.
        fields = {field.name: field for _, schema in stored for field in schema}
        fields |= {field.name: field for _, schema in stored for field in schema if field.type != pa.null()}
        from_folders = [field for field in partitions if field.name not in fields]
        fields |= {field.name: field for field in from_folders}
        if not stored:  # every file is corrupt, and is skipped
            return Selection(pa.schema([]), pa.schema([]), None)
        wanted = list(fields) if self._columns is None else self._columns
        for name in wanted:
            if name not in fields:
                where = f" in {stored[0][0]} or any other file"
                raise ValueError(f"read_parquet: {no_such_column(name, list(fields), where)}")
        row_filter = self._filter if self._filter and not self._filter.fits(pa.schema(from_folders)) else None
        needed = dict.fromkeys([*wanted, *(row_filter.columns(pa.schema(fields.values())) if row_filter else [])])
        unified = unify(
            [(origin, _fields_among(schema, needed, origin) + from_folders) for origin, schema in stored],
            "Leave it out with `columns`, or write the files again with one type.",
        )
        return Selection(pa.schema(map(unified.field, wanted)), pa.schema(map(unified.field, needed)), row_filter)


def _check_columns(columns: Sequence[str] | None) -> list[str] | None:
    if columns is None:
        return None
    names = sorted(columns) if isinstance(columns, set | frozenset) else list(columns)
    if isinstance(columns, str) or not all(isinstance(name, str) for name in names):
        raise TypeError(f"read_parquet: `columns` must be a list of column names, not {columns!r}")
    return list(dict.fromkeys(map(str, names)))


def _partition_paths(files: Sequence[StoredFile]) -> list[str]:
    return [partition_path(file, len(files) == 1) for file in files]


def _distinct_schemas(entries: Sequence[Entry]) -> Iterator[tuple[str, pa.Schema]]:
    """Each with the first file that has it. Files without rows count only if there are no others."""
    summaries = [(entry.file, entry.summary) for entry in entries if entry.summary]
    first: dict[bytes, StoredFile] = {}
    for file, summary in [pair for pair in summaries if any(pair[1].group_rows)] or summaries[:1]:
        first.setdefault(summary.schema, file)
    for schema, file in first.items():
        yield file.shown, pa.ipc.read_schema(pa.py_buffer(schema))


def _fields_among(schema: pa.Schema, names: Mapping[str, None], origin: str) -> list[pa.Field]:
    for name, count in Counter(schema.names).items():
        if count > 1 and name in names:
            raise ValueError(f"read_parquet: {origin} has {count} columns named {name!r}: leave it out with `columns`")
    return [workable_field(field) for field in schema if field.name in names]
