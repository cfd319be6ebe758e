"""Streams over stored records, where `head`, `deal` and `shuffled` are arithmetic on positions."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np

from shardflow import seeds
from shardflow.block import Block, Indices, expand_runs, offsets_of
from shardflow.sources.base import ReadOptions, Source
from shardflow.streams.piece import Piece, Pieces
from shardflow.streams.stream import (
    WINDOW_BYTES,
    Dealing,
    Hand,
    Run,
    Shuffle,
    Stream,
    Traits,
)
from shardflow.streams.windows import Window, mixed

_MIN_UNITS, _FIRST_UNITS, _MAX_UNITS = 8, 32, 2048
_MANY_FILES = 256
_AHEAD_WINDOWS = 4
_MAX_WINDOW_BYTES = 1 << 30


@dataclass(frozen=True)
class Selection:
    """Of `positions`, permuted if there is a `shuffle`, those at `places`."""

    positions: range
    places: range
    shuffle: Shuffle | None = None
    order_salt: tuple[int, ...] = ()
    salt: tuple[int, ...] = ()

    @classmethod
    def of(cls, positions: range, salt: tuple[int, ...]) -> Self:
        return cls(positions, range(len(positions)), None, salt, salt)

    @property
    def plain(self) -> range:
        """The selected positions, if there is no shuffle."""
        return self.positions[self.places.start : self.places.stop : self.places.step]

    def head(self, count: int) -> Self:
        return replace(self, places=self.places[:count]) if self.shuffle else self.of(self.plain[:count], self.salt)

    def deal(self, hand: Hand, places: range | None = None) -> Self:
        salt = (*self.salt, hand.instances, hand.instance)
        dealt = replace(self, places=hand.of(self.places) if places is None else places, salt=salt)
        # A free deal keeps the whole range in view, for a later shuffle to permute before the share is cut.
        return dealt if self.shuffle or hand.dealing.is_free else self.of(dealt.plain, salt)

    def shuffled(self, shuffle: Shuffle) -> Self:
        return replace(self if shuffle.across_shares else self.of(self.plain, self.salt), shuffle=shuffle)

    def order_seed(self, run: Run) -> int:
        assert self.shuffle
        return self.shuffle.derive(run, "order", self.order_salt)


class Spans(NamedTuple):
    """Runs of positions, in reading order."""

    starts: Indices
    counts: Indices
    step: int

    @classmethod
    def of(cls, positions: range, bounds: Indices) -> Spans:
        """`positions`, cut where units end."""
        edges = np.clip(-((positions.start - bounds) // positions.step), 0, len(positions))
        filled = np.flatnonzero(np.diff(edges))
        return cls(positions.start + edges[filled] * positions.step, np.diff(edges)[filled], positions.step)

    @classmethod
    def of_runs(cls, starts: Indices, stops: Indices, bounds: Indices) -> Spans:
        """Runs of consecutive positions, cut where units end."""
        first = bounds.searchsorted(starts, "right") - 1
        parts = bounds.searchsorted(stops) - first
        units = expand_runs(first, parts)
        begins = np.maximum(bounds[units], np.repeat(starts, parts))
        return cls(begins, np.minimum(bounds[units + 1], np.repeat(stops, parts)) - begins, 1)

    def at(self, index: Any) -> Spans:
        return Spans(self.starts[index], self.counts[index], self.step)

    def between(self, start: int, stop: int | None = None) -> Spans:
        """The positions from the `start`th to the `stop`th."""
        offsets = offsets_of(self.counts)
        edges = np.clip(offsets, start, stop)
        return Spans(self.starts + (edges - offsets)[:-1] * self.step, np.diff(edges), self.step).at(np.diff(edges) > 0)

    def onward_from(self, position: int | None) -> Spans:
        if position is None:
            return self
        span = int(np.flatnonzero((self.starts <= position) & (position < self.starts + self.counts * self.step))[0])
        return self.at(np.s_[span:]).between((position - int(self.starts[span])) // self.step)

    def ranges(self) -> Iterator[range]:
        for start, count in zip(self.starts.tolist(), self.counts.tolist(), strict=True):
            yield range(start, start + (count - 1) * self.step + 1, self.step)


def spread(files: Indices, seed: int) -> Indices:
    """A random order of units in which each file's units lie evenly, so that any window sees files in proportion."""
    order = seeds.permutation(seed, len(files))
    order = order[np.argsort(files[order], kind="stable")]
    _, firsts, sizes = np.unique(files, return_index=True, return_counts=True)
    turn = np.arange(len(files)) - np.repeat(firsts, sizes)
    phases = seeds.uniform(seeds.derive(seed), np.arange(len(sizes)))
    times = (turn + np.repeat(phases, sizes)) / np.repeat(sizes, sizes)
    return order[np.argsort(times, kind="stable")]


def read_pieces(source: Source, spans: Iterable[range], run: Run, columns: Sequence[str] | None = None) -> Pieces:
    """The spans in order. A record's position is an anchor: reading can start at that record."""
    blocks: Any = source.read(spans, ReadOptions(run.meter, run.ahead_bytes, columns, replace(run.ramp)))
    with closing(blocks):
        for block in blocks:
            yield Piece(block, _behind(block.positions))
            del block


def _behind(positions: Indices) -> Any:
    return lambda n: (int(positions[n - 1]), 1)


