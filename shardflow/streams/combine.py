"""Streams made of other streams, one after another or side by side."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from itertools import count as count_from
from typing import Any

from shardflow.block import Block, Objects, offsets_of
from shardflow.streams.branches import adopt, combined, total_length
from shardflow.streams.mix import Mix
from shardflow.streams.piece import Piece, Pieces
from shardflow.streams.stream import Dealing, Hand, Run, Shuffle, Stream, Traits, WindowShuffle


def _tagged(number: int, piece: Piece, block: Block) -> Piece:
    after = piece.after
    return Piece(block, lambda n: ((number, after(n)), 0))


@dataclass(frozen=True)
class Concat(Stream):
    branches: tuple[Stream, ...]

    def describe(self) -> Traits:
        seekable = all(branch.traits.seekable for branch in self.branches)
        return replace(combined(self.branches), length=total_length(self.branches), seekable=seekable)

    def locate(self, run: Run, count: int) -> tuple[Any, int]:
        starts = offsets_of([branch.traits.length or 0 for branch in self.branches])
        number = int(starts.searchsorted(count, "right")) - 1
        return (number, count - int(starts[number])), 0

    def produce(self, run: Run, anchor: Any) -> Pieces:
        first, cursor = anchor or (0, None)
        for number in range(first, len(self.branches)):
            with closing(self.branches[number].pieces(run, cursor if number == first else None)) as pieces:
                for piece in pieces:
                    yield _tagged(number, piece, adopt(piece.block, self.branches, number, self.traits))

    def deal(self, hand: Hand) -> Stream:
        if hand.dealing.is_free or (hand.dealing is Dealing.STRIDE and self.traits.length is not None):
            starts = offsets_of([branch.traits.length or 0 for branch in self.branches]).tolist()
            return Concat(tuple(branch.deal(hand.after(starts[i])) for i, branch in enumerate(self.branches)))
        return super().deal(hand)

    def shuffled(self, shuffle: Shuffle) -> Stream:
        known = self.traits.length is not None
        weights = tuple(float(branch.traits.length or 1) if known else 1.0 for branch in self.branches)
        return Mix(self.branches, weights, "all", shuffle).shuffled(shuffle)


@dataclass(frozen=True)
class Cycle(Stream):
    """`count` passes, or endless ones, each with seeds of its own. A `hand` deals every pass."""

    upstream: Stream
    count: int | None
    hand: Hand | None = None

    def _lap(self, number: int) -> Stream:
        if self.hand is None:
            return self.upstream
        return self.upstream.deal(self.hand.after(number * (self.upstream.traits.length or 0)))

    def describe(self) -> Traits:
        whole, lap = self.upstream.traits, self._lap(0).traits
        if self.count is None:
            return lap.counting(None, extent=None, endless=whole.length != 0)
        length = None if whole.length is None else whole.length * self.count
        if length is not None and self.hand:
            length = len(self.hand.of(range(length)))
        extent = None if lap.extent is None else lap.extent * self.count
        return replace(lap, length=length, seekable=False, members=None, extent=extent)

    def produce(self, run: Run, anchor: Any) -> Pieces:
        first, cursor = anchor or (0, None)
        empty_laps = 0
        for number in count_from(first) if self.count is None else range(first, self.count):
            empty_laps += not cursor
            with closing(self._lap(number).pieces(replace(run, laps=(*run.laps, number)), cursor)) as pieces:
                for piece in pieces:
                    empty_laps = 0
                    shift = number * (self.upstream.traits.extent or 0) if self.traits.extent else None
                    yield _tagged(number, piece, piece.block.moved(shift))
            cursor = None
            if self.count is None and empty_laps >= (self.hand.instances if self.hand else 1):
                return

    def deal(self, hand: Hand) -> Stream:
        by_lap = hand.dealing.is_free or (hand.dealing is Dealing.STRIDE and self.upstream.traits.length is not None)
        if not by_lap or self.hand:
            return super().deal(hand)
        # Whole row groups would make the shares' lengths differ from those of `i % n`.
        return replace(self, hand=hand._replace(dealing=Dealing.ANY) if hand.dealing.is_free else hand)

    def shuffled(self, shuffle: Shuffle) -> Stream:
        if self.hand and not shuffle.across_shares:
            return WindowShuffle(self, shuffle)
        return replace(self, upstream=self.upstream.shuffled(shuffle))


@dataclass(frozen=True)
class Zip(Stream):
    branches: tuple[Stream, ...]

    def describe(self) -> Traits:
        traits = [branch.traits for branch in self.branches]
        finite = [each.length for each in traits if not each.endless]
        return replace(
            combined(self.branches),
            length=None if None in finite or not finite else min(length or 0 for length in finite),
            seekable=all(each.seekable for each in traits),
            extent=traits[0].extent,
            schema=None,
            endless=not finite,
        )

    def locate(self, run: Run, count: int) -> tuple[Any, int]:
        return [count] * len(self.branches), 0

    def produce(self, run: Run, anchor: Any) -> Pieces:
        run = replace(run, ahead_bytes=run.ahead_bytes // len(self.branches))
        with ExitStack() as stack:
            cursors = zip(self.branches, anchor or [None] * len(self.branches), strict=True)
            readers = [stack.enter_context(branch.reader(run, cursor)) for branch, cursor in cursors]
            while size := min(4096, *(reader.fill(1) for reader in readers)):
                blocks, afters = zip(*(reader.take(size) for reader in readers), strict=True)
                records: Iterator[Any] = zip(*(block.records() for block in blocks), strict=True)
                yield Piece(Objects(list(records), blocks[0].positions), _side_by_side(afters))


def _side_by_side(afters: Sequence[Any]) -> Any:
    return lambda n: ([after(n) for after in afters], 0)
