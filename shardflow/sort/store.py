"""Where the sort keeps batches: in memory while its budget lasts, and after that in files that have no name."""

import mmap
import os
import tempfile
import threading
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from itertools import islice
from typing import Any

import pyarrow as pa

from shardflow import arrow, wire
from shardflow.meter import Meter

Selection = Callable[[pa.RecordBatch], pa.RecordBatch]

_BYTES_PER_ARRAY = 300
_MIN_GAP_BYTES = 256 << 10
_MAX_PARTS = 1024  # of one write


class Held(ABC):
    """A batch that the sort keeps. Its memory or disk is given back when nothing refers to it."""

    __slots__ = ("nbytes", "rows")
    rows: int
    nbytes: int

    @abstractmethod
    def load(self) -> pa.RecordBatch: ...

    @abstractmethod
    def read(self, select: Selection) -> pa.RecordBatch:
        """`select(self.load())`, without reading what `select` does not touch."""


class Budget:
    """The bytes that may still be held in memory."""

    def __init__(self, nbytes: int) -> None:
        self._free = nbytes
        self._lock = threading.RLock()  # a garbage collection may give back while this thread takes

    def charge(self, nbytes: int) -> Charge | None:
        with self._lock:
            if nbytes > self._free:
                return None
            self._free -= nbytes
        return Charge(self, nbytes)

    def give_back(self, nbytes: int) -> None:
        with self._lock:
            self._free += nbytes


class Charge:
    """Bytes of a budget, until nothing refers to this."""

    def __init__(self, budget: Budget, nbytes: int) -> None:
        self._budget, self._nbytes = budget, nbytes

    def __del__(self) -> None:
        self._budget.give_back(self._nbytes)


class InMemory(Held):
    """Rows of a batch. Its `charge` stays on the budget for as long as any of its rows are held."""

    __slots__ = ("_batch", "_charge")

    def __init__(self, batch: pa.RecordBatch, nbytes: int, charge: Charge) -> None:
        self.rows, self.nbytes = len(batch), nbytes
        self._batch, self._charge = batch, charge

    def load(self) -> pa.RecordBatch:
        return self._batch

    def read(self, select: Selection) -> pa.RecordBatch:
        return select(self._batch)


class Deferred(Held):
    """A batch that `make` gives. Reading it whole keeps nothing; it is made for good once only a part is read."""

    __slots__ = ("_kept", "_lock", "_make", "_shelf")

    def __init__(self, make: Callable[[], pa.RecordBatch], rows: int, nbytes: int, shelf: Shelf) -> None:
        self.rows, self.nbytes = rows, nbytes
        self._make, self._shelf = make, shelf
        self._kept: Held | None = None
        self._lock = threading.Lock()

    def load(self) -> pa.RecordBatch:
        return self._make()

    def read(self, select: Selection) -> pa.RecordBatch:
        with self._lock:
            if self._kept is None:
                self._kept = self._shelf.keep(self._make())
                self._make = self._kept.load
        return self._kept.read(select)


class Turnover:
    """Arrow's pool keeps freed pages for a while, which for a sort that spills adds up to more than a small limit."""

    def __init__(self, release_every: int) -> None:
        self._release_every, self._nbytes = release_every, 0

    def add(self, nbytes: int) -> None:
        self._nbytes += nbytes
        if self._nbytes > self._release_every:
            self._nbytes = 0
            pa.default_memory_pool().release_unused()


class OpenFile:
    """A descriptor that is closed when nothing refers to it."""

    def __init__(self, descriptor: int, turnover: Turnover | None = None) -> None:
        self.descriptor, self._turnover = descriptor, turnover
        weakref.finalize(self, os.close, descriptor)

    def write(self, parts: list[Any], offset: int) -> None:
        if self._turnover:
            self._turnover.add(sum(map(len, parts)))
        waiting = deque(parts)
        while waiting:
            count = os.pwritev(self.descriptor, list(islice(waiting, _MAX_PARTS)), offset)
            offset += count
            while waiting and count >= len(waiting[0]):
                count -= len(waiting.popleft())
            if count:
                waiting[0] = memoryview(waiting[0])[count:]

    def read(self, offset: int, size: int) -> memoryview:
        if self._turnover:
            self._turnover.add(size)
        buffer, done = wire.allocate(size), 0
        while done < size:
            if not (count := os.preadv(self.descriptor, [buffer[done:]], offset + done)):
                raise OSError(f"a file of global_sort ends at byte {offset + done}, before its data does")
            done += count
        return buffer


