"""The source for shards with no index."""

import hashlib
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import cached_property
from itertools import tee

import numpy as np

from shardflow.block import Block
from shardflow.errors import CorruptDataError
from shardflow.meter import Meter
from shardflow.sources.base import FileSource, ReadOptions
from shardflow.sources.webdataset.chunk import Chunk
from shardflow.sources.webdataset.headers import scan
from shardflow.sources.webdataset.names import split_names
from shardflow.sources.webdataset.shards import MAX_CHUNK_BYTES, ShardReader
from shardflow.sources.webdataset.tar import unpacked
from shardflow.storage import StoredFile
from shardflow.storage.urls import is_local

_SHARD_SPAN = 1 << 42
_PROBE_BYTES = 32 << 10
_HEAD_BYTES = 2 << 10
_MAX_HEADS = 32
_SMALL_SAMPLE_BYTES = 16 << 10


class StreamedShards(FileSource):
    """A unit is a shard. A sample's position is its byte offset in the tar, above the shard's bound."""

    counted = False
    exact = False

    def __init__(self, reader: ShardReader, shards: Sequence[StoredFile], meter: Meter) -> None:
        self.shards = shards
        self.bounds = np.arange(len(shards) + 1) * _SHARD_SPAN
        self.files = np.arange(len(shards))
        self.revision = hashlib.sha256(repr([(s.shown, s.size, s.version) for s in shards]).encode()).hexdigest()
        self._reader = reader
        self._meter = meter

    def read(self, spans: Iterable[range], options: ReadOptions) -> Generator[Block]:
        options, most = self._on_disk(options) if is_local(self.shards[0].url) else (options, MAX_CHUNK_BYTES)
        to_read, to_label = tee(divmod(span.start, _SHARD_SPAN) for span in spans)
        starts = ((self.shards[unit], offset) for unit, offset in to_read)
        with closing(self._reader.read(starts, options, most)) as shards:
            for (unit, _), shard in zip(to_label, shards, strict=True):
                try:
                    for groups in options.meter.timed_each(shard, "read_webdataset"):
                        positions = groups.starts + unit * _SHARD_SPAN
                        yield groups.samples(
                            [(self.shards[unit].shown, len(positions))], positions, self._reader.fields
                        )
                except CorruptDataError as error:
                    self._reader.tolerate(error, options.meter)

    def _on_disk(self, options: ReadOptions) -> tuple[ReadOptions, int]:
        """How to read local shards, and the largest chunk."""
        # With small samples it is the scans that take the time, so make fewer where there is room.
        is_doubled = options.ahead_bytes > 2 * MAX_CHUNK_BYTES and self.record_bytes < _SMALL_SAMPLE_BYTES
        most = MAX_CHUNK_BYTES * (1 + is_doubled)
        # A disk has little latency to hide, and reading further ahead would only take fresh pages.
        return replace(options, ahead_bytes=min(options.ahead_bytes, 2 * most)), most

    @cached_property
    def record_bytes(self) -> int:  # type: ignore[override]
        """Judged by the first samples of the first shard."""
        shard = self.shards[0]
        [head] = self._reader.heads([shard], _PROBE_BYTES, self._meter)
        with suppress(CorruptDataError, StopIteration):  # reading will report it
            members = scan(next(unpacked([Chunk(head)], shard.shown)))
            samples = len(set(split_names(members.names)[1].tolist()))
            return members.stop // max(1, samples) or _PROBE_BYTES
        return _PROBE_BYTES

    @cached_property
    def fingerprint(self) -> list[tuple[str, str]]:  # type: ignore[override]
        """A tar has no footer to hash, and its size is rounded. So the first few shards also show how they begin."""
        heads = self._reader.heads(self.shards[:_MAX_HEADS], _HEAD_BYTES, self._meter)
        digests = (f", head {hashlib.sha256(head).hexdigest()[:12]}" for head in heads)
        return [(shard.name, f"{shard.size} bytes{next(digests, '')}") for shard in self.shards]
