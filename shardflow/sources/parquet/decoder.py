"""Decoding one row group from its start, in tables of bounded size."""

from collections.abc import Callable, Generator, Iterator, Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from shardflow.meter import Meter
from shardflow.sources.parquet.chunks import Chunk
from shardflow.threads import cpu_pool

WHOLE_BYTES = 48 << 20
"""A row group that decodes to no more than this is decoded at one go."""

_STEP_BYTES = 8 << 20
_CAUTIOUS_GROWTH = 16


class Lane(NamedTuple):
    """A reader of some of a row group's columns, and the check that its bytes were good."""

    reader: pq.ParquetReader
    chunks: Sequence[Chunk]
    check: Callable[[], None]


def split_into_lanes(columns: Sequence[Sequence[Chunk]], count: int) -> list[list[Chunk]]:
    """The columns' chunks in at most `count` lists of about equal work."""
    lanes: list[list[Chunk]] = [[] for _ in range(min(count, len(columns)))]
    loads = [0] * len(lanes)
    for load, chunks in sorted(
        ((sum(chunk.decoded_bytes for chunk in chunks), chunks) for chunks in columns), reverse=True
    ):
        lightest = loads.index(min(loads))
        lanes[lightest] += chunks
        loads[lightest] += load
    return [sorted(lane) for lane in lanes]


def decode(
    lanes: Sequence[Lane], group: int, rows: int, meter: Meter, whole_bytes: int, ahead: bool
) -> Generator[pa.Table]:
    """The row group's rows. Where the tables end depends on the file, the columns and `whole_bytes` alone.

    With `ahead` the lanes run side by side in the CPU pool, one table ahead of the caller.
    """
    chunks = [chunk for lane in lanes for chunk in lane.chunks]
    expected, most = sum(chunk.decoded_bytes for chunk in chunks), sum(chunk.most_bytes for chunk in chunks)
    step_bytes = min(_STEP_BYTES, whole_bytes // 3)
    step = rows if most <= whole_bytes else max(1, min(step_bytes * rows // expected, whole_bytes * rows // most))
    readers = [_Steps(lane, group, meter) for lane in lanes]

    def begin(count: int) -> list:
        return [cpu_pool().submit(reader.read, count) for reader in readers] if ahead and count else []

    done, futures = 0, begin(step)
    try:
        while done < rows:
            count = min(step, rows - done)
            parts = [future.result() for future in futures] or [reader.read(count) for reader in readers]
            done += count
            if done < rows:
                nbytes = sum(part.get_total_buffer_size() for part in parts)
                step = max(1, min(count * _CAUTIOUS_GROWTH, step_bytes * count // max(1, nbytes)))
            futures = begin(min(step, rows - done))
            yield _side_by_side(parts, count)
    finally:
        for future in futures:
            future.cancel()


class _Steps:
    def __init__(self, lane: Lane, group: int, meter: Meter) -> None:
        self._lane = lane
        self._group = group
        self._meter = meter
        self._batches: Iterator[pa.RecordBatch] | None = None

    def read(self, count: int) -> pa.Table:
        reader, chunks, check = self._lane
        batches, missing = [], count
        with self._meter.timed("read_parquet"):
            try:
                # The batch size may change between batches. One comes in several parts if a column passes 2 GiB.
                reader.set_batch_size(count)
                if not self._batches:
                    leaves = [chunk.leaf for chunk in chunks]
                    self._batches = reader.iter_batches(count, [self._group], leaves, use_threads=False)
                while missing > 0 and (batch := next(self._batches, None)):
                    batches.append(batch)
                    missing -= batch.num_rows
            finally:
                check()
        if missing:
            raise pa.ArrowInvalid("its columns do not hold as many rows as the footer says")
        return pa.Table.from_batches(batches)


def _side_by_side(parts: Sequence[pa.Table], rows: int) -> pa.Table:
    if len(parts) == 1:
        return parts[0]
    if not parts:
        return pa.table({"": pa.nulls(rows)}).select([])
    columns = [column for part in parts for column in part.columns]
    return pa.Table.from_arrays(columns, schema=pa.schema(field for part in parts for field in part.schema))
