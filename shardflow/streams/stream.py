"""The stream interface, and the general forms of its three index operations: `head`, `deal` and `shuffled`.

A stream that can do better overrides them: a scan by arithmetic on positions, a map by passing them to its input.
"""

from abc import ABC, abstractmethod
from collections import deque
from contextlib import closing
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from shardflow import seeds
from shardflow.block import Block, Indices
from shardflow.meter import Meter
from shardflow.storage import Ramp
from shardflow.streams.piece import Cursor, Piece, Pieces, Reader
from shardflow.workers.jobs import IN_PROCESS, Executor

BLOCK_BYTES = 8 << 20
WINDOW_BYTES = 128 << 20
_WINDOW_PIECES = 16
_WINDOW_RECORDS = 10_000


@dataclass(frozen=True)
class Run:
    """What reading a stream takes. Only `seed`, `epoch` and `laps` (the passes of any `cycle`) affect the records."""

    seed: int = 0
    epoch: int = 0
    laps: tuple[int, ...] = ()
    executor: Executor = IN_PROCESS
    meter: Meter = field(default_factory=Meter)
    ahead_bytes: int = 128 << 20
    ramp: Ramp = field(default_factory=Ramp)
    """How each source starts to read. A plain loop may want only a look; a loader is there for the epoch."""

    def derive(self, *parts: Any, seed: int | None = None) -> int:
        return seeds.derive(self.seed if seed is None else seed, self.epoch, self.laps, parts)


class Dealing(Enum):
    STRIDE = "record i to instance i % n"
    CONTIGUOUS = "one run each"
    ANY = "in runs"
    UNITS = "in whole row groups"

    @property
    def is_free(self) -> bool:
        """What follows hides which instance got which record."""
        return self in (Dealing.ANY, Dealing.UNITS)


class Hand(NamedTuple):
    """Instance `instance` of `instances`. Whatever the dealing, it gets as many records as `i % n` would give it."""

    instances: int
    instance: int
    dealing: Dealing

    def of(self, places: range) -> range:
        if self.dealing is Dealing.STRIDE:
            return places[self.instance :: self.instances]
        size, larger = divmod(len(places), self.instances)
        start = self.instance * size + min(self.instance, larger)
        return places[start : start + size + (self.instance < larger)]

    def after(self, records: int) -> Hand:
        """This hand for a stream that follows `records` others, so that the odd records do not all go one way."""
        return self._replace(instance=(self.instance - records) % self.instances)


@dataclass(frozen=True)
class Shuffle:
    key: str
    buffer_size: int | None = None
    seed: int | None = None
    across_shares: bool = False
    """All instances are known to have one seed and epoch, so records can change hands from epoch to epoch."""

    def derive(self, run: Run, *parts: Any) -> int:
        return run.derive(self.key, *parts, seed=self.seed)


@dataclass(frozen=True)
class Traits:
    """What is known of a stream without reading it."""

    length: int | None = None
    seekable: bool = False
    """The cursor is the count of records delivered, so ranks can work out each other's."""
    members: int | None = None
    """The records inside, where this stream's records are batches."""
    batched: bool = False
    extent: int | None = None
    """Records have source positions, all below this."""
    record_bytes: int | None = None
    schema: pa.Schema | None = None
    salt: tuple[int, ...] = ()
    """Sets this share's random draws apart from the others'. Up to a `deal`, all shares must draw alike."""
    scattered: bool = False
    """It comes from shuffled files, so dealing it by `i % n` would cost reading and gain nothing."""
    varies: bool = False
    """Another epoch over the same files may give other records."""
    endless: bool = False

    def counting(self, length: int | None, **changes: Any) -> Traits:
        """These traits for a stream of another length."""
        return replace(self, length=length, seekable=self.seekable and length is not None, members=None, **changes)

    def dealt(self, hand: Hand) -> tuple[int, ...]:
        return (*self.salt, hand.instances, hand.instance)


class Stream(ABC):
    """An immutable description. Its cursor is a count if it is seekable, else `(anchor, skip)`: a point where the
    stream can start, and the number of records delivered since."""

    @cached_property
    def traits(self) -> Traits:
        return self.describe()

    @abstractmethod
    def describe(self) -> Traits: ...

    @abstractmethod
    def produce(self, run: Run, anchor: Any) -> Pieces:
        """The records from `anchor` on. None is the start."""

    def locate(self, run: Run, count: int) -> tuple[Any, int]:
        """For a seekable stream: the anchor and skip that stand for `count` records."""
        return count, 0

    def pieces(self, run: Run, cursor: Cursor = None) -> Pieces:
        seekable = self.traits.seekable
        delivered = (cursor or 0) if seekable else 0
        if seekable and delivered == self.traits.length:
            return
        anchor, skip = (self.locate(run, cursor) if seekable else cursor) if cursor else (None, 0)
        with closing(self.produce(run, anchor)) as pieces:
            for piece in pieces:
                size = len(piece.block)
                if skip < size:
                    rest = piece.slice(skip, size)
                    yield Piece(rest.block, delivered.__add__) if seekable else rest
                    delivered += size - skip
                    del rest
                skip = max(0, skip - size)
                del piece

    def reader(self, run: Run, cursor: Cursor = None) -> Reader:
        return Reader(self.pieces(run, cursor), cursor or None)

    def head(self, count: int) -> Stream:
        return Slice(self, 0, count, self.traits.salt)

    def deal(self, hand: Hand) -> Stream:
        """One instance's share. In this general form every instance reads up to its last record."""
        length = self.traits.length
        if length is not None and hand.dealing is not Dealing.STRIDE:
            run = hand.of(range(length))
            return Slice(self, run.start, run.stop, self.traits.dealt(hand))
        if hand.dealing is Dealing.CONTIGUOUS:
            raise ValueError("sharding_filter(contiguous=True) needs a known length; move it nearer to the source")
        return Stride(self, hand)

    def shuffled(self, shuffle: Shuffle) -> Stream:
        return WindowShuffle(self, shuffle)

    def sorted_shares(self) -> tuple[int, int] | None:
        """If this is, record for record, one share of a sort: the lengths of its shortest and longest share."""
        return None

    def reordered(self, starts: Indices, stops: Indices) -> Stream:
        """These runs of its records in this order. Only where `sorted_shares` is known."""
        raise NotImplementedError


