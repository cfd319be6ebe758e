"""What readers and writers ask of storage, wherever the files lie."""

import asyncio
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyarrow as pa

from shardflow.meter import Meter
from shardflow.storage import local, remote
from shardflow.storage.ahead import MAX_REQUESTS, Backlog, Pending, Ramp, Turn
from shardflow.storage.cache import Cache, CacheArgument
from shardflow.storage.connections import connect, store_of
from shardflow.storage.download import download
from shardflow.storage.file import ByteRange, StoredFile
from shardflow.storage.listing import list_files
from shardflow.storage.ranged import Held, RangedFile, Streamed
from shardflow.storage.urls import is_local, redact
from shardflow.threads import cpu_pool


@dataclass(frozen=True)
class Request[Tag]:
    """Ranges of one file, with whatever the caller needs to make sense of them."""

    file: StoredFile
    ranges: Sequence[ByteRange]
    tag: Tag
    result_bytes: int = 0
    """The memory that the work on it will hold, where that is more than the ranges."""
    room: int = 0
    """Spare bytes for the caller, at the front of the buffer of a request that has one range."""


type Work[Tag, Result] = Callable[[Request[Tag], list[memoryview]], Result]


class Storage:
    """Access to files under one set of fsspec options. It can be pickled, and it works after a fork.

    Every byte read belongs to the version of the file that was listed, or `FileChangedError` is raised. Network
    faults are retried, and end in `StorageError`. No error or repr holds a secret.
    """

    def __init__(self, options: Mapping[str, Any] | None = None, cache: CacheArgument = None) -> None:
        if not isinstance(options, Mapping | None):
            raise TypeError(f"`storage_options` must be a dict of fsspec options, not {type(options).__name__}")
        self._options = dict(options or {})
        self._cache = cache if isinstance(cache, Cache | None) else Cache(cache)
        self._remotes: dict[tuple[int, str], remote.Remote] = {}
        self._first_seen: dict[StoredFile, StoredFile] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Storage, (self._options, self._cache)

    def _remote(self, url: str) -> remote.Remote:
        key = (os.getpid(), store_of(url))
        if key not in self._remotes:
            self._remotes[key] = connect(url, self._options)
        return self._remotes[key]

    def find(self, paths: Sequence[str], ignore: Callable[[str], bool] = lambda _: False) -> list[StoredFile]:
        """The files of checked `paths`, now. `ignore` picks, by URL, the files of a folder that are not data."""
        return list_files(paths, self._remote, ignore)

    def stat(self, url: str) -> StoredFile:
        """One file, now. Its name is never taken for a pattern."""
        file = local.stat_file(url) if is_local(url) else remote.wait(self._remote(url).stat(url))
        if not file:
            raise IsADirectoryError(f"{redact(url)} is a folder: give a file")
        return file

    def read(self, file: StoredFile, start: int, stop: int, meter: Meter) -> memoryview:
        """Bytes `start` to `stop`, which must lie within the file."""
        return self.read_ranges(file, [(start, stop)], meter)[0]

    def read_ranges(
        self, file: StoredFile, ranges: Sequence[ByteRange], meter: Meter, room: int = 0
    ) -> list[memoryview]:
        if not ranges:
            return []
        if not is_local(file.url):
            return remote.wait(self._download(self._remote(file.url), file, ranges, meter, room))
        with meter.timed("fetch"):
            buffers = local.read_ranges(file, ranges, room)
        meter.count("bytes_fetched", sum(stop - start for start, stop in ranges))
        return buffers

    async def _download(
        self, store: remote.Remote, file: StoredFile, ranges: Sequence[ByteRange], meter: Meter, room: int = 0
    ) -> list[memoryview]:
        if not file.version:  # it comes from a moved index: hold it to the version that is there at the first read
            if file not in self._first_seen:
                now = await store.stat(file.url)
                self._first_seen.setdefault(file, file._replace(version=now.version if now else ""))
            file = self._first_seen[file]
        return await download(store, self._cache, file, ranges, meter, room)

    def map_fetched[Tag, Result](
        self,
        work: Work[Tag, Result],
        requests: Iterable[Request[Tag]],
        meter: Meter,
        ahead_bytes: int,
        ramp: Ramp | None = None,
    ) -> Generator[Result]:
        """`work(request, the bytes of its ranges)` for each request, in order, with later ones under way.

        `work` runs in the CPU pool once the bytes are there, or on this thread where `ramp` reads nothing ahead. What
        is under way or waiting weighs at most `ahead_bytes`, plus one request. Closing the iterator stops downloads.
        """
        backlog: Backlog[Result] = Backlog(ahead_bytes)
        ramp, drawn = ramp or Ramp(MAX_REQUESTS), 0
        try:
            for request in requests:
                local_file = is_local(request.file.url)
                if local_file and not (ramp.local_requests or backlog):
                    yield self._read_and_work(work, request, meter)
                    continue
                backlog.append(self._start(work, request, meter))
                drawn += 1
                while backlog and (
                    len(backlog) >= (ramp.local_requests if local_file else ramp.requests)
                    or backlog.is_full
                    or (drawn > 1 and backlog.first.is_done())  # drawing may itself wait for the store
                ):
                    drawn = 0
                    yield backlog.first.result()
                    backlog.drop_first()
                    ramp.grow()
            while backlog:
                yield backlog.first.result()
                backlog.drop_first()
        finally:
            backlog.cancel()

    def _read_and_work[Tag, Result](self, work: Work[Tag, Result], request: Request[Tag], meter: Meter) -> Result:
        return work(request, self.read_ranges(request.file, request.ranges, meter, request.room))

    def _start[Tag, Result](self, work: Work[Tag, Result], request: Request[Tag], meter: Meter) -> Pending[Result]:
        file, ranges, pool = request.file, request.ranges, cpu_pool()
        nbytes = sum(stop - start for start, stop in ranges)
        growth = max(0, request.result_bytes - nbytes)
        if is_local(file.url) or not ranges:
            return Pending(nbytes + growth, pool.submit(self._read_and_work, work, request, meter))
        store, turn = self._remote(file.url), Turn(growth) if growth else None

        async def fetch() -> Future[Result]:
            buffers = await self._download(store, file, ranges, meter, request.room)
            if turn:
                await asyncio.wrap_future(turn.given)
            return pool.submit(work, request, buffers)

        return Pending(nbytes, fetching=remote.start(fetch()), turn=turn)

    def stream(
        self, file: StoredFile, meter: Meter, ahead_bytes: int, start: int = 0, chunk_bytes: int = 4 << 20
    ) -> Generator[memoryview]:
        """The file from `start` to its end, in chunks."""
        starts = range(start, file.size, chunk_bytes)
        requests = (Request(file, [(first, min(first + chunk_bytes, file.size))], None) for first in starts)
        return self.map_fetched(lambda _, buffers: buffers[0], requests, meter, ahead_bytes, Ramp())

    @contextmanager
    def open(
        self,
        file: StoredFile,
        ranges: Sequence[ByteRange],
        meter: Meter,
        *,
        held: Sequence[memoryview] = (),
        ahead_bytes: int = 0,
        ramp: bool = False,
    ) -> Iterator[tuple[pa.NativeFile, Callable[[], None]]]:
        """The file for Arrow to read `ranges` of, each front to back, and a check to call before trusting what it read.

        A remote file is served from `held`, the bytes of the ranges, or else streamed within `ahead_bytes`.
        Arrow must not read it from its own threads, which can hang the interpreter's exit.
        """
        total = sum(stop - start for start, stop in ranges)
        if is_local(file.url):
            with local.open_file(file) as handle:
                meter.count("bytes_fetched", total)
                yield handle, partial(local.check_unchanged, file, handle.fileno())
            return
        store = self._remote(file.url)

        def fetch(piece: ByteRange) -> Future[list[memoryview]]:
            return remote.start(self._download(store, file, [piece], meter))

        parts: list[Held | Streamed]
        if held:
            parts = [Held(start, data) for (start, _), data in zip(ranges, held, strict=True)]
        else:
            parts = [
                Streamed(fetch, (start, stop), ahead_bytes * (stop - start) // total, ramp) for start, stop in ranges
            ]
        ranged = RangedFile(file.size, parts, lambda start, stop: self.read(file, start, stop, meter))

        def check() -> None:
            if ranged.error:
                raise ranged.error from None

        with closing(ranged):
            yield pa.PythonFile(ranged, "r"), check

    @contextmanager
    def create(self, url: str) -> Iterator[pa.NativeFile]:
        """A file to write, which appears only if the block ends well. A remote one is held in memory until then."""
        if is_local(url):
            with local.created(url) as handle:
                yield handle
        else:
            buffer = pa.BufferOutputStream()
            yield buffer
            remote.wait(self._remote(url).put(url, memoryview(buffer.getvalue())))

    def entries(self, folder: str) -> list[str]:
        """The URLs of all that is directly inside `folder`, sorted. For a file it raises NotADirectoryError."""
        if is_local(folder):
            return [os.path.join(folder, name) for name in sorted(os.listdir(folder))]
        return sorted(remote.wait(self._remote(folder).entries(folder)))

    def tree(self, folder: str) -> list[str]:
        """Every file below `folder`, hidden ones too, as relative paths."""
        return local.tree(folder) if is_local(folder) else remote.wait(self._remote(folder).tree(folder))

    def move(self, folder: str, renames: Mapping[str, str]) -> None:
        """Give files below `folder` new names."""
        moves = [(f"{folder}/{old}", f"{folder}/{new}") for old, new in renames.items()]
        if is_local(folder):
            for old, new in moves:
                os.replace(old, new)
            local.remove(folder, list(renames))
        else:
            remote.wait(self._remote(folder).move(moves))

    def remove(self, folder: str, names: Sequence[str]) -> None:
        if is_local(folder):
            local.remove(folder, names)
        else:
            remote.wait(self._remote(folder).remove([f"{folder}/{name}" for name in names]))
