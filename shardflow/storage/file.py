"""A stored file as it was when listed, and what can go wrong with one."""

from typing import NamedTuple

from shardflow.storage.urls import redact

type ByteRange = tuple[int, int]
"""A start and a stop, as in a slice."""


class StorageError(OSError):
    """A store kept failing until the deadline."""


class FileChangedError(OSError):
    """A file is no longer the one that was listed or indexed."""


class StoredFile(NamedTuple):
    url: str
    """A URL or an absolute local path. It may hold secrets: show `shown` instead."""

    size: int

    version: str
    """The store's stamp of the last write, such as an ETag. A copy has another. Empty where it is not yet known."""

    name: str = ""
    """The path below the folder that all the data set's files share. A copy has the same."""

    root: str = ""
    """The folder, or the start of the glob, in which it was found. Empty for a file that was named outright."""

    @property
    def shown(self) -> str:
        return redact(self.url)

    def __repr__(self) -> str:
        return f"StoredFile({self.shown!r}, size={self.size})"

    def changed(self, how: str = "was written again") -> FileChangedError:
        return FileChangedError(
            f"{self.shown} changed after it was listed or indexed: it {how}. "
            "Leave files alone while an epoch reads them, and rebuild any index with `shardflow index`."
        )
