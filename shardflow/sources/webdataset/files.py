"""The arguments of `read_webdataset`."""

import os
import re
from collections.abc import Iterable, Mapping
from contextlib import closing
from typing import Any

import pyarrow as pa

from shardflow.meter import Meter
from shardflow.sources.base import FileSource, ReadOptions
from shardflow.sources.index import Index, IndexableFiles, Progress, is_current, read_index
from shardflow.sources.webdataset.chunk import BLOCK
from shardflow.sources.webdataset.indexed import IndexedShards
from shardflow.sources.webdataset.layout import DETAILS, describe_shard
from shardflow.sources.webdataset.shards import ShardReader
from shardflow.sources.webdataset.streamed import StreamedShards
from shardflow.sources.webdataset.tar import inflater_for
from shardflow.storage import CacheArgument, Paths, Storage, StoredFile, check_paths, describe
from shardflow.storage.urls import absolute

# Formats that we cannot unpack are listed too: an error is better than a shard that is silently left out.
_SHARD_NAME = re.compile(
    r"(?!readme|licen[cs]e|notice)[^.]*|.*\.(\d+|tar|wds|t?gz|t?bz2?|t?xz|t?zstd?|lz4)", re.IGNORECASE | re.DOTALL
)


class WebDatasetFiles(IndexableFiles):
    name = "read_webdataset"

    def __init__(
        self,
        paths: Paths | None,
        *,
        fields: Iterable[str] | None = None,
        index: str | os.PathLike[str] | None = None,
        storage_options: Mapping[str, Any] | None = None,
        cache: CacheArgument = None,
        on_error: str = "raise",
    ) -> None:
        if on_error not in ("raise", "skip"):
            raise ValueError(f"read_webdataset: on_error must be 'raise' or 'skip', not {on_error!r}")
        if paths is None and index is None:
            raise TypeError("read_webdataset: give `paths`, an `index`, or both")
        self.paths = () if paths is None else check_paths(paths)
        if any(path.startswith(os.path.abspath("pipe:")) for path in self.paths):
            raise ValueError("read_webdataset runs no `pipe:` commands: give the URL itself, such as s3://bucket/a.tar")
        self.fields = None if fields is None else _check_fields(fields)
        self.index = None if index is None else absolute(index)
        self.on_error = on_error
        self.storage = Storage(storage_options, cache)
        self.options = f"fields={self.fields}, index={index is not None}, on_error={on_error!r}"
        self._source: FileSource | None = None

    def __repr__(self) -> str:
        arguments = [describe(self.paths)] if self.paths else []
        arguments += [f"fields={self.fields}"] * (self.fields is not None)
        arguments += [f"index={describe((self.index,))}"] if self.index else []
        arguments += ["on_error='skip'"] * (self.on_error == "skip")
        return f"{self.name}({', '.join(arguments)})"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_source": None}

    def open(self, meter: Meter, *, refresh: bool = False) -> FileSource:
        if self._source is None or refresh:
            self._source = self._open(meter, self._source)
        return self._source

    def _open(self, meter: Meter, last: FileSource | None) -> FileSource:
        reader = ShardReader(self.storage, self.fields, skip=self.on_error == "skip")
        if self.index is None:
            source = StreamedShards(reader, self._find(), meter)
            return last if last and last.revision == source.revision else source
        if last and is_current(self.storage, self.index, last.revision):
            return last
        return IndexedShards(reader, read_index(self.storage, self.index, self.name, self.paths, meter))

    def _find(self) -> list[StoredFile]:
        """A folder may hold other files beside its shards, as img2dataset's does."""
        return self.storage.find(self.paths, ignore=lambda url: not _SHARD_NAME.fullmatch(url.rpartition("/")[2]))

    def build_index(self, progress: Progress) -> Index:
        """Corrupt data is always an error here: an index that left it out would hide the loss from every later run."""
        shards, options = self._find(), ReadOptions()
        reader = ShardReader(self.storage, fields=None, skip=False)
        compressed = [inflater_for(head) is not None for head in reader.heads(shards, BLOCK, options.meter)]
        rows = []
        with closing(reader.read(((shard, 0) for shard in shards), options)) as streams:
            for stream, is_compressed in zip(streams, compressed, strict=True):
                rows.append(describe_shard(stream, is_compressed))
                progress(len(rows), len(shards))
        return Index(shards, pa.Table.from_pylist(rows, DETAILS))


def _check_fields(fields: Iterable[str]) -> list[str]:
    names = list(fields) if isinstance(fields, Iterable) and not isinstance(fields, str) else None
    if names is None or not all(isinstance(name, str) for name in names):
        raise TypeError(f"read_webdataset: fields must be a list of extensions, such as ['jpg', 'cls'], not {fields!r}")
    return sorted({name.lower().removeprefix(".") for name in names})