@dataclass(frozen=True)
class Scan(Stream):
    """A counted source. Shuffled, it permutes units over all the data, then mixes a few of them at a time."""

    source: Source
    selection: Selection
    columns: Sequence[str] | None = field(default=None, kw_only=True)

    @classmethod
    def of(cls, source: Source, salt: tuple[int, ...] = ()) -> Self:
        return cls(source, Selection.of(range(int(source.bounds[-1])), salt))

    def describe(self) -> Traits:
        source, shuffled = self.source, self.selection.shuffle is not None
        return Traits(
            length=len(self.selection.places) if source.exact else None,
            seekable=source.exact,
            extent=int(source.bounds[-1]),
            record_bytes=source.record_bytes,
            schema=source.schema,
            salt=self.selection.salt,
            scattered=shuffled,
            varies=shuffled,
        )

    def head(self, count: int) -> Stream:
        if self.selection.shuffle or not self.source.exact:
            return super().head(count)
        return replace(self, selection=self.selection.head(count))

    def deal(self, hand: Hand) -> Stream:
        if self.selection.shuffle and hand.dealing is Dealing.STRIDE:
            hand = hand._replace(dealing=Dealing.ANY)
        whole_units = hand.dealing is Dealing.UNITS and not self.selection.shuffle
        return replace(self, selection=self.selection.deal(hand, self._nearest_units(hand) if whole_units else None))

    def _nearest_units(self, hand: Hand) -> range:
        """The hand's run, its ends moved to the ends of units where that leaves the shares about even."""
        places = self.selection.places
        edges = offsets_of(Spans.of(self.selection.plain, self.source.bounds).counts)
        run = hand.of(range(len(places)))
        nearest = [int(edges[np.abs(edges - end).argmin()]) for end in (run.start, run.stop)]
        slack = len(places) // hand.instances // 8
        start, stop = (
            edge if abs(edge - end) <= slack else end for edge, end in zip(nearest, (run.start, run.stop), strict=True)
        )
        return places[start:stop]

    def shuffled(self, shuffle: Shuffle) -> Stream:
        if self.selection.shuffle:
            return super().shuffled(shuffle)
        return replace(self, selection=self.selection.shuffled(shuffle))

    def locate(self, run: Run, count: int) -> tuple[Any, int]:
        spans = self._spans(run)
        if not self.selection.shuffle:
            return int(spans.between(count).starts[0]), 0
        starts = offsets_of([int(window.counts.sum()) for window in self._windows(spans)])
        number = int(np.searchsorted(starts, count, "right")) - 1
        return number, count - int(starts[number])

    def produce(self, run: Run, anchor: Any) -> Pieces:
        spans = self._spans(run)
        if self.selection.shuffle:
            return self._mix(run, self.selection.shuffle, self._windows(spans), anchor or 0)
        return read_pieces(self.source, spans.onward_from(anchor).ranges(), run, self.columns)

    def _spans(self, run: Run) -> Spans:
        selection, bounds = self.selection, self.source.bounds
        if not selection.shuffle:
            return Spans.of(selection.plain, bounds)
        spans = Spans.of(selection.positions, bounds)
        order = spread(self._files_of(spans), selection.order_seed(run))
        return spans.at(order).between(selection.places.start, selection.places.stop)

    def _files_of(self, spans: Spans) -> Indices:
        return self.source.files[np.searchsorted(self.source.bounds, spans.starts, "right") - 1]

    def _windows(self, spans: Spans) -> list[Spans]:
        """Whole units: enough to mix several files, and not so many that the first batch waits long for them."""
        assert self.selection.shuffle
        asked, record_bytes = self.selection.shuffle.buffer_size, self.source.record_bytes
        offsets, total = offsets_of(spans.counts), len(spans.counts)
        files = len(np.unique(self._files_of(spans)))

        def units_holding(records: int) -> int:
            return max(1, int(np.searchsorted(offsets, offsets[first] + records)) - first)

        windows, first = [], 0
        while first < total:
            most = units_holding(_MAX_WINDOW_BYTES // record_bytes)
            if asked:
                units = max(units_holding(asked), min(most, _MIN_UNITS // 2))
            else:
                # Each of many small files costs a request, which only the first window cannot make ahead of need.
                few = _FIRST_UNITS if first == 0 and files > _MANY_FILES else _MAX_UNITS
                units = max(min(few, units_holding(WINDOW_BYTES // record_bytes)), min(most, _MIN_UNITS))
                if (whole_turns := max(1, round(units / files)) * files) <= min(
                    most, 2 * units
                ):  # every file equally often
                    units = whole_turns
            if total - first - units < units // 2:  # too few would be left to mix well
                units = total - first
            windows.append(spans.at(np.s_[first : first + units]))
            first += units
        return windows

    def _mix(self, run: Run, shuffle: Shuffle, windows: list[Spans], first: int) -> Pieces:
        def read(number: int) -> Generator[Block]:
            in_file_order = windows[number].at(np.argsort(windows[number].starts))
            yield from self.source.read(in_file_order.ranges(), ReadOptions(run.meter, run.ahead_bytes, ramp=None))

        def window(number: int) -> Window:
            seed = shuffle.derive(run, self.selection.salt, number)
            return Window(read(number), seed, int(windows[number].counts.sum()), self.source.exact)

        room = _AHEAD_WINDOWS * run.ahead_bytes // self.source.record_bytes
        return mixed(map(window, range(first, len(windows))), first, room, run.meter)
