"""One share as the loader reads it."""

from collections.abc import Callable
from contextlib import closing
from typing import NamedTuple

from torch.utils.data import DataChunk

from shardflow.block import Batches, Block, Objects, concat, offsets_of
from shardflow.streams.batch import with_more_cuts
from shardflow.streams.piece import Cursor, Piece, Pieces, Reader
from shardflow.streams.stream import Run, Stream


class Mark(NamedTuple):
    """How far a share is delivered: `taken` records, then `inner` members of the next, if that is a batch cut up."""

    cursor: Cursor = None
    taken: int = 0
    inner: int = 0


class Lane(Reader):
    """A reader whose cursors are marks."""

    def __init__(self, stream: Stream, run: Run, mark: Mark) -> None:
        super().__init__(_marked(stream, run, mark), mark)

    def members(self) -> int:
        """Into how many parts what is buffered could be cut."""
        return sum(count_members(as_batches(block)) for block in self.peek())

    def cut_more(self, cuts: int) -> None:
        """Make `cuts` more batches of what is left. The stream must have ended."""
        block, after = self.take(self.buffered)
        whole = as_batches(block)
        assert isinstance(whole, Batches)
        before, offsets = whole.offsets, with_more_cuts(whole.offsets, len(whole) + cuts)

        def mark(n: int) -> Mark:
            batches = int(before.searchsorted(offsets[n], "right")) - 1
            last: Mark = after(batches)
            return last._replace(inner=last.inner + int(offsets[n] - before[batches]))

        self.put_back(Piece(Batches(whole.members, offsets, whole.wrapper), mark))


def _marked(stream: Stream, run: Run, mark: Mark) -> Pieces:
    taken, inner = mark.taken, mark.inner
    with closing(stream.pieces(run, mark.cursor)) as pieces:
        for block, after in pieces:
            if inner:
                whole = as_batches(block)
                assert isinstance(whole, Batches)
                members = whole.members.slice(inner, len(whole.members))
                block, inner = Batches(members, (whole.offsets - inner).clip(0), whole.wrapper), 0
            yield Piece(block, _marks(after, taken))
            taken += len(block)
            del block


def _marks(after: Callable[[int], Cursor], taken: int) -> Callable[[int], Mark]:
    return lambda n: Mark(after(n), taken + n)


def as_batches(block: Block) -> Block:
    """The lists that torch's `batch` makes, which only an opaque part yields, as batches that can be cut."""
    if isinstance(block, Objects) and all(type(item) is DataChunk and item for item in block.items):
        members = concat([Objects(list(item)) for item in block.items])
        return Batches(members, offsets_of(list(map(len, block.items))))
    return block


def count_members(block: Block) -> int:
    return len(block.members) if isinstance(block, Batches) else len(block)
