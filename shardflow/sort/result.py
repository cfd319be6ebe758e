"""A finished sort, and each of its shares as a source."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate

import numpy as np
import pyarrow as pa

from shardflow import arrow
from shardflow.block import Block, offsets_of
from shardflow.gather import take_rows
from shardflow.sort.forms import Form
from shardflow.sort.memory import MemoryPlan
from shardflow.sort.store import Held, InMemory
from shardflow.sources.base import ReadOptions, Source
from shardflow.threads import map_ahead

_UNIT_BYTES = 16 << 20
_BLOCK_BYTES = 4 << 20
_MIN_SLICE_ROWS = 32

Part = tuple[int, range]
"""A piece's number, and positions that lie in that piece."""


class Sorted:
    """This rank's shares of a sort's result. They can be read any number of times, until `close`."""

    def __init__(
        self, form: Form, total: int, record_bytes: int, shares: Mapping[int, list[Held]], memory: MemoryPlan
    ) -> None:
        self.form = form
        self.total = total
        self.record_bytes = record_bytes
        self.shares = shares
        self._memory = memory

    def source(self, share: int) -> Source:
        if share not in self.shares:
            raise ValueError(f"this rank holds shares {sorted(self.shares)} of the sort, not {share}")
        return _Share(self.form, self.shares[share], self.record_bytes, self._memory)

    def close(self) -> None:
        """Gives back the memory and the scratch space. Blocks that were read stay valid."""
        for pieces in self.shares.values():
            pieces.clear()
        self.shares = {}


class _Share(Source):
    def __init__(self, form: Form, pieces: list[Held], record_bytes: int, memory: MemoryPlan) -> None:
        self._form, self._pieces, self._memory = form, pieces, memory
        self._starts = [0, *accumulate(piece.rows for piece in pieces)]
        self._row_bytes = [piece.nbytes // piece.rows + 8 for piece in pieces]
        count = self._starts[-1]
        self.record_bytes = record_bytes
        self.bounds = np.append(np.arange(0, count, max(1, _UNIT_BYTES // record_bytes)), count)
        self.files = np.zeros(len(self.bounds) - 1, np.int64)
        self.schema = form.schema if form.kind == "columns" else None

    def read(self, spans: Iterable[range], options: ReadOptions) -> Iterator[Block]:
        names = None
        if options.columns is not None and self.schema is not None:
            names = [name for name in self.schema.names if name in options.columns] or self.schema.names[:1]
        block_bytes = min(_BLOCK_BYTES, self._memory.max_chunk_bytes)
        gather, tasks = (
            options.meter.timed("global_sort")(partial(self._gather, names)),
            self._tasks(self._parts(spans), block_bytes),
        )
        if len(self._pieces) <= 1 or all(isinstance(piece, InMemory) for piece in self._pieces):
            yield from map(gather, tasks)  # not worth another thread
        else:
            weigh, ahead = self._bytes_in, options.ahead_bytes
            yield from map_ahead(gather, tasks, weigh=weigh, max_bytes=ahead, max_tasks=self._memory.tasks)

    def _parts(self, spans: Iterable[range]) -> Iterator[Part]:
        """The spans, cut where pieces end and joined where one goes on from the last in the same piece."""
        last: Part | None = None
        for span in spans:
            while span:
                piece = bisect_right(self._starts, span.start) - 1
                count = -((span.start - self._starts[piece + 1]) // span.step)
                part, span = span[:count], span[count:]
                if last and last[0] == piece and last[1].stop == part.start and last[1].step == part.step == 1:
                    part = range(last[1].start, part.stop)
                elif last:
                    yield last
                last = piece, part
        if last:
            yield last

    def _tasks(self, parts: Iterable[Part], block_bytes: int) -> Iterator[list[Part]]:
        """Short parts in groups of `block_bytes`, and long ones, which need no copy, by themselves."""
        group: list[Part] = []
        filled = 0
        for part in parts:
            nbytes = len(part[1]) * self._row_bytes[part[0]]
            is_long = nbytes >= block_bytes // 8
            if group and (is_long or filled >= block_bytes):
                yield group
                group, filled = [], 0
            group.append(part)
            filled += block_bytes if is_long else nbytes
        if group:
            yield group

    def _bytes_in(self, parts: list[Part]) -> int:
        return sum(len(span) * self._row_bytes[piece] for piece, span in parts)

    def _gather(self, names: Sequence[str] | None, parts: list[Part]) -> Block:
        if not self._pieces:
            raise ValueError("the result of this global_sort has been closed")
        columns = None if names is None else [self._form.schema.names.index(name) for name in names]
        by_piece = defaultdict(list)
        for number, span in parts:
            by_piece[number].append(span)
        slices = {}
        for number, spans in by_piece.items():
            piece = self._pieces[number]
            if columns is None and list(map(len, spans)) == [piece.rows]:
                batch = piece.load()
            else:
                batch = piece.read(partial(_select, columns, self._starts[number], spans))
            slices[number] = map(batch.slice, accumulate(map(len, spans), initial=0), map(len, spans), strict=False)
        batch = arrow.joined([next(slices[number]) for number, _ in parts])
        return self._form.block(batch.columns, _positions([span for _, span in parts]), names)


def _select(columns: list[int] | None, first: int, spans: list[range], batch: pa.RecordBatch) -> pa.RecordBatch:
    if columns is not None:
        batch = batch.select(columns)
    is_worth_slicing = len(spans) == 1 or sum(map(len, spans)) >= _MIN_SLICE_ROWS * len(spans)
    if is_worth_slicing and all(span.step == 1 for span in spans):
        return arrow.joined([batch.slice(span.start - first, len(span)) for span in spans])
    return take_rows(batch, _positions(spans) - first)


def _positions(spans: list[range]) -> np.ndarray:
    if len(spans) == 1:
        return np.arange(spans[0].start, spans[0].stop, spans[0].step)
    starts, steps, sizes = np.array([(span.start, span.step, len(span)) for span in spans]).T
    offsets = offsets_of(sizes)
    return np.arange(offsets[-1]) * np.repeat(steps, sizes) + np.repeat(starts - offsets[:-1] * steps, sizes)
