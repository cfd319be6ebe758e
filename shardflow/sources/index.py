"""The index of a data set: one file that spares readers the listing and each file's metadata, and pins the files.

A preamble holds the format's version and a checksum. The rest is an Arrow IPC file with a row for each data file: its
name, size and version, and the columns that its reader needs. The schema's metadata says where the files lay.
"""

import hashlib
import json
import posixpath
import socket
import struct
import zlib
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from os import PathLike
from typing import Any

import pyarrow as pa

from shardflow.meter import Meter
from shardflow.sources.base import Files
from shardflow.storage import Storage, StoredFile, redact
from shardflow.storage.listing import expand_braces, shared_folder
from shardflow.storage.urls import absolute, glob_matcher, is_local, split_glob

VERSION = 1
_MAGIC = b"shardflow index\n"
_PREAMBLE = struct.Struct("<16sII")  # magic, version, CRC-32 of the rest
_HEADER = b"shardflow.index"
_FILE_COLUMNS = ["name", "size", "version"]

type Progress = Callable[[int, int], None]
"""Called with the number of files done and their total."""


@dataclass(frozen=True)
class Index:
    files: Sequence[StoredFile]

    details: pa.Table
    """The format's own columns, a row for each file. Large lists hold a file's arrays, such as its offsets. A copy of
    a file has another `version`, so these must also hold enough to notice that its content is not the same."""

    revision: str = ""
    """Of an index that was read: it changes whenever the index or the place of its files does."""


class IndexableFiles(Files):
    storage: Storage
    paths: tuple[str, ...]
    index: str | None

    def urls(self) -> list[str]:
        """Of the files that it reads."""
        if self.index:
            return [file.url for file in read_index(self.storage, self.index, self.name, self.paths, Meter()).files]
        return [file.url for file in self.storage.find(self.paths)]

    @abstractmethod
    def build_index(self, progress: Progress) -> Index:
        """List and scan the files as they are now."""


