"""Some ranges of a remote file as a file object, for a library that wants to seek and read."""

from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future

from shardflow.storage.file import ByteRange

_SMALLEST_PIECE = 128 << 10
_LARGEST_PIECE = 4 << 20


class Held:
    """A range whose bytes are all here."""

    def __init__(self, start: int, data: memoryview) -> None:
        self.start = start
        self._data = data

    def read(self, start: int, stop: int) -> memoryview:
        return self._data[start - self.start : stop - self.start]

    def close(self) -> None:
        pass


class Streamed:
    """A range that is read once from front to back, and fetched in pieces up to `ahead_bytes` ahead of that."""

    def __init__(
        self, fetch: Callable[[ByteRange], Future[list[memoryview]]], extent: ByteRange, ahead_bytes: int, ramp: bool
    ) -> None:
        self.start, self._stop = extent
        self._fetch = fetch
        self._piece_bytes = min(max(ahead_bytes // 16, _SMALLEST_PIECE), _LARGEST_PIECE)
        self._most = max(2, ahead_bytes // self._piece_bytes)
        self._depth = 2 if ramp else self._most
        self._requested = self.start
        self._pieces: deque[tuple[int, int, Future[list[memoryview]]]] = deque()
        self._top_up()

    def _top_up(self) -> None:
        while len(self._pieces) < self._depth and self._requested < self._stop:
            piece = (self._requested, min(self._requested + self._piece_bytes, self._stop))
            self._pieces.append((*piece, self._fetch(piece)))
            self._requested = piece[1]

    def read(self, start: int, stop: int) -> memoryview:
        parts = []
        while self._pieces and self._pieces[0][0] <= start < stop:
            first, end, future = self._pieces[0]
            parts.append(future.result()[0][start - first : stop - first])
            start += len(parts[-1])
            if start >= end:
                self._pieces.popleft()
                self._depth = min(self._depth + 1, self._most)
                self._top_up()
        return parts[0] if len(parts) == 1 else memoryview(b"".join(parts))

    def close(self) -> None:
        self._stop = self._requested
        for *_, future in list(self._pieces):
            future.cancel()


class RangedFile:
    """Serves reads from `parts` without copying, and any others from `fetch`.

    A native caller may wrap an exception beyond recognition, so the one that a read raised is kept in `error`.
    """

    closed = False
    error: BaseException | None = None

    def __init__(self, size: int, parts: Sequence[Held | Streamed], fetch: Callable[[int, int], memoryview]) -> None:
        self._size = size
        self._parts = sorted(parts, key=lambda part: part.start)
        self._starts = [part.start for part in self._parts]
        self._fetch = fetch
        self._position = 0

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def tell(self) -> int:
        return self._position

    def read(self, nbytes: int) -> memoryview:
        start, stop = self._position, min(self._position + nbytes, self._size)
        at = bisect_right(self._starts, start) - 1
        try:
            data = self._parts[at].read(start, stop) if at >= 0 else memoryview(b"")
            if start + len(data) < stop:
                data = memoryview(b"".join([data, self._fetch(start + len(data), stop)]))
        except BaseException as error:
            self.error = error
            raise
        self._position += len(data)
        return data

    def close(self) -> None:
        self.closed = True
        for part in self._parts:
            part.close()
