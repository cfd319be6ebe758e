"""A folder of fetched byte ranges, shared by the processes of a host."""

import fcntl
import hashlib
import os
import re
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from uuid import uuid4

from shardflow.storage.file import ByteRange, StoredFile

_LAYOUT = "shardflow-ranges-v1"
_ENTRY = re.compile(r"(\d+)-(\d+)")
_DISK_BLOCK = 4096
# Evicting takes a scan of the folder, so it makes room for more than one entry.
_FULL_AFTER_EVICTION = 0.9
_thread_locks: dict[int, threading.Lock] = {}


@dataclass(frozen=True)
class Cache:
    """Keeps what was fetched from a store in `folder`, up to `max_bytes` (by default half the space free for it).

    The least recently used ranges go first. An entry appears only once it is whole, so killing a process is safe,
    and a file that was written again is fetched again. Local files are not cached.
    """

    folder: str | os.PathLike[str]
    max_bytes: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.folder, str | os.PathLike) or "://" in os.fspath(self.folder):
            raise TypeError("`cache` must be a local folder, or Cache(folder, max_bytes)")
        if self.max_bytes is not None and not (isinstance(self.max_bytes, int | float) and self.max_bytes > 0):
            raise ValueError(f"a cache's max_bytes must be a positive number of bytes, not {self.max_bytes!r}")
        object.__setattr__(self, "folder", os.path.abspath(os.path.expanduser(self.folder)))

    def load(self, file: StoredFile, start: int, buffer: memoryview) -> list[ByteRange]:
        """Fill `buffer` with what is held of the file's bytes from `start` on. Returns the ranges still missing."""
        folder, stop = self._folder_of(file), start + len(buffer)
        missing, reached = [], start
        for first, last in _entries(folder):
            begin, end = max(first, reached), min(last, stop)
            if begin < end and _read(folder / f"{first}-{last}", begin - first, buffer[begin - start : end - start]):
                missing.append((reached, begin))
                reached = end
        return [(begin, end) for begin, end in [*missing, (reached, stop)] if begin < end]

    def save(self, file: StoredFile, start: int, data: memoryview) -> None:
        folder = self._folder_of(file)
        partial = folder / f"partial-{uuid4().hex}"
        self._root.mkdir(mode=0o700, parents=True, exist_ok=True)
        with self._ledger() as ledger:
            if not self._reserve(ledger, _on_disk(len(data))):
                return
            folder.mkdir(exist_ok=True)
            # At its full size from the start, it is counted, and in time evicted, even if this process is killed.
            with partial.open("wb") as handle:
                handle.truncate(len(data))
        try:
            with partial.open("r+b") as handle:
                handle.write(data)
            partial.rename(folder / f"{start}-{start + len(data)}")
        except OSError:  # evicted meanwhile, or the disk is full: the epoch has its bytes either way
            partial.unlink(missing_ok=True)

    @property
    def _root(self) -> Path:
        return Path(self.folder, _LAYOUT)

    def _folder_of(self, file: StoredFile) -> Path:
        identity = f"{file.url}\0{file.size}\0{file.version}"
        return self._root / hashlib.sha256(os.fsencode(identity)).hexdigest()[:32]

    @contextmanager
    def _ledger(self) -> Iterator[int]:
        """The locked file that holds the total size. A POSIX lock dies with its process and passes to no child."""
        with _thread_locks.setdefault(os.getpid(), threading.Lock()):
            ledger = os.open(self._root / "ledger", os.O_RDWR | os.O_CREAT, 0o600)
            try:
                fcntl.lockf(ledger, fcntl.LOCK_EX)
                yield ledger
            finally:
                os.close(ledger)

    def _reserve(self, ledger: int, nbytes: int) -> bool:
        used = int.from_bytes(os.pread(ledger, 8, 0), "little")
        limit = self.max_bytes or (shutil.disk_usage(self._root).free + used) // 2
        if nbytes > limit:
            return False
        if used + nbytes > limit:
            used = self._evict(int(limit * _FULL_AFTER_EVICTION) - nbytes)
        os.pwrite(ledger, (used + nbytes).to_bytes(8, "little"), 0)
        return True

    def _evict(self, target: int) -> int:
        """Remove the oldest entries until at most `target` bytes are left. Returns the bytes left."""
        entries = {}
        for path in self._root.glob("*/*"):
            with suppress(FileNotFoundError):
                status = path.stat()
                entries[path] = (status.st_mtime_ns, _on_disk(status.st_size))
        used = sum(size for _, size in entries.values())
        for path in sorted(entries, key=entries.__getitem__):
            if used <= target:
                break
            with suppress(OSError):
                path.unlink()
                used -= entries[path][1]
                path.parent.rmdir()
        return used


type CacheArgument = Cache | str | os.PathLike[str] | None


def _on_disk(nbytes: int) -> int:
    return nbytes + -nbytes % _DISK_BLOCK


def _entries(folder: Path) -> list[ByteRange]:
    try:
        names = os.listdir(folder)
    except FileNotFoundError:
        return []
    return sorted((int(entry[1]), int(entry[2])) for entry in map(_ENTRY.fullmatch, names) if entry)


def _read(path: Path, offset: int, buffer: memoryview) -> bool:
    try:
        with path.open("rb") as handle:
            os.utime(handle.fileno())
            handle.seek(offset)
            return handle.readinto(buffer) == len(buffer)
    except FileNotFoundError:  # evicted since the listing
        return False
