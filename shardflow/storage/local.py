"""The local file system, without fsspec: its listings are slow, pass over links and round times off."""

import glob
import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from uuid import uuid4

import pyarrow as pa

from shardflow.storage.file import ByteRange, StoredFile
from shardflow.storage.urls import is_hidden
from shardflow.wire import allocate


def stat_file(path: str, root: str = "") -> StoredFile:
    return _stored(path, os.stat(path), root)


def _stored(path: str, status: os.stat_result, root: str) -> StoredFile:
    if not stat.S_ISREG(status.st_mode):
        raise OSError(f"{path} is not a regular file: shardflow reads files at offsets, so save it to one first")
    return StoredFile(path, status.st_size, f"{status.st_mtime_ns}:{status.st_ctime_ns}", root=root)


def find(path: str) -> list[StoredFile]:
    """The visible files that a file name, folder or glob stands for. A name that exists is never a pattern."""
    if os.path.isdir(path):
        return list(_walk(path, path))
    if os.path.exists(path):
        return [stat_file(path)]
    root, pattern = split_at_folder(path)
    found: dict[str, StoredFile] = {}
    for name in glob.glob(pattern, root_dir=root, recursive=True):
        match = os.path.join(root, name)
        if not is_hidden(name):
            files = _walk(match, root) if os.path.isdir(match) else [stat_file(match, root)]
            found.update((file.url, file) for file in files)
    return list(found.values())


def split_at_folder(path: str) -> tuple[str, str]:
    """The deepest folder of `path` that exists, whose name is no pattern whatever it holds, and the rest."""
    folder = os.path.dirname(path)
    while not os.path.isdir(folder):
        folder = os.path.dirname(folder)
    return folder, path[len(folder) :].lstrip("/")


def _walk(folder: str, root: str) -> Iterator[StoredFile]:
    with os.scandir(folder) as entries:
        visible = [entry for entry in entries if not is_hidden(entry.name)]
    for entry in visible:
        if entry.is_dir():
            yield from _walk(entry.path, root)
        else:
            yield _stored(entry.path, entry.stat(), root)


def open_file(file: StoredFile) -> pa.NativeFile:
    try:
        return pa.OSFile(os.fsencode(file.url))
    except FileNotFoundError:
        raise file.changed("is gone") from None


def check_unchanged(file: StoredFile, descriptor: int) -> None:
    """Call it after reading, so that no changed bytes get out."""
    status = os.fstat(descriptor)
    if status.st_size != file.size:
        raise file.changed(f"has {status.st_size} bytes, not {file.size}") from None
    # The change time is left out: a chmod or a new hard link moves it too.
    if file.version and not file.version.startswith(f"{status.st_mtime_ns}:"):
        raise file.changed() from None


def read_ranges(file: StoredFile, ranges: Sequence[ByteRange], room: int) -> list[memoryview]:
    buffers = [allocate(room + stop - start) for start, stop in ranges]
    with open_file(file) as handle:
        for (start, stop), buffer in zip(ranges, buffers, strict=True):
            handle.seek(start)
            if handle.readinto(buffer[room:]) != stop - start:
                raise file.changed(f"ends before byte {stop}")
        check_unchanged(file, handle.fileno())
    return buffers


@contextmanager
def created(path: str) -> Iterator[pa.NativeFile]:
    folder, name = os.path.split(path)
    os.makedirs(folder, exist_ok=True)
    partial = os.path.join(folder, f".{name[:64]}.{uuid4().hex}")
    try:
        with pa.OSFile(os.fsencode(partial), "wb") as handle:
            yield handle
        os.replace(partial, path)
    finally:
        with suppress(FileNotFoundError):
            os.remove(partial)


def tree(folder: str) -> list[str]:
    """Every file and link below `folder`, hidden ones too, as relative paths. Empty folders end in a slash."""
    if os.path.isfile(folder):
        raise NotADirectoryError(f"{folder} is a file: give a folder")
    names = []
    for parent, folders, files in os.walk(folder):
        prefix = os.path.join(parent, "")[len(folder) + 1 :]
        links = [name for name in folders if os.path.islink(os.path.join(parent, name))]
        names += [prefix + name for name in files + links] if folders or files else [prefix]
    return list(filter(None, names))


def remove(folder: str, names: Sequence[str]) -> None:
    """Remove these files, and the folders below `folder` that they leave empty."""
    for name in (name for name in names if not name.endswith("/")):
        with suppress(FileNotFoundError):
            os.remove(os.path.join(folder, name))
    for parent in sorted({os.path.dirname(name) for name in names}, reverse=True):
        with suppress(OSError):
            while parent:
                os.rmdir(os.path.join(folder, parent))
                parent = os.path.dirname(parent)