class OnDisk(Held):
    """An Arrow IPC stream of one batch, `nbytes` long, at `offset` in a file."""

    __slots__ = ("__weakref__", "_file", "_offset")

    def __init__(self, file: OpenFile, offset: int, nbytes: int, rows: int) -> None:
        self.rows, self.nbytes = rows, nbytes
        self._file, self._offset = file, offset

    def load(self) -> pa.RecordBatch:
        return _parse(self._file.read(self._offset, self.nbytes))

    def read(self, select: Selection) -> pa.RecordBatch:
        # Mapped pages count as the process's memory, so the selection is copied out and the mapping let go.
        skip = self._offset % mmap.ALLOCATIONGRANULARITY
        mapped = mmap.mmap(self._file.descriptor, skip + self.nbytes, offset=self._offset - skip, prot=mmap.PROT_READ)
        return _parse(serialize(select(_parse(memoryview(mapped)[skip:]))))  # unlike a join, it copies dictionaries


class Shelf:
    """Batches that go out of use together. They share a scratch file, which goes with the last of them."""

    def __init__(self, budget: Budget, folder: str, meter: Meter, turnover: Turnover) -> None:
        self._budget, self._turnover, self._folder, self._meter = budget, turnover, folder, meter
        self._file: OpenFile | None = None
        self._end = 0
        self._gaps: deque[range] = deque()
        self._lock = threading.Lock()

    def keep(self, batch: pa.RecordBatch) -> Held:
        nbytes = batch.nbytes
        charge = self.charge(nbytes, batch.num_columns)
        return InMemory(batch, nbytes, charge) if charge else self.spill(batch)

    def charge(self, nbytes: int, arrays: int) -> Charge | None:
        """Room in memory for so many bytes in so many arrays, if there is any."""
        return self._budget.charge(nbytes + _BYTES_PER_ARRAY * arrays)

    def spill(self, batch: pa.RecordBatch) -> Held:
        try:
            return self._write(batch)
        except OSError as error:
            raise OSError(
                error.errno,
                f"global_sort cannot spill to its scratch folder {self._folder!r} ({error.strerror}); it needs room "
                "for twice this rank's records. Free some, give `scratch` another folder or raise `memory_limit`",
            ) from error

    def _write(self, batch: pa.RecordBatch) -> Held:
        parts = arrow.ipc_parts(pa.Table.from_batches([batch]))
        nbytes = sum(map(len, parts))
        with self._lock:
            if self._file is None:
                with tempfile.TemporaryFile(dir=self._folder, prefix="shardflow-sort-") as file:
                    self._file = OpenFile(os.dup(file.fileno()), self._turnover)
            space = self._claim(aligned(nbytes))
        self._file.write(parts, space.start)
        self._meter.count("bytes_spilled", nbytes)
        held = OnDisk(self._file, space.start, nbytes, len(batch))
        if len(space) >= _MIN_GAP_BYTES:
            weakref.finalize(held, self._gaps.append, space)
        return held

    def _claim(self, nbytes: int) -> range:
        """Space that a large batch has left, if there is any: writing over cached pages costs less than new ones do."""
        while self._gaps and len(self._gaps[0]) < min(nbytes, _MIN_GAP_BYTES):
            self._gaps.popleft()
        if self._gaps and len(gap := self._gaps[0]) >= nbytes:
            self._gaps[0] = gap[nbytes:]
            return gap[:nbytes]
        self._gaps.rotate(-1)
        self._end += nbytes
        return range(self._end - nbytes, self._end)


def serialize(batch: pa.RecordBatch) -> pa.Buffer:
    return arrow.to_ipc(pa.Table.from_batches([batch]))


def aligned(nbytes: int) -> int:
    return nbytes + -nbytes % 64


def _parse(data: memoryview | pa.Buffer) -> pa.RecordBatch:
    return pa.ipc.open_stream(pa.py_buffer(data)).read_next_batch()