def write_index(files: IndexableFiles, url: str | PathLike[str], *, progress: Progress = lambda *_: None) -> Index:
    """Scan `files` and store their index at `url`. It replaces an older index there, but no other kind of file."""
    url = absolute(url)
    with suppress(FileNotFoundError):
        old = files.storage.stat(url)
        if old.size and files.storage.read(old, 0, min(old.size, len(_MAGIC)), Meter()) != _MAGIC:
            raise FileExistsError(f"{redact(url)} exists and is not an index: remove it, or pick another name")
    index = files.build_index(progress)
    shown = [file.shown for file in index.files]
    root = shared_folder(shown)
    header = {
        "reader": files.name,
        "root": root,
        "root_from_index": _relative(root, redact(url)),
        "host": _host_of(root),
    }
    table = pa.table({
        "name": pa.array([name[len(root) :].encode(errors="surrogateescape") for name in shown], pa.binary()),
        "size": pa.array([file.size for file in index.files], pa.int64()),
        "version": pa.array([file.version for file in index.files], pa.string()),
        **dict(zip(index.details.column_names, index.details.columns, strict=True)),
    }, metadata={_HEADER: json.dumps(header)})  # fmt: skip
    stream = pa.BufferOutputStream()
    with pa.ipc.new_file(stream, table.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as writer:
        writer.write_table(table)
    body = stream.getvalue()
    with files.storage.create(url) as sink:
        sink.write(_PREAMBLE.pack(_MAGIC, VERSION, zlib.crc32(body)))
        sink.write(body)
    return index


def read_index(storage: Storage, url: str, reader: str, paths: Sequence[str] | None, meter: Meter) -> Index:
    """The index at `url`, made for the function `reader`. `paths` pick among its files, with no listing.

    The files are looked for beside the index, then where they were, then at the start of `paths`.
    """
    table, header, revision = _load(storage, url, meter)
    if header["reader"] != reader:
        raise ValueError(f"{reader}: {redact(url)} is an index for {header['reader']}")
    names = [name.decode(errors="surrogateescape") for name in table["name"].to_pylist()]
    roots = [header["root"]]
    if header["root_from_index"] is not None:
        roots = list(dict.fromkeys([_resolve(header["root_from_index"], redact(url)), *roots]))
    if paths:
        root, rows, found = _select(names, roots, list(expand_braces(paths)), url)
    else:
        root = next((root for root in roots[:-1] if _exists(storage, root + names[0])), roots[-1])
        rows, found = list(range(len(names))), [(root + name, root.rstrip("/")) for name in names]
    unmoved = root == header["root"] and header["host"] == _host_of(root)
    sizes, versions = table["size"].to_pylist(), table["version"].to_pylist()
    shared = len(shared_folder([names[row] for row in rows]))
    files = [
        StoredFile(url, sizes[row], versions[row] if unmoved else "", names[row][shared:], folder)
        for row, (url, folder) in zip(rows, found, strict=True)
    ]
    details = table.drop_columns(_FILE_COLUMNS).replace_schema_metadata()
    return Index(files, details.take(rows) if paths else details, f"{revision}:{root}")


def is_current(storage: Storage, url: str, revision: str) -> bool:
    """Whether the index at `url` is still the one that was read with this revision."""
    now = storage.stat(url)
    return revision.startswith(f"{now.size}:{now.version}:")


def _load(storage: Storage, url: str, meter: Meter) -> tuple[pa.Table, Mapping[str, Any], str]:
    try:
        file = storage.stat(url)
    except FileNotFoundError:
        raise FileNotFoundError(f"the index {redact(url)} does not exist: make it with `shardflow index`") from None
    data = storage.read(file, 0, file.size, meter)
    if len(data) < _PREAMBLE.size or data[: len(_MAGIC)] != _MAGIC:
        raise ValueError(f"{redact(url)} is not a shardflow index: make one with `shardflow index`")
    (_, version, checksum), body = _PREAMBLE.unpack_from(data), data[_PREAMBLE.size :]
    if version != VERSION:
        raise ValueError(f"{redact(url)} is an index of version {version}, not {VERSION}: upgrade shardflow")
    if checksum != zlib.crc32(body):
        raise ValueError(f"the index {redact(url)} is damaged: make it again with `shardflow index`")
    table = pa.ipc.open_file(pa.py_buffer(body)).read_all()
    return table, json.loads(table.schema.metadata[_HEADER]), f"{file.size}:{file.version}"


def _select(
    names: list[str], roots: list[str], paths: list[str], index_url: str
) -> tuple[str, list[int], list[tuple[str, str]]]:
    """The root under which every path matches, the rows matched, and each row's URL and `StoredFile.root`."""
    first = split_glob(redact(paths[0]))[0].rstrip("/")
    unmatched = []
    for root in [*roots, first + "/", first.rpartition("/")[0] + "/"]:
        rows_by_url = {root + name: row for row, name in enumerate(names)}
        rows, found = [], []
        for path in paths:
            if (row := rows_by_url.get(redact(path))) is not None:
                rows.append(row)
                found.append((path, ""))
                continue
            folder, pattern = split_glob(path.rstrip("/"))
            below = glob_matcher(pattern)
            urls = sorted(
                url for url in rows_by_url if url.startswith(folder + "/") and below.match(url[len(folder) + 1 :])
            )
            if not urls:
                unmatched.append(path)
                break
            rows += map(rows_by_url.__getitem__, urls)
            found += [(url, folder) for url in urls]
        else:
            return root, rows, found
    raise FileNotFoundError(
        f"no file in the index {redact(index_url)} matches {redact(unmatched[0])}: rebuild it with `shardflow index`"
    )


def _exists(storage: Storage, url: str) -> bool:
    try:
        storage.stat(url)
    except FileNotFoundError:
        return False
    return True


def _host_of(root: str) -> str:
    """Tells the same local path on two machines apart."""
    return hashlib.sha256(socket.gethostname().encode()).hexdigest()[:16] if is_local(root) else ""


def _split_store(url: str) -> tuple[str, str]:
    """`"s3://bucket/a"` gives `("s3://bucket", "/a")`."""
    cut = 0 if is_local(url) else f"{url}/".index("/", url.index("://") + 3)
    return url[:cut], url[cut:]


def _relative(root: str, index_url: str) -> str | None:
    (store, folder), (index_store, index_path) = _split_store(root), _split_store(index_url)
    return posixpath.relpath(folder, posixpath.dirname(index_path)) if folder and store == index_store else None


def _resolve(relative: str, index_url: str) -> str:
    store, path = _split_store(index_url)
    return store + posixpath.normpath(posixpath.join(posixpath.dirname(path), relative)).rstrip("/") + "/"
