"""A stored file as an ordinary binary file object, for readers that mostly go from front to back."""

import io
from collections.abc import Generator
from typing import Any

from shardflow.meter import Meter
from shardflow.storage.file import StoredFile
from shardflow.storage.storage import Storage
from shardflow.storage.urls import is_local

_AHEAD_BYTES = 32 << 20
_CHUNK_BYTES = 1 << 20


def open_sequential(storage: Storage, file: StoredFile) -> io.BufferedReader:
    return io.BufferedReader(io.FileIO(file.url) if is_local(file.url) else _Downloaded(storage, file), 64 << 10)


class _Downloaded(io.RawIOBase):
    """Reads ahead of its position. A seek that leaves the chunk at hand starts that anew."""

    def __init__(self, storage: Storage, file: StoredFile) -> None:
        self._storage, self._file, self.name = storage, file, file.shown
        self._chunks: Generator[memoryview] | None = None
        self._chunk, self._start, self._position = memoryview(b""), 0, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        position = offset + (0, self._position, self._file.size)[whence]
        if position < 0:
            raise OSError(f"cannot seek to offset {position} of {self.name}")
        if not self._start <= position <= self._start + len(self._chunk):
            self._stop()
            self._chunk, self._start = memoryview(b""), position
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        if self._position == self._start + len(self._chunk) and self._position < self._file.size:
            # Held only while it works: after a fault, the next read must try again and not find the file ended.
            chunks, self._chunks = self._chunks, None
            chunks = chunks or self._storage.stream(self._file, Meter(), _AHEAD_BYTES, self._position, _CHUNK_BYTES)
            self._chunk, self._start, self._chunks = next(chunks), self._position, chunks
        data = self._chunk[self._position - self._start :][: len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def _stop(self) -> None:
        if self._chunks:
            self._chunks.close()
        self._chunks = None

    def close(self) -> None:
        self._stop()
        super().close()
