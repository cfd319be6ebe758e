"""Weighted interleaving.

Record k of a branch with weight w is due at time `(k + u) / w`, with u random in [0, 1), and records come in order of
time. So every stretch holds each branch in proportion, and a count for each branch is all the state there is.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardflow import seeds
from shardflow.block import Indices, concat, offsets_of
from shardflow.streams.branches import adopt, combined, total_length
from shardflow.streams.piece import Piece, Pieces
from shardflow.streams.stream import BLOCK_BYTES, Hand, Run, Shuffle, Stream, Traits, WindowShuffle

_MAX_BLOCK_RECORDS = 1 << 14


@dataclass(frozen=True)
class Mix(Stream):
    branches: tuple[Stream, ...]
    weights: tuple[float, ...]
    stop: str
    draw: Shuffle

    def describe(self) -> Traits:
        traits = replace(combined(self.branches), varies=True)
        if self.stop == "first":
            return replace(traits, endless=all(branch.traits.endless for branch in self.branches))
        return replace(traits, length=total_length(self.branches))

    def deal(self, hand: Hand) -> Stream:
        if not hand.dealing.is_free:
            return super().deal(hand)
        starts = offsets_of([branch.traits.length or 0 for branch in self.branches]).tolist()
        return replace(self, branches=tuple(each.deal(hand.after(starts[i])) for i, each in enumerate(self.branches)))

    def shuffled(self, shuffle: Shuffle) -> Stream:
        keyed = (branch.shuffled(replace(shuffle, key=f"{shuffle.key}/{i}")) for i, branch in enumerate(self.branches))
        # The branches are now well mixed; a short window hides how evenly they take turns.
        return WindowShuffle(replace(self, branches=tuple(keyed)), replace(shuffle, buffer_size=1024))

    def produce(self, run: Run, anchor: Any) -> Pieces:
        places = anchor or [(None, 0)] * len(self.branches)
        counts = [count for _, count in places]
        draws = [self.draw.derive(run, "mix", self.traits.salt, number) for number in range(len(places))]
        run = replace(run, ahead_bytes=run.ahead_bytes // max(1, len(places)))
        weights, size = self.weights, 64

        def times(number: int, count: int) -> NDArray[np.float64]:
            turns = np.arange(counts[number], counts[number] + count)
            return (turns + seeds.uniform(draws[number], turns)) / weights[number]

        with ExitStack() as stack:
            readers = [stack.enter_context(each.reader(run, places[i][0])) for i, each in enumerate(self.branches)]
            live = set(range(len(readers)))
            while live:
                soonest = min((counts[number] + 1) / weights[number] for number in live)
                until = soonest + size / sum(weights[number] for number in live)
                due = [times(i, int(until * w) + 1 - counts[i] if i in live else 0) for i, w in enumerate(weights)]
                for number in sorted(live):
                    wanted = int(due[number].searchsorted(until))
                    if (left := readers[number].fill(wanted)) < wanted:
                        live.discard(number)
                        if self.stop == "first":
                            until = min(until, due[number][left])
                        due[number] = due[number][:left]
                due = [each[: each.searchsorted(until)] for each in due]
                taken = [reader.take(len(each)) for reader, each in zip(readers, due, strict=True)]
                order = np.argsort(np.concatenate(due), kind="stable")
                if len(order):
                    block = concat([adopt(each.block, self.branches, i, self.traits) for i, each in enumerate(taken)])
                    origins = np.repeat(np.arange(len(due)), list(map(len, due)))[order]
                    yield Piece(block.take(order), _cursors([piece.after for piece in taken], counts, origins))
                    size = min(8 * size, _MAX_BLOCK_RECORDS, block.rows_in(BLOCK_BYTES))
                counts = [count + len(each) for count, each in zip(counts, due, strict=True)]
                if self.stop == "first" and len(live) < len(readers):
                    return


def _cursors(afters: Sequence[Any], counts: Sequence[int], origins: Indices) -> Any:
    def cursor(n: int) -> Any:
        used = np.bincount(origins[:n], minlength=len(afters)).tolist()
        return [(after(used[i]), counts[i] + used[i]) for i, after in enumerate(afters)], 0

    return cursor
