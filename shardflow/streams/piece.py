"""Blocks that know the cursor behind each of their records, and a reader that cuts them to size."""

from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Generator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple, Self

from shardflow.block import Block, concat

type Cursor = Any
"""Where a stream goes on: a few nested integers that survive JSON. None is the start."""

type Pieces = Generator[Piece]


class Piece(NamedTuple):
    """`after(n)` is the cursor once the first n >= 1 records are delivered.

    It is worked out only when a state is wanted, is the same however blocks were cut, and keeps no records alive.
    """

    block: Block
    after: Callable[[int], Cursor]

    def slice(self, start: int, stop: int) -> Piece:
        if stop - start == len(self.block):
            return self
        after = self.after
        return Piece(self.block.slice(start, stop), (lambda n: after(start + n)) if start else after)


def join(pieces: Sequence[Piece]) -> Piece:
    if len(pieces) == 1:
        return pieces[0]
    starts = [0, *accumulate(len(piece.block) for piece in pieces)]
    afters = [piece.after for piece in pieces]

    def after(n: int) -> Cursor:
        part = bisect_left(starts, n) - 1
        return afters[part](n - starts[part])

    return Piece(concat([piece.block for piece in pieces]), after)


class Reader:
    """Takes any number of records from a stream. In its pieces `after(0)` is valid too."""

    def __init__(self, pieces: Pieces, cursor: Cursor) -> None:
        self._pieces = pieces
        self._queue: deque[Piece] = deque()
        self._offset = 0  # records already taken from the first piece in the queue
        self._cursor: Callable[[], Cursor] = lambda: cursor
        self.buffered = 0
        self.ended = False

    def fill(self, count: int) -> int:
        """Read until `count` records are buffered or the stream ends, and say how many are."""
        while self.buffered < count and not self.ended:
            piece = next(self._pieces, None)
            if piece is None:
                self.ended = True
            elif size := len(piece.block):
                self._queue.append(piece)
                self.buffered += size
        return self.buffered

    def peek(self) -> list[Block]:
        """The buffered records."""
        blocks = [piece.block for piece in self._queue]
        if self._offset:
            blocks[0] = blocks[0].slice(self._offset, len(blocks[0]))
        return blocks

    def record_bytes(self) -> int:
        """About the size of the record read last. At least one must be buffered."""
        block = self._queue[-1].block
        return block.nbytes // len(block) + 1

    def take(self, count: int) -> Piece:
        """The next `count` records, or as many as are left."""
        count = missing = min(count, self.fill(count))
        parts = []
        while missing:
            head, start = self._queue[0], self._offset
            self._offset = min(len(head.block), start + missing)
            parts.append(head.slice(start, self._offset))
            missing -= self._offset - start
            if self._offset == len(head.block):
                self._queue.popleft()
                self._offset = 0
        self.buffered -= count
        before = self._cursor
        block, after = join(parts)
        if count:
            self._cursor = lambda: after(count)
        return Piece(block, lambda n: after(n) if n else before())

    def put_back(self, piece: Piece) -> None:
        """Make `piece` all that is left. Only for a reader that has ended and been emptied."""
        self._queue.append(piece)
        self.buffered = len(piece.block)

    def close(self) -> None:
        self._pieces.close()
        self._queue.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
