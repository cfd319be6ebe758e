"""Compressed files, tar archives, and WebDataset samples made of their members."""

import bz2
import copy
import gzip
import lzma
import os
import tarfile
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from enum import Enum
from functools import partial
from io import BytesIO
from typing import Any

from shardflow.compat.base import FileStep
from shardflow.compat.streams import LazyStream, unwrapped
from shardflow.errors import CorruptDataError
from shardflow.sources.webdataset import iterate_tar, split_name
from shardflow.storage import redact


class CompressionType(Enum):
    GZIP = "gzip"
    LZMA = "lzma"
    TAR = "tar"
    ZIP = "zip"
    BZIP2 = "bz2"


_OPENERS: dict[str, Callable[[Any], Any]] = {
    "gzip": gzip.open,
    "lzma": lzma.open,
    "tar": lambda file: tarfile.open(fileobj=file),  # noqa: SIM115
    "zip": zipfile.ZipFile,
    "bz2": bz2.open,
}
_ENDINGS = {
    **dict.fromkeys((".tar", ".tar.gz", ".tar.xz", ".tgz"), "tar"),
    **{".gz": "gzip", ".xz": "lzma", ".bz2": "bz2", ".zip": "zip"},
}


class Decompressor(FileStep):
    """Each stream decompressed as `file_type` or its name's ending says. Archives give a TarFile or a ZipFile."""

    types = CompressionType

    def __init__(self, source_datapipe: Iterable[Any], file_type: str | CompressionType | None = None) -> None:
        super().__init__(source_datapipe)
        self.file_type = CompressionType(file_type.lower()) if isinstance(file_type, str) else file_type

    def records(self) -> Iterator[tuple[str, LazyStream]]:
        for path, stream in self.streams():
            kind = self.file_type.value if self.file_type else _kind_by_name(redact(str(path)))
            yield path, LazyStream(path, partial(_decompressed, kind, stream))


def _kind_by_name(name: str) -> str:
    for ending, kind in _ENDINGS.items():
        if name.endswith(ending):
            return kind
    raise RuntimeError(f"decompress(): {name} ends in none of {', '.join(_ENDINGS)}; pass file_type")


def _decompressed(kind: str, stream: Any) -> Any:
    # A copy is read, so that the result can be opened again from the start in another process.
    return _OPENERS[kind](copy.copy(stream) if isinstance(stream, LazyStream) else stream)


class TarArchiveLoader(FileStep):
    """`(archive path/member name, stream)` for each regular file. The streams stay readable after the archive ends.

    Compression is known by content, whatever `mode` says. An archive that is cut short is an error.
    """

    closes_files = True

    def __init__(self, datapipe: Iterable[Any], mode: str = "r:*", length: int = -1) -> None:
        super().__init__(datapipe)
        self.length = length

    def records(self) -> Iterator[tuple[str, LazyStream]]:
        for path, stream in self.streams():
            with closing(stream):
                shown = redact(str(path))
                folder = os.path.normpath(shown)
                for name, data in iterate_tar(_archive_bytes(unwrapped(stream), shown), shown):
                    member = os.path.normpath(f"{folder}/{name}")
                    yield member, LazyStream(member, partial(BytesIO, data), 0, len(data))

    def __len__(self) -> int:
        if self.length == -1:
            raise TypeError("load_from_tar() has no length unless it is given one")
        return self.length


def _archive_bytes(file: Any, name: str) -> Any:
    if isinstance(file, tarfile.TarFile):  # from `decompress`
        file.fileobj.seek(0)
        return file.fileobj
    if isinstance(file.read(0), str):
        raise TypeError(f"load_from_tar(): {name} was opened as text; open it with mode='rb'")
    return file


class WebDataset(FileStep):
    """Neighbouring `(path, value)` pairs of one base name as a dict: `__key__`, and fields named like `".jpg"`."""

    def records(self) -> Iterator[dict[str, Any]]:
        sample: dict[str, Any] = {}
        for path, value in self.source_datapipe:
            start = path.rfind("/") + 1
            dot = path.find(".", start)
            if dot < 0 or (dot == start and not split_name(f"tar/{path[start:]}")):  # the files that macOS adds
                continue
            key, field = path[:dot], path[dot:]
            if key != sample.get("__key__"):
                if sample:
                    yield sample
                sample = {"__key__": key}
            elif field in sample:
                raise CorruptDataError(
                    f"webdataset(): {redact(path)} comes twice in a row; give each sample its own key"
                )
            sample[field] = value
        if sample:
            yield sample
