"""The stream over one share of a sort's result."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from shardflow.block import Block, Indices
from shardflow.sources.base import ReadOptions, Source
from shardflow.streams.piece import Piece, Pieces
from shardflow.streams.scan import Scan, Spans
from shardflow.streams.stream import Dealing, Hand, Run, Stream, Traits


class Unsorted(Source):
    """Stands for a sort that has not run, in a plan that is only described."""

    def __init__(self, length: int | None) -> None:
        self.bounds = np.array([0, length] if length else [0], np.int64)
        self.files = np.zeros(len(self.bounds) - 1, np.int64)
        self.record_bytes, self.exact = 1, length is not None

    def read(self, spans: Iterable[range], options: ReadOptions) -> Iterator[Block]:
        raise RuntimeError("the sort has not run")


def sorted_places(total: int, shares: int, share: int, layout: str) -> range:
    """The positions in the whole sorted order that a share holds."""
    return Hand(shares, share, Dealing.STRIDE if layout == "interleaved" else Dealing.CONTIGUOUS).of(range(total))


@dataclass(frozen=True)
class SortedScan(Scan):
    """`before` is what was known of the sort's input. `runs`, if given, replace the selection."""

    key: str
    before: Traits
    total: int
    shares: int
    places: range
    runs: Spans | None = None

    def describe(self) -> Traits:
        traits, before = super().describe(), self.before
        length = traits.length if self.runs is None else int(self.runs.counts.sum())
        return replace(
            traits,
            length=length,
            extent=self.total,
            batched=before.batched,
            schema=before.schema,
            varies=traits.varies or before.varies,
        )

    def sorted_shares(self) -> tuple[int, int] | None:
        if self.selection.shuffle or self.selection.plain != range(len(self.places)) or not self.source.exact:
            return None
        return self.total // self.shares, -(-self.total // self.shares)

    def reordered(self, starts: Indices, stops: Indices) -> Stream:
        return replace(self, runs=Spans.of_runs(starts, stops, self.source.bounds))

    def _spans(self, run: Run) -> Spans:
        return super()._spans(run) if self.runs is None else self.runs

    def produce(self, run: Run, anchor: Any) -> Pieces:
        with closing(super().produce(run, anchor)) as pieces:
            for block, after in pieces:
                assert block.positions is not None
                yield Piece(block.placed(self.places.start + block.positions * self.places.step), after)
                del block

    def only(self, column: str | None) -> Stream:
        """The same records, for a reader that looks at this column alone."""
        return replace(self, columns=None if column is None else (column,))
