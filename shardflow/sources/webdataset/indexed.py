"""The source for shards with an index."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from functools import lru_cache
from itertools import groupby, tee
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from shardflow.block import Block, Indices, offsets_of
from shardflow.errors import CorruptDataError
from shardflow.meter import Meter
from shardflow.sources.base import FileSource, ReadOptions
from shardflow.sources.index import Index
from shardflow.sources.webdataset.chunk import Chunk, join
from shardflow.sources.webdataset.grouping import Groups, sample_files
from shardflow.sources.webdataset.headers import scan
from shardflow.sources.webdataset.layout import Layout
from shardflow.sources.webdataset.shards import ShardReader, chunk_bytes
from shardflow.storage import Request

_OPEN_LAYOUTS = 32


class _Piece(NamedTuple):
    """Some samples of one plain shard."""

    shard: int
    positions: Indices
    layout: Layout


class IndexedShards(FileSource):
    """Positions are sample numbers. A unit is about a megabyte of a plain shard, or all of a compressed one."""

    def __init__(self, reader: ShardReader, index: Index) -> None:
        details = index.details
        unit_sizes = details["unit_sizes"].combine_chunks()
        first_units = offsets_of(pc.list_value_length(unit_sizes).to_numpy())
        self.bounds = offsets_of(unit_sizes.flatten().to_numpy())
        self.files = np.repeat(np.arange(len(details)), np.diff(first_units))
        self.exact = not reader.skip
        self.revision = index.revision
        self._reader = reader
        self._shards = index.files
        self._firsts = self.bounds[first_units]
        self._compressed = details["compressed"].to_pylist()
        self._packed_layouts = details["layout"]
        self._layout = lru_cache(_OPEN_LAYOUTS)(self._unpack_layout)
        counts, tar_bytes = np.diff(self._firsts), details["tar_bytes"].to_numpy()
        self._sample_bytes = (tar_bytes // np.maximum(1, counts)).tolist()
        self.record_bytes = max(1, int(tar_bytes.sum() // max(1, counts.sum())))
        self.fingerprint = [
            (shard.name, f"{count} samples, digest {digest}")
            for shard, count, digest in zip(index.files, counts.tolist(), details["digest"].to_pylist(), strict=True)
        ]

    def _unpack_layout(self, shard: int) -> Layout:
        fields = None if self._compressed[shard] else self._reader.fields
        return Layout.unpack(self._packed_layouts[shard].as_buffer(), fields)

    def read(self, spans: Iterable[range], options: ReadOptions) -> Generator[Block]:
        located = ((int(self._firsts.searchsorted(span.start, "right")) - 1, span) for span in spans)
        for compressed, run in groupby(located, lambda item: self._compressed[item[0]]):
            with closing((self._read_compressed if compressed else self._read_plain)(run, options)) as blocks:
                yield from options.meter.timed_each(blocks, "read_webdataset")

    def _read_plain(self, spans: Iterable[tuple[int, range]], options: ReadOptions) -> Generator[Block]:
        size = chunk_bytes(options.ahead_bytes)
        fetched = self._reader.storage.map_fetched(
            lambda request, buffers: (request.tag, Chunk(join(buffers)).sifted()),
            self._requests(spans, size),
            options.meter,
            options.ahead_bytes,
            options.ramp,
        )
        with closing(fetched):
            # A scan has a fixed cost, so small pieces share one: few at first, so that the first records come soon.
            held: list[tuple[_Piece, Chunk]] = []
            held_bytes, most = 0, 1
            for piece, data in fetched:
                held.append((piece, data))
                held_bytes += len(data)
                if len(held) == most or held_bytes >= size * 3 // 4:
                    yield from self._assemble(held, options.meter)
                    held, held_bytes, most = [], 0, 2 * len(held)
            if held:
                yield from self._assemble(held, options.meter)

    def _requests(self, spans: Iterable[tuple[int, range]], size: int) -> Iterator[Request[_Piece]]:
        for shard, run in groupby(spans, lambda item: item[0]):
            held, room = [], size
            for _, span in run:
                held.append(np.arange(span.start, span.stop, span.step))
                if (room := room - (span.stop - span.start) * self._sample_bytes[shard]) < size // 8:
                    yield self._request(shard, np.concatenate(held))
                    held, room = [], size
            if held:
                yield self._request(shard, np.concatenate(held))

    def _request(self, shard: int, positions: Indices) -> Request[_Piece]:
        layout = self._layout(shard).take(positions - self._firsts[shard])
        return Request(self._shards[shard], layout.ranges(), _Piece(shard, positions, layout))

    def _assemble(self, parts: Sequence[tuple[_Piece, Chunk]], meter: Meter) -> Iterator[Block]:
        """Whole entries of any tars, laid end to end, scan like one tar."""
        pieces = [piece for piece, _ in parts]
        members = scan(Chunk.joined([data for _, data in parts]))
        files = sample_files(members, 0)
        ends = np.cumsum(np.concatenate([piece.layout.ends - piece.layout.starts for piece in pieces]))
        checksums = np.concatenate([piece.layout.checksums for piece in pieces])
        if np.array_equal(files["end"], ends) and np.array_equal(files["checksum"], checksums):
            offsets = offsets_of(np.concatenate([np.diff(piece.layout.offsets) for piece in pieces]))
            urls = [(self._shards[piece.shard].shown, len(piece.positions)) for piece in pieces]
            positions = np.concatenate([piece.positions for piece in pieces])
            yield Groups(files, offsets).samples(urls, positions, self._reader.fields)
        elif len(parts) > 1 or len(pieces[0].positions) > 1:
            for half in _halves(parts):  # down to the samples at fault
                yield from self._assemble(half, meter)
        elif members.end < len(members.buffer) and not members.needs:
            shard, layout = self._shards[pieces[0].shard], pieces[0].layout
            offset = layout.starts[ends.searchsorted(members.end, "right")]
            error = CorruptDataError(f"{shard.shown} is corrupt: no valid tar header at offset {offset}")
            self._reader.tolerate(error, meter)
        else:
            raise self._shards[pieces[0].shard].changed(f"holds other files at offset {pieces[0].layout.starts[0]}")

    def _read_compressed(self, spans: Iterable[tuple[int, range]], options: ReadOptions) -> Generator[Block]:
        to_read, to_label = tee(spans)
        with closing(self._reader.read(((self._shards[shard], 0) for shard, _ in to_read), options)) as shards:
            for (shard, span), stream in zip(to_label, shards, strict=True):
                missing = len(span)
                try:
                    for block in self._pick(shard, span, stream):
                        missing -= len(block)
                        yield block
                except CorruptDataError as error:
                    self._reader.tolerate(error, options.meter, missing)

    def _pick(self, shard: int, span: range, stream: Iterator[Groups]) -> Iterator[Block]:
        """The samples of `span`, out of all that the shard holds."""
        file, layout, first = self._shards[shard], self._layout(shard), int(self._firsts[shard])
        wanted, done = np.arange(span.start, span.stop, span.step), 0
        for groups in stream:
            count = len(groups.offsets) - 1
            offsets = layout.offsets[done : done + count + 1]
            checksums = layout.checksums[offsets[0] : offsets[-1]]
            if not np.array_equal(groups.files["checksum"], checksums) or len(offsets) <= count:
                raise file.changed(f"holds other files after offset {groups.starts[0]}")
            positions = np.arange(count) + first + done
            here, wanted = np.split(wanted, [wanted.searchsorted(positions[-1], "right")])
            if len(here):
                samples = groups.samples([(file.shown, count)], positions, self._reader.fields)
                yield samples if len(here) == count else samples.take(here - positions[0])
            if not len(wanted):
                return
            done += count
        raise file.changed(f"holds {done} samples, not {len(layout)}")


def _halves(parts: Sequence[tuple[_Piece, Chunk]]) -> list[Sequence[tuple[_Piece, Chunk]]]:
    if len(parts) > 1:
        return [parts[: len(parts) // 2], parts[len(parts) // 2 :]]
    [(piece, data)] = parts
    first, second = (
        _Piece(piece.shard, piece.positions[samples], piece.layout.take(samples))
        for samples in np.array_split(np.arange(len(piece.positions)), 2)
    )
    cut = int((first.layout.ends - first.layout.starts).sum())
    return [[(first, Chunk(data.data[:cut]))], [(second, Chunk(data.data[cut:]))]]
