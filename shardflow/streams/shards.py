"""The stream over a source whose records are not counted: tar shards with no index."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from shardflow import seeds
from shardflow.sources.base import Source
from shardflow.streams.mix import Mix
from shardflow.streams.piece import Pieces
from shardflow.streams.scan import Selection, Spans, read_pieces
from shardflow.streams.stream import Dealing, Hand, Run, Shuffle, Stream, Stride, Traits, WindowShuffle

_SHARDS_AT_ONCE = 16


@dataclass(frozen=True)
class ShardScan(Stream):
    """Selects whole shards. Shuffled, it reads several side by side, each in a `lane`."""

    source: Source
    selection: Selection
    lane: int | None = None

    @classmethod
    def of(cls, source: Source, salt: tuple[int, ...] = ()) -> Self:
        return cls(source, Selection.of(range(len(source.files)), salt))

    def describe(self) -> Traits:
        shuffled = self.selection.shuffle is not None
        return Traits(
            extent=int(self.source.bounds[-1]),
            record_bytes=self.source.record_bytes,
            salt=self.selection.salt,
            scattered=shuffled,
            varies=shuffled,
        )

    def deal(self, hand: Hand) -> Stream:
        if len(self.selection.places) < hand.instances and hand.dealing is not Dealing.CONTIGUOUS:
            return _ByRecord(self, hand._replace(dealing=Dealing.STRIDE))
        return replace(self, selection=self.selection.deal(hand))

    def shuffled(self, shuffle: Shuffle) -> Stream:
        scan = self if self.selection.shuffle else replace(self, selection=self.selection.shuffled(shuffle))
        return WindowShuffle(scan, shuffle)

    def produce(self, run: Run, anchor: Any) -> Pieces:
        selection, bounds = self.selection, self.source.bounds
        if selection.shuffle and self.lane is None:
            lanes = range(min(_SHARDS_AT_ONCE, len(selection.places)))
            shards = tuple(float(len(selection.places[lane::_SHARDS_AT_ONCE])) for lane in lanes)
            mix = Mix(tuple(replace(self, lane=lane) for lane in lanes), shards, "all", selection.shuffle)
            return mix.produce(run, anchor)
        places = np.asarray(selection.places, np.int64)
        if selection.shuffle:
            order = seeds.permutation(selection.order_seed(run), len(selection.positions))
            places = order[places[self.lane :: _SHARDS_AT_ONCE]]
        units = selection.positions.start + places * selection.positions.step
        spans = Spans(bounds[units], bounds[units + 1] - bounds[units], 1)
        return read_pieces(self.source, spans.onward_from(anchor).ranges(), run)


class _ByRecord(Stride):
    def shuffled(self, shuffle: Shuffle) -> Stream:
        # Reordering before the deal is safe only if every instance does it alike.
        if not shuffle.across_shares:
            return super().shuffled(shuffle)
        assert isinstance(self.upstream, ShardScan)
        scan = replace(self.upstream, selection=self.upstream.selection.shuffled(shuffle))
        return WindowShuffle(Stride(scan, self.hand), shuffle)
