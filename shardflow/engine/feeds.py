"""Feeds turn shares into this rank's steps. The cursor behind each step is the `Progress` of the whole epoch."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from shardflow.block import Batches, Block, Objects, offsets_of
from shardflow.engine.lane import Lane, Mark
from shardflow.engine.schedule import Rule, Steps
from shardflow.meter import Meter
from shardflow.plan.delivery import Delivery
from shardflow.streams.batch import even_offsets
from shardflow.streams.piece import Piece

NOTHING = Piece(Objects([]), lambda _: None)


class Progress(NamedTuple):
    """`marks` has one entry a share, or only this rank's if ranks go their own pace. The counts are this rank's."""

    step: int
    marks: Sequence[Mark]
    delivered: int = 0
    padded: int = 0


class Feed(ABC):
    votes = False
    """Whether it needs `before_step`."""

    last_step: int | None = None
    """The step that ends this rank's epoch, once that is known."""

    def __init__(self, delivery: Delivery, rule: Rule, start: Progress, meter: Meter) -> None:
        self._delivery, self._rule, self._meter = delivery, rule, meter
        self._step, self._delivered = start.step, 0

    @abstractmethod
    def draw(self, index: int, wanted: int) -> Piece:
        """Up to `wanted` steps. It never communicates, and gives none if the ranks must first agree on more."""

    def before_step(self) -> None:
        """Every rank calls it once before each step, and once after the last."""
        return

    @abstractmethod
    def count_dropped(self) -> None:
        """At the end of the epoch."""

    @property
    def _steps_allowed(self) -> int:
        return 1 << 62 if self._delivery.limit is None else max(0, self._delivery.limit - self._step)

    def _as_steps(self, records: Block) -> Block:
        batch = self._delivery.batch
        return Batches(records, even_offsets(len(records), batch.size), batch.wrapper) if batch else records

    def _tally(self, steps: Block) -> Callable[[int], int]:
        """Count these steps as made. The result gives the records delivered once n of them are."""
        before, offsets = self._delivered, steps.offsets if isinstance(steps, Batches) else None
        self._step += len(steps)
        self._delivered += len(steps) if offsets is None else int(offsets[-1])
        return lambda n: before + (n if offsets is None else int(offsets[n]))


class OwnFeed(Feed):
    """This rank's share at this rank's pace: for a single rank, or for `uneven="keep"`."""

    def __init__(self, delivery: Delivery, rule: Rule, start: Progress, meter: Meter, lane: Lane) -> None:
        super().__init__(delivery, rule, start, meter)
        self._lane = lane

    def draw(self, index: int, wanted: int) -> Piece:
        size, wanted = self._rule.size, min(wanted, self._steps_allowed)
        available = self._lane.fill(size) if wanted else 0
        count = min(wanted, available // size) * size or (0 if self._rule.drop_last else available)
        if not count:
            return NOTHING
        records, mark = self._lane.take(count)
        first, steps = self._step, self._as_steps(records)
        delivered = self._tally(steps)
        return Piece(steps, lambda n: Progress(first + n, [mark(min(count, n * size))], delivered(n)))

    def count_dropped(self) -> None:
        if self._steps_allowed:
            self._meter.count("dropped", self._lane.buffered)


class CountedFeed(Feed):
    """Every share's length is known and no record changes rank, so all steps are arithmetic and need no message."""

    def __init__(
        self, delivery: Delivery, rule: Rule, start: Progress, meter: Meter, lane: Lane, rank: int, runs: list[Steps]
    ) -> None:
        super().__init__(delivery, rule, start, meter)
        self._lane, self._rank = lane, rank
        self._runs = [run for run in runs if run.sizes[rank]]
        self._starts = start.step + offsets_of([run.repeat for run in self._runs])
        self._taken = np.cumsum([[mark.taken for mark in start.marks], *(r.repeat * r.takes for r in self._runs)], 0)
        self.last_step = int(self._starts[-1])

    def draw(self, index: int, wanted: int) -> Piece:
        first = self._step
        number = int(self._starts.searchsorted(first, "right")) - 1
        if number == len(self._runs):
            return NOTHING
        takes, size = self._runs[number].takes, int(self._runs[number].sizes[self._rank])
        count = min(wanted, int(self._starts[number + 1]) - first, self._lane.fill(size) // size)
        if not count:
            raise RuntimeError("a source gave fewer records than its length; did it change during the epoch?")
        steps = self._as_steps(self._lane.take(count * size).block)
        taken = self._taken[number] + (first - self._starts[number]) * takes
        delivered = self._tally(steps)

        def progress(n: int) -> Progress:
            return Progress(first + n, [Mark(each, each) for each in (taken + n * takes).tolist()], delivered(n))

        return Piece(steps, progress)

    def count_dropped(self) -> None:
        if self._steps_allowed:
            traits = self._delivery.stream.traits
            left = (traits.length or 0) - int(self._taken[-1][self._rank])
            self._meter.count("dropped", drain(self._lane) if left and traits.batched else left)


def drain(lane: Lane) -> int:
    """Read to the end, and count the records."""
    count = 0
    while lane.fill(1):
        count += lane.members()
        lane.take(lane.buffered)
    return count
