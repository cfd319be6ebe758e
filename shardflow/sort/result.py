"""A finished sort, and each of its shares as a source."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate

import numpy as np
import pyarrow as pa

from shardflow.block import Block, offsets_of
from shardflow.sort.forms import Form
from shardflow.sort.gather import take_rows
from shardflow.sort.store import Held, InMemory
from shardflow.sources.base import ReadOptions, Source
from shardflow.threads import map_ahead

_UNIT_BYTES = 16 << 20
_BLOCK_BYTES = 4 << 20

Part = tuple[int, range]
"""A piece's number, and positions that lie in that piece."""


class Sorted:
    """This rank's shares of a sort's result. They can be read any number of times, until `close`."""

    def __init__(self, form: Form, total: int, record_bytes: int, shares: Mapping[int, list[Held]], ahead_bytes: int):
        self.form = form
        self.total = total
        self.record_bytes = record_bytes
        self.shares = shares
        self._ahead_bytes = ahead_bytes

    def source(self, share: int) -> Source:
        if share not in self.shares:
            raise ValueError(f"this rank holds shares {sorted(self.shares)} of the sort, not {share}")
        return _Share(self.form, self.shares[share], self.record_bytes, self._ahead_bytes)

    def close(self) -> None:
        """Gives back the memory and the scratch space. Blocks that were read stay valid."""
        for pieces in self.shares.values():
            pieces.clear()
        self.shares = {}


class _Share(Source):
    def __init__(self, form: Form, pieces: list[Held], record_bytes: int, ahead_bytes: int) -> None:
        self._form, self._pieces, self._ahead_bytes = form, pieces, ahead_bytes
        self._starts = [0, *accumulate(piece.rows for piece in pieces)]
        self._row_bytes = [piece.nbytes // piece.rows + 8 for piece in pieces]
        count = self._starts[-1]
        self.record_bytes = record_bytes
        self.bounds = np.append(np.arange(0, count, max(1, _UNIT_BYTES // record_bytes)), count)
        self.files = np.zeros(len(self.bounds) - 1, np.int64)
        self.schema = form.schema if form.kind == "columns" else None

    def read(self, spans: Iterable[range], options: ReadOptions) -> Iterator[Block]:
        ahead_bytes = min(options.ahead_bytes, self._ahead_bytes)
        block_bytes = max(1, min(_BLOCK_BYTES, ahead_bytes // 4))
        names = None
        if options.columns is not None and self.schema is not None:
            names = [name for name in self.schema.names if name in options.columns] or self.schema.names[:1]
        gather, tasks = partial(self._gather, names), self._tasks(spans, block_bytes)
        if all(isinstance(piece, InMemory) for piece in self._pieces):  # slices are not worth another thread
            yield from map(gather, tasks)
        else:
            yield from map_ahead(gather, tasks, weigh=lambda _: block_bytes, max_bytes=ahead_bytes // 2)

    def _tasks(self, spans: Iterable[range], block_bytes: int) -> Iterator[list[Part]]:
        """The spans, cut where pieces end and grouped into blocks. A long stretch of one piece is a block by itself."""
        parts: list[Part] = []
        filled = 0
        for span in spans:
            while span:
                piece = bisect_right(self._starts, span.start) - 1
                row_bytes = self._row_bytes[piece]
                in_piece = -((span.start - self._starts[piece + 1]) // span.step)
                count = min(len(span), in_piece, max(1, block_bytes // row_bytes))
                if parts and count * row_bytes >= block_bytes // 8:
                    yield parts
                    parts, filled = [], 0
                parts.append((piece, span[:count]))
                filled += count * row_bytes
                span = span[count:]
                if filled >= block_bytes or count * row_bytes >= block_bytes // 8:
                    yield parts
                    parts, filled = [], 0
        if parts:
            yield parts

    def _gather(self, names: Sequence[str] | None, parts: list[Part]) -> Block:
        if not self._pieces:
            raise ValueError("the result of this global_sort has been closed")
        columns = None if names is None else [self._form.schema.names.index(name) for name in names]
        by_piece = defaultdict(list)
        for piece, span in parts:
            by_piece[piece].append(span)
        slices = {}
        for piece, spans in by_piece.items():
            batch = self._pieces[piece].read(partial(_select, columns, self._starts[piece], spans))
            slices[piece] = map(batch.slice, accumulate(map(len, spans), initial=0), map(len, spans))
        batch = _joined([next(slices[piece]) for piece, _ in parts])
        return self._form.block(batch.columns, _positions([span for _, span in parts]), names)


def _select(columns: list[int] | None, first: int, spans: list[range], batch: pa.RecordBatch) -> pa.RecordBatch:
    if columns is not None:
        batch = batch.select(columns)
    if len(spans) == 1 and spans[0].step == 1:
        return batch.slice(spans[0].start - first, len(spans[0]))
    return take_rows(batch, _positions(spans) - first)


def _joined(batches: list[pa.RecordBatch]) -> pa.RecordBatch:
    return batches[0] if len(batches) == 1 else pa.concat_batches(batches)


def _positions(spans: list[range]) -> np.ndarray:
    if len(spans) == 1:
        return np.arange(spans[0].start, spans[0].stop, spans[0].step)
    starts, steps, sizes = np.array([(span.start, span.step, len(span)) for span in spans]).T
    offsets = offsets_of(sizes)
    return np.arange(offsets[-1]) * np.repeat(steps, sizes) + np.repeat(starts - offsets[:-1] * steps, sizes)