@dataclass(frozen=True)
class Slice(Stream):
    upstream: Stream
    start: int
    stop: int
    salt: tuple[int, ...]

    def describe(self) -> Traits:
        before = self.upstream.traits
        if before.endless:
            return replace(before, salt=self.salt, endless=False)
        length = None if before.length is None else len(range(before.length)[self.start : self.stop])
        return before.counting(length, salt=self.salt)

    def locate(self, run: Run, count: int) -> tuple[Any, int]:
        return (self.start + count, self.start + count), 0

    def produce(self, run: Run, anchor: Any) -> Pieces:
        cursor, index = anchor or ((self.start, self.start) if self.upstream.traits.seekable else (None, 0))
        with self.upstream.reader(run, cursor) as reader:
            while index < self.stop and reader.fill(1):
                piece = reader.take(min(reader.buffered, (self.start if index < self.start else self.stop) - index))
                if index >= self.start:
                    yield Piece(piece.block, indexed(piece, index))
                index += len(piece.block)


@dataclass(frozen=True)
class Stride(Stream):
    upstream: Stream
    hand: Hand

    def describe(self) -> Traits:
        before = self.upstream.traits
        length = None if before.length is None else len(self.hand.of(range(before.length)))
        return before.counting(length, salt=before.dealt(self.hand))

    def locate(self, run: Run, count: int) -> tuple[Any, int]:
        return (count * self.hand.instances,) * 2, 0

    def produce(self, run: Run, anchor: Any) -> Pieces:
        cursor, index = anchor or (None, 0)
        step = self.hand.instances
        with self.upstream.reader(run, cursor) as reader:
            while size := reader.fill(1):
                piece = reader.take(size)
                first = self.hand.after(index).instance
                if first < size:
                    yield Piece(piece.block.take(np.arange(first, size, step)), indexed(piece, index, first, step))
                index += size


def indexed(piece: Piece, index: int, first: int = 0, step: int = 1) -> Any:
    """Cursors for records `first::step` of a piece that starts at `index` in its stream."""
    after = piece.after

    def cursor(n: int) -> Cursor:
        used = first + (n - 1) * step + 1
        return (after(used), index + used), 0

    return cursor


@dataclass(frozen=True)
class WindowShuffle(Stream):
    """Permutes each run of `window` records."""

    upstream: Stream
    shuffle: Shuffle

    @property
    def window(self) -> int:
        record_bytes = self.upstream.traits.record_bytes
        by_size = max(16, min(10 * _WINDOW_RECORDS, WINDOW_BYTES // record_bytes)) if record_bytes else _WINDOW_RECORDS
        return self.shuffle.buffer_size or by_size

    def describe(self) -> Traits:
        return replace(self.upstream.traits, varies=True)

    def locate(self, run: Run, count: int) -> tuple[Any, int]:
        number, skip = divmod(count, self.window)
        return (count - skip, number), skip

    def produce(self, run: Run, anchor: Any) -> Pieces:
        cursor, number = anchor or (None, 0)
        # Batches move alike on all ranks, so that steps which matched before the shuffle match after it.
        salt = () if self.traits.batched else self.traits.salt
        with self.upstream.reader(run, cursor) as reader:
            while reader.fill(1):
                block, after = reader.take(self.window)
                size = len(block)
                order = seeds.permutation(self.shuffle.derive(run, salt, number), size)
                parts = block.permuted(order, min(-(-size // _WINDOW_PIECES), block.rows_in(BLOCK_BYTES)))
                del block
                blocks, delivered = deque(parts), 0
                for piece in window_pieces(blocks, (after(0), number), (after(size), number + 1)):
                    yield piece
                    # Filling the next window as this one drains keeps workers and trainer busy at the same time.
                    reader.fill(delivered := delivered + len(piece.block))
                number += 1

    def deal(self, hand: Hand) -> Stream:
        if hand.dealing.is_free:
            return replace(self, upstream=self.upstream.deal(hand))
        return super().deal(hand)


def window_pieces(blocks: deque[Block], anchor: Any, next_anchor: Any) -> Pieces:
    """A shuffled window's blocks, which are let go of one by one. Inside it, a resume starts from `anchor`."""
    size, start = sum(map(len, blocks)), 0

    def after(start: int, n: int) -> Cursor:
        return (anchor, start + n) if start + n < size else (next_anchor, 0)

    while blocks:
        count = len(blocks[0])
        yield Piece(blocks.popleft(), partial(after, start))
        start += count
