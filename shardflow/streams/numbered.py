"""Records paired with their number in the stream."""

from dataclasses import dataclass, replace
from typing import Any

from shardflow.block import Objects
from shardflow.streams.piece import Piece, Pieces
from shardflow.streams.stream import Run, Stream, Traits, indexed


@dataclass(frozen=True)
class Numbered(Stream):
    upstream: Stream
    first: int

    def describe(self) -> Traits:
        return replace(self.upstream.traits, schema=None, members=None)

    def locate(self, run: Run, count: int) -> tuple[Any, int]:
        return (count, count), 0

    def produce(self, run: Run, anchor: Any) -> Pieces:
        cursor, index = anchor or (None, 0)
        with self.upstream.reader(run, cursor) as reader:
            while size := min(4096, reader.fill(1)):
                piece = reader.take(size)
                records = list(enumerate(piece.block.records(), self.first + index))
                yield Piece(Objects(records, piece.block.positions), indexed(piece, index))
                index += size
