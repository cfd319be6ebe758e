"""Shards read from front to back, which is all that a tar with no index allows."""

import logging
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import islice, pairwise, tee

from shardflow.errors import CorruptDataError
from shardflow.meter import Meter
from shardflow.sources.base import ReadOptions
from shardflow.sources.webdataset.chunk import BLOCK, Chunk
from shardflow.sources.webdataset.grouping import Grouper, Groups, sample_files
from shardflow.sources.webdataset.tar import INFLATE_STEP, inflater_for, scan_stream, unpacked
from shardflow.storage import Request, Storage, StoredFile

MAX_CHUNK_BYTES = 16 << 20
_MIN_CHUNK_BYTES = 256 << 10
_LEAD_BYTES = 8 << 20
_ROOM_SHARE = 16

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ShardReader:
    storage: Storage
    fields: Collection[str] | None
    skip: bool

    def tolerate(self, error: CorruptDataError, meter: Meter, count: int = 1) -> None:
        """Raise `error`, unless the user asked to skip corrupt data."""
        if not self.skip:
            raise error
        _log.warning("Skipping corrupt data: %s", error)
        meter.count("skipped", count)

    def read(
        self, shards: Iterable[tuple[StoredFile, int]], options: ReadOptions, max_chunk_bytes: int = MAX_CHUNK_BYTES
    ) -> Generator[Iterator[Groups]]:
        """For each shard and offset in its tar, the samples from there on. Fetching runs ahead across shards.

        A shard's iterator is good until the next is drawn. It raises `CorruptDataError` where it cannot go on.
        """
        meter, size = options.meter, chunk_bytes(options.ahead_bytes, max_chunk_bytes)
        entered = ((file, offset, self._first_byte(file, offset, meter)) for file, offset in shards)
        to_fetch, to_scan = tee(
            (file, offset, first, _chunk_ranges(first, file.size, size, lead=not number))
            for number, (file, offset, first) in enumerate(entered)
        )
        requests = (
            Request(file, [(start, stop)], None, room=(stop - start) // _ROOM_SHARE // BLOCK * BLOCK)
            for file, _, _, ranges in to_fetch
            for start, stop in ranges
        )
        fetched = self.storage.map_fetched(
            lambda request, buffers: Chunk(buffers[0], request.room).sifted(),
            requests,
            meter,
            options.ahead_bytes,
            options.ramp,
        )
        with closing(fetched):
            chunks: Iterator[Chunk] = iter(())
            for file, offset, first, ranges in to_scan:
                for _ in chunks:  # what the shard before left unread
                    pass
                chunks = islice(fetched, len(ranges))
                tar = chunks if first else _after(unpacked(chunks, file.shown), offset)
                yield self._samples(tar, file.shown, offset, lambda error: self.tolerate(error, meter))

    def _first_byte(self, file: StoredFile, offset: int, meter: Meter) -> int:
        """A compressed shard can be entered only at its start."""
        return offset if offset and not inflater_for(*self.heads([file], BLOCK, meter)) else 0

    def heads(self, files: Sequence[StoredFile], size: int, meter: Meter) -> list[bytes]:
        """The first `size` bytes of each file, fetched side by side."""
        requests = (Request(file, [(0, min(size, file.size))], None) for file in files)
        return list(self.storage.map_fetched(lambda _, data: bytes(data[0]), requests, meter, size * len(files)))

    def _samples(
        self, tar: Iterable[Chunk], url: str, start: int, on_bad_sample: Callable[[CorruptDataError], None]
    ) -> Iterator[Groups]:
        grouper = Grouper(url, on_bad_sample)
        for offset, members, is_last in scan_stream(tar, url, start):
            yield from grouper.add(sample_files(members, offset), is_last)


def chunk_bytes(ahead_bytes: int, most: int = MAX_CHUNK_BYTES) -> int:
    """How much to fetch and scan at a time. Whole steps make a damaged stream inflate equally far at every size."""
    return min(max(ahead_bytes // 2, _MIN_CHUNK_BYTES), most) // INFLATE_STEP * INFLATE_STEP


def _chunk_ranges(start: int, stop: int, size: int, *, lead: bool) -> list[tuple[int, int]]:
    """With `lead` the first is shorter, so that the first records come soon."""
    second = start + (min(size, _LEAD_BYTES) if lead else size)
    return list(pairwise([start, *range(second, stop, size), stop])) if start < stop else []


def _after(chunks: Iterable[Chunk], offset: int) -> Iterator[Chunk]:
    for chunk in chunks:
        if offset < len(chunk):
            yield Chunk(chunk.data[offset:]) if offset else chunk
        offset = max(0, offset - len(chunk))
