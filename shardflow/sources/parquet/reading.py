"""One pass over some row groups: small ones are fetched whole and decoded side by side, large ones are streamed."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from itertools import chain, groupby

import pyarrow as pa

from shardflow.block import Block, Columns, concat
from shardflow.errors import CorruptDataError
from shardflow.sources.base import ReadOptions
from shardflow.sources.parquet.catalog import Entry
from shardflow.sources.parquet.chunks import Chunk
from shardflow.sources.parquet.decoder import WHOLE_BYTES, Lane, decode, split_into_lanes
from shardflow.sources.parquet.footers import Footer, corruption, is_corruption, open_reader
from shardflow.sources.parquet.selection import Selection
from shardflow.storage import Request, Storage
from shardflow.storage.urls import is_local
from shardflow.threads import thread_count

# Tiny row groups share a task and a block, up to these bounds.
_TASK_BYTES = 2 << 20
_TASK_VISITS = 128
# Pages are unpacked from a buffer of this size while they are still in the CPU's cache.
_BUFFER_BYTES = 256 << 10
_UNBUFFERED_BYTES = 1 << 20  # a column this small stays there too, and is read with one call
_OPEN_STREAMS = 4


class Visit:
    """Spans, one after another, of the row group whose first position is `first`."""

    def __init__(
        self,
        entry: Entry,
        footer: Footer,
        group: int,
        first: int,
        spans: list[range],
        columns: list[list[Chunk]],
    ) -> None:
        self.entry, self.footer, self.group, self.first = entry, footer, group, first
        self.spans, self.columns = spans, columns
        self.chunks = sorted(chain.from_iterable(columns))
        self.decoded_bytes = sum(chunk.decoded_bytes for chunk in self.chunks)


class _Cursor:
    """A row group being decoded. `table` is the latest part of it, and holds the positions from `first` on."""

    def __init__(self, tables: Generator[pa.Table], first: int) -> None:
        self._tables = tables
        self.first = first
        self.table = pa.table({})
        self.error: Exception | None = None

    def advance_to(self, position: int) -> None:
        while position >= self.first + self.table.num_rows:
            if self.error:
                raise self.error
            self.first += self.table.num_rows
            self.table = pa.table({})
            try:
                self.table = next(self._tables)
            except Exception as error:
                self.error = error

    def close(self) -> None:
        self._tables.close()


class Reading:
    def __init__(self, storage: Storage, selection: Selection, options: ReadOptions, skip: bool) -> None:
        self._storage, self._selection, self._skip = storage, selection, skip
        self._meter, self._ahead_bytes = options.meter, options.ahead_bytes
        self._ramp, self._starts_small = options.ramp, options.ramp is not None
        # A caller with little room gets smaller tables, unless where they end decides which rows are skipped.
        is_tight = options.ramp and not skip
        self._whole_bytes = max(_TASK_BYTES, min(WHOLE_BYTES, options.ahead_bytes)) if is_tight else WHOLE_BYTES

    def blocks(self, visits: Iterable[Visit]) -> Iterator[Block]:
        # A shuffle takes turns between a few large row groups, which must not each time be decoded from the start.
        streams: dict[int, _Cursor] = {}
        try:
            for large, run in groupby(visits, lambda visit: visit.decoded_bytes > self._whole_bytes):
                blocks = self._streamed(run, streams) if large else self._fetched(run)  # noqa: B031
                with closing(blocks):
                    for block in blocks:
                        yield block
                        self._starts_small = False
        finally:
            for cursor in streams.values():
                cursor.close()

    def _streamed(self, visits: Iterable[Visit], streams: dict[int, _Cursor]) -> Generator[Columns]:
        for visit in visits:
            yield from self._visit(visit, streams, None)
            end = visit.first + visit.footer.summary.group_rows[visit.group]
            if visit.spans[-1][-1] + visit.spans[-1].step >= end:
                streams.pop(visit.first).close()
            elif len(streams) > _OPEN_STREAMS:
                streams.pop(next(iter(streams))).close()

    def _fetched(self, visits: Iterable[Visit]) -> Generator[Block]:
        results = self._storage.map_fetched(
            self._decode_task, map(_request, self._tasks(visits)), self._meter, self._ahead_bytes, self._ramp
        )
        with closing(results):
            for ready, rest in results:
                with closing(rest):
                    yield from ready
                    yield from rest

    def _tasks(self, visits: Iterable[Visit]) -> Iterator[list[Visit]]:
        task: list[Visit] = []
        nbytes, most = 0, 1 if self._starts_small else _TASK_VISITS
        for visit in visits:
            file = visit.entry.file
            if task and task[0].entry.file != file and not (is_local(file.url) and is_local(task[0].entry.file.url)):
                yield task
                task, nbytes = [], 0
            task.append(visit)
            nbytes += visit.decoded_bytes
            if nbytes >= _TASK_BYTES or len(task) >= most:
                yield task
                task, nbytes, most = [], 0, min(2 * most, _TASK_VISITS)
        if task:
            yield task

    def _decode_task(
        self, request: Request[list[Visit]], buffers: list[memoryview]
    ) -> tuple[list[Block], Generator[Columns]]:
        """The task's blocks. If they prove far larger than the footer let on, the rest are left to the consumer."""
        rest = self._decode_all(request, buffers)
        ready: list[Block] = []
        nbytes = 0
        for block in rest:
            ready.append(block)
            nbytes += block.table.get_total_buffer_size()
            if nbytes > 2 * WHOLE_BYTES:
                break
        if len(ready) > 1 and nbytes <= 4 * _TASK_BYTES:
            ready = [concat(ready).compact()]
        return ready, rest

    def _decode_all(self, request: Request[list[Visit]], buffers: list[memoryview]) -> Generator[Columns]:
        fetched = iter(buffers)
        for _, same_file in groupby(request.tag, lambda visit: visit.entry.file):
            visits = list(same_file)
            file, footer = visits[0].entry.file, visits[0].footer
            ranges = _ranges(visits)
            with self._storage.open(file, ranges, self._meter, held=list(fetched)) as (handle, check):
                is_whole = buffers or all(stop - start <= _UNBUFFERED_BYTES for start, stop in ranges)
                reader = open_reader(handle, footer.metadata, 0 if is_whole else _BUFFER_BYTES)
                for visit in visits:
                    yield from self._visit(visit, {}, Lane(reader, visit.chunks, check))

    def _visit(self, visit: Visit, cursors: dict[int, _Cursor], lane: Lane | None) -> Iterator[Columns]:
        for span in visit.spans:
            cursor = cursors.get(visit.first)
            if not cursor or cursor.first > span.start:
                if cursor:
                    cursor.close()
                cursor = cursors[visit.first] = _Cursor(self._tables(visit, lane), visit.first)
            while span:
                try:
                    cursor.advance_to(span.start)
                except CorruptDataError:
                    if not self._skip:
                        raise
                    self._meter.count("skipped", len(span))
                    break
                here = range(span.start, min(span.stop, cursor.first + cursor.table.num_rows), span.step)
                span = span[len(here) :]
                if block := self._block(visit, cursor, here):
                    yield block

    def _block(self, visit: Visit, cursor: _Cursor, span: range) -> Columns:
        try:
            return self._selection.block(visit.entry, cursor.table, cursor.first, span)
        except ValueError as error:  # a value that the widened type or the filter cannot take
            raise ValueError(f"read_parquet: row group {visit.group} of {visit.entry.file.shown}: {error}") from None

    def _tables(self, visit: Visit, lane: Lane | None) -> Generator[pa.Table]:
        """The row group, through `lane` or else streamed."""
        rows = visit.footer.summary.group_rows[visit.group]
        try:
            if lane:
                yield from decode(
                    [lane] if lane.chunks else [], visit.group, rows, self._meter, self._whole_bytes, ahead=False
                )
                return
            with ExitStack() as stack:
                lanes = [self._stream(visit, part, stack) for part in split_into_lanes(visit.columns, thread_count())]
                yield from decode(lanes, visit.group, rows, self._meter, self._whole_bytes, ahead=True)
        except Exception as error:
            file, part = visit.entry.file, f"row group {visit.group}"
            if is_corruption(error):
                raise corruption(file, part, visit.chunks[0].extent[0], error) from None
            if isinstance(error, pa.ArrowNotImplementedError):
                raise ValueError(f"read_parquet: pyarrow cannot read {part} of {file.shown} ({error})") from None
            raise

    def _stream(self, visit: Visit, chunks: Sequence[Chunk], stack: ExitStack) -> Lane:
        ranges = [chunk.extent for chunk in chunks]
        share = self._ahead_bytes // 2 * sum(chunk.decoded_bytes for chunk in chunks) // visit.decoded_bytes
        opened = self._storage.open(visit.entry.file, ranges, self._meter, ahead_bytes=share, ramp=self._starts_small)
        handle, check = stack.enter_context(opened)
        buffer_bytes = max(16 << 10, min(_BUFFER_BYTES, (16 << 20) // len(visit.chunks)))
        return Lane(open_reader(handle, visit.footer.metadata, buffer_bytes), chunks, check)


def _ranges(visits: Sequence[Visit]) -> list[tuple[int, int]]:
    return [chunk.extent for visit in visits for chunk in visit.chunks]


def _request(task: list[Visit]) -> Request[list[Visit]]:
    # Arrow reads a local file itself.
    file = task[0].entry.file
    return Request(file, [] if is_local(file.url) else _ranges(task), task, sum(visit.decoded_bytes for visit in task))
