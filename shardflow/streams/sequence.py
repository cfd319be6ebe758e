"""The stream over a Python sequence. Any record is as cheap as the next, so its shuffle is a perfect one."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from shardflow.block import Indices, Objects
from shardflow.copies import copies
from shardflow.seeds import Permutation
from shardflow.streams.piece import Piece, Pieces
from shardflow.streams.scan import Selection
from shardflow.streams.stream import BLOCK_BYTES, Hand, Run, Shuffle, Stream, Traits

_MAX_BLOCK_RECORDS = 1 << 14


@dataclass(frozen=True)
class SequenceScan(Stream):
    items: Any
    deepcopy: bool
    selection: Selection

    def describe(self) -> Traits:
        length = len(self.selection.places)
        return Traits(length, seekable=True, extent=len(self.items), salt=self.selection.salt, varies=True)

    def head(self, count: int) -> Stream:
        return replace(self, selection=self.selection.head(count))

    def deal(self, hand: Hand) -> Stream:
        return replace(self, selection=self.selection.deal(hand))

    def shuffled(self, shuffle: Shuffle) -> Stream:
        if self.selection.shuffle:
            return super().shuffled(shuffle)
        return replace(self, selection=self.selection.shuffled(shuffle))

    def produce(self, run: Run, anchor: Any) -> Pieces:
        selection = self.selection
        order = Permutation(selection.order_seed(run), len(selection.positions)) if selection.shuffle else None
        start, size = anchor or 0, 16
        while part := selection.places[start : start + size]:
            places = np.arange(part.start, part.stop, part.step)
            positions = selection.positions.start + (order[places] if order else places) * selection.positions.step
            block = Objects(self._read(positions), positions)
            yield Piece(block, start.__add__)
            start += len(part)
            size = min(8 * size, _MAX_BLOCK_RECORDS, block.rows_in(BLOCK_BYTES))

    def _read(self, positions: Indices) -> list[Any]:
        items = self.items
        if isinstance(items, range) and max(abs(items.start), abs(items.stop), abs(items.step)) < 2**62:
            return list((items.start + positions * items.step).tolist())
        records = list(map(items.__getitem__, positions.tolist()))
        return copies(records) if self.deepcopy else records
