"""Streams whose records are batches."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch.utils.data import DataChunk

from shardflow import seeds
from shardflow.block import Batches, Indices, offsets_of
from shardflow.streams.piece import Cursor, Piece, Pieces
from shardflow.streams.stream import Hand, Run, Shuffle, Stream, Traits


def batches_of(before: Traits, count: int | None, rows: int) -> Traits:
    """The traits of `count` batches of about `rows` records."""
    record_bytes = before.record_bytes and before.record_bytes * rows
    return replace(before.counting(count, batched=True, extent=None, record_bytes=record_bytes), members=before.length)


def cut(piece: Piece, offsets: Indices, wrapper: type = DataChunk) -> Piece:
    """The piece as batches. A batch's end is an anchor."""
    after = piece.after
    return Piece(Batches(piece.block, offsets, wrapper), lambda n: (after(int(offsets[n])), 0))


def even_offsets(records: int, size: int) -> Indices:
    return np.minimum(np.arange(0, records + size, size), records)


def with_more_cuts(offsets: Indices, batches: int) -> Indices:
    """Split records off the last batches until there are `batches`, which is at most the number of records."""
    padded = np.pad(offsets, (0, batches + 1 - len(offsets)), "edge")
    return np.minimum(padded, offsets[-1] - np.arange(batches, -1, -1))


@dataclass(frozen=True)
class Batch(Stream):
    upstream: Stream
    size: int
    drop_last: bool
    wrapper: type

    def describe(self) -> Traits:
        records = self.upstream.traits.length
        count = None if records is None else (records + (0 if self.drop_last else self.size - 1)) // self.size
        return batches_of(self.upstream.traits, count, self.size)

    def locate(self, run: Run, count: int) -> tuple[Any, int]:
        return count * self.size, 0

    def produce(self, run: Run, anchor: Any) -> Pieces:
        with self.upstream.reader(run, anchor) as reader:
            while records := reader.fill(self.size):
                if records < self.size and self.drop_last:
                    run.meter.count("dropped", records)
                    return
                records -= records % self.size if records > self.size else 0
                yield cut(reader.take(records), even_offsets(records, self.size), self.wrapper)

    def deal(self, hand: Hand) -> Stream:
        return replace(self, upstream=self.upstream.deal(hand)) if hand.dealing.is_free else super().deal(hand)

    def shuffled(self, shuffle: Shuffle) -> Stream:
        shares, records = self.upstream.sorted_shares(), self.upstream.traits.length
        if shares is None or records is None:
            return super().shuffled(shuffle)
        shortest, longest = shares
        kept = shortest - shortest % self.size if self.drop_last else records
        offsets = even_offsets(kept, self.size)
        if not self.drop_last and (steps := -(-longest // self.size)) <= shortest:
            offsets = with_more_cuts(offsets, steps)
        return Steps(self.upstream, offsets, self.wrapper, shuffle)


@dataclass(frozen=True)
class Steps(Stream):
    """Batches of a sorted share, cut beforehand so that the ranks' steps match. Shuffled, they match still.

    `offsets` is None in a plan that is only described, where cutting would need the records.
    """

    upstream: Stream
    offsets: Indices | None
    wrapper: type = DataChunk
    shuffle: Shuffle | None = None

    def describe(self) -> Traits:
        before = self.upstream.traits
        count = None if self.offsets is None else len(self.offsets) - 1
        traits = batches_of(before, count, (before.length or 0) // (count or 1) + 1)
        return replace(traits, varies=traits.varies or self.shuffle is not None)

    def shuffled(self, shuffle: Shuffle) -> Stream:
        return replace(self, shuffle=shuffle)

    def produce(self, run: Run, anchor: Any) -> Pieces:
        assert self.offsets is not None
        count, first = len(self.offsets) - 1, anchor or 0
        order = seeds.permutation(self.shuffle.derive(run), count) if self.shuffle else np.arange(count)
        starts, stops = self.offsets[order], self.offsets[order + 1]
        records = self.upstream.reordered(starts, stops) if self.shuffle else self.upstream
        offsets = offsets_of(stops - starts)
        run.meter.count("dropped", (self.upstream.traits.length or 0) - int(offsets[-1]))
        with records.reader(run, int(offsets[first])) as reader:
            while first < count:
                available = reader.fill(int(offsets[first + 1] - offsets[first]))
                last = int(offsets.searchsorted(offsets[first] + available, "right")) - 1
                cuts = offsets[first : last + 1] - offsets[first]
                after: Callable[[int], Cursor] = first.__add__
                yield Piece(Batches(reader.take(int(cuts[-1])).block, cuts, self.wrapper), after)
                first = last
