"""Listing and opening files."""

import io
import os
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import IO, Any

from torch.utils.data.datapipes.utils.common import match_masks

from shardflow.compat.base import FileStep
from shardflow.compat.streams import LazyStream
from shardflow.storage import Storage, StoredFile
from shardflow.storage.sequential import open_sequential
from shardflow.storage.urls import absolute

_TEXT_OPTIONS = {"encoding", "errors", "newline"}
_TUNING_OPTIONS = {"block_size", "cache_type", "cache_options"}


class FSSpecFileLister(FileStep):
    """What is directly inside each folder of `root`, sorted, and each root that is a file itself.

    `masks` are matched against the whole path. `kwargs` are fsspec's storage options.
    """

    reads_files = True

    def __init__(self, root: Any, masks: str | list[str] = "", **kwargs: Any) -> None:
        super().__init__([root] if isinstance(root, str | os.PathLike) else root)
        self._masks, self._storage = masks, Storage(kwargs)

    def records(self) -> Iterator[str]:
        for root in map(os.fspath, self.source_datapipe):
            try:
                urls = self._storage.entries(absolute(root))
            except NotADirectoryError:
                yield root
                continue
            scheme = "file://" if root.startswith("file://") else ""
            yield from (scheme + url for url in urls if match_masks(url.rpartition("://")[2], self._masks))


class FSSpecFileOpener(FileStep):
    """`(url, stream)` for each URL. Remote files are read ahead, and network faults are retried.

    Text is UTF-8 unless `kwargs_for_open` has an `encoding`. `kwargs` are fsspec's storage options.
    """

    def __init__(
        self,
        source_datapipe: Iterable[str],
        mode: str = "r",
        *,
        kwargs_for_open: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(source_datapipe)
        if mode not in ("r", "rt", "t", "rb", "b"):
            raise ValueError(f"files are opened for reading, with mode 'r' or 'rb', not {mode!r}")
        options = {name: value for name, value in (kwargs_for_open or {}).items() if value is not None}
        if unknown := options.keys() - _TEXT_OPTIONS - _TUNING_OPTIONS:
            raise ValueError(
                f"kwargs_for_open takes {sorted(_TEXT_OPTIONS)}, not {sorted(unknown)}; to unpack, add decompress()"
            )
        text = {name: options[name] for name in _TEXT_OPTIONS & options.keys()}
        if text and "b" in mode:
            raise ValueError(f"mode {mode!r} is binary, and takes no {' or '.join(sorted(text))}")
        self._text = None if "b" in mode else {"encoding": "utf-8", **text}
        self._storage = Storage(kwargs)

    def records(self) -> Iterator[tuple[str, LazyStream]]:
        for url in self.source_datapipe:
            yield url, LazyStream(url, partial(_open, self._storage, self._storage.stat(absolute(url)), self._text))

    def __len__(self) -> int:
        return len(self.source_datapipe)


class FileOpener(FSSpecFileOpener):
    """torch's `FileOpener`, with streams that can be shuffled, batched and sent to workers."""

    def __init__(self, datapipe: Iterable[str], mode: str = "r", encoding: str | None = None, length: int = -1) -> None:
        super().__init__(datapipe, mode, kwargs_for_open={"encoding": encoding})
        self.length = length

    def __len__(self) -> int:
        return super().__len__() if self.length == -1 else self.length


def _open(storage: Storage, file: StoredFile, text: Mapping[str, Any] | None) -> IO[Any]:
    stream = open_sequential(storage, file)
    return stream if text is None else io.TextIOWrapper(stream, **text)
