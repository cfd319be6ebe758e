"""Byte ranges of a remote file as few, parallel requests, through the cache."""

import asyncio
import math
from bisect import bisect_right
from collections.abc import Coroutine, Iterable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

from shardflow.meter import Meter
from shardflow.storage.cache import Cache
from shardflow.storage.file import ByteRange, StoredFile
from shardflow.storage.remote import CONNECTIONS, Remote
from shardflow.wire import allocate

# Long ranges are fetched side by side, in pieces. Small ones fill the same memory sooner, but each is a request.
_PIECE_BYTES = 4 << 20
_WASTE = 0.04
_SMALL_GAP = 64 << 10


def coalesce(ranges: Iterable[ByteRange]) -> list[ByteRange]:
    """Sorted, disjoint ranges that cover `ranges`.

    The smallest gaps are bridged while that adds under 4% to the bytes. Small gaps are bridged beyond that only
    while there are more ranges than connections.
    """
    runs: list[ByteRange] = []
    for start, stop in sorted(ranges):
        if runs and start <= runs[-1][1]:
            runs[-1] = (runs[-1][0], max(stop, runs[-1][1]))
        elif start < stop:
            runs.append((start, stop))
    spare = _WASTE * sum(stop - start for start, stop in runs)
    gaps = sorted(((after[0] - before[1], i) for i, (before, after) in enumerate(pairwise(runs), 1)), reverse=True)
    while gaps and (gaps[-1][0] <= spare or (len(gaps) >= CONNECTIONS and gaps[-1][0] <= _SMALL_GAP)):
        spare -= gaps.pop()[0]
    cuts = [0, *sorted(i for _, i in gaps), len(runs)]
    return [(runs[first][0], runs[end - 1][1]) for first, end in pairwise(cuts) if runs]


async def download(
    remote: Remote, cache: Cache | None, file: StoredFile, ranges: Sequence[ByteRange], meter: Meter, room: int
) -> list[memoryview]:
    if not file.version:  # with nothing to tell one write from the next, a cached range might be stale
        cache = None

    async def fetch_piece(start: int, piece: memoryview) -> None:
        await remote.fill(file, start, piece, partial(meter.count, "bytes_fetched"))
        if cache:
            await asyncio.to_thread(cache.save, file, start, piece)

    async def fetch_run(start: int, buffer: memoryview) -> None:
        missing = await asyncio.to_thread(cache.load, file, start, buffer) if cache else [(start, start + len(buffer))]
        pieces = [piece for gap in missing for piece in _split(*gap, _PIECE_BYTES)] if remote.serves_ranges else missing
        await _all(fetch_piece(begin, buffer[begin - start : end - start]) for begin, end in pieces)

    runs = coalesce(ranges)
    starts, buffers = [start for start, _ in runs], [allocate(room + stop - start) for start, stop in runs]
    with meter.timed("fetch"):
        await _all(map(fetch_run, starts, [buffer[room:] for buffer in buffers], strict=True))

    def view(start: int, stop: int) -> memoryview:
        run = bisect_right(starts, start) - 1
        return buffers[run][start - starts[run] : room + stop - starts[run]] if start < stop else memoryview(b"")

    return [view(start, stop) for start, stop in ranges]


def _split(start: int, stop: int, size: int) -> Iterable[ByteRange]:
    """Equal pieces of about `size`: a range that is only a little longer is not worth another request."""
    count = max(1, math.ceil((stop - start) / size - 0.25))
    return pairwise(start + (stop - start) * i // count for i in range(count + 1))


async def _all(coroutines: Iterable[Coroutine[Any, Any, None]]) -> None:
    """Run them side by side. The first error cancels the rest."""
    tasks = list(map(asyncio.create_task, coroutines))
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
