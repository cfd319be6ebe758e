"""The folder that the ranks write together.

Files are first written to a hidden folder inside it, which readers pass over. When every rank is done, a marker goes
up, the old files go, the new ones move in, and the marker comes down. The marker has a data file's name but not its
form, so other libraries too fail on a folder whose writer was killed in between, rather than read a part of it.
"""

import os
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, suppress
from typing import Any, Self
from uuid import uuid4

import pyarrow as pa

from shardflow.distributed.peers import Peers
from shardflow.sources.index import IndexableFiles
from shardflow.storage import Storage, redact
from shardflow.storage.listing import UNFINISHED
from shardflow.storage.urls import absolute, is_hidden, is_http, is_local

DEFAULT_FILE_BYTES = 256 << 20
_STAGING = "_shardflow-staging-"
_MARKER_TEXT = b"A write to this folder has not finished, so its files are not the whole data set.\n"


class OutputFolder:
    """`parts` names this rank's staged files, in order. Leaving the block by an error removes them."""

    def __init__(
        self,
        stage: str,
        url: str | os.PathLike[str],
        suffix: str,
        peers: Peers,
        storage_options: Mapping[str, Any] | None,
        *,
        overwrite: bool,
        inputs: Iterable[IndexableFiles],
    ) -> None:
        self.storage = Storage(storage_options)
        self.url = absolute(url).rstrip("/")
        self.parts: list[str] = []
        self._stage, self._suffix, self._peers = stage, suffix, peers
        self._staged: list[str] = []
        if not self.url or is_http(self.url):
            raise ValueError(f"{stage}: cannot write to {redact(absolute(url))}: give a folder or a bucket's URL")
        # Ranks on other hosts may see other disks, but all see the same store.
        self._tends_folder = peers.rank == 0 or is_local(self.url)
        self._old = self._files_to_replace(overwrite, inputs) if self._tends_folder else []
        places, tokens = zip(*peers.gather((redact(self.url), uuid4().hex[:12])), strict=True)
        if len(set(places)) > 1:
            raise ValueError(f"{stage}: all ranks must write to one folder, but they gave {sorted(set(places))}")
        self._staging = _STAGING + tokens[0]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):  # what is left is hidden, and the next write removes it
            self.storage.remove(self.url, self._staged)

    def _files_to_replace(self, overwrite: bool, inputs: Iterable[IndexableFiles]) -> list[str]:
        names, shown = self.storage.tree(self.url), redact(self.url)
        leftovers = [name for name in names if name.startswith(_STAGING)]
        names = sorted(name for name in names if not name.startswith(_STAGING) and not name.endswith("/"))
        if names and not overwrite:
            raise FileExistsError(
                f"{self._stage}: {shown} is not empty: it holds {names[0]}. Pick another, or pass overwrite=True."
            )
        old = [name for name in names if not is_hidden(name) or _is_bookkeeping(name)]
        for name in old:
            if not all("=" in folder for folder in name.split("/")[:-1]):
                raise FileExistsError(
                    f"{self._stage}: {shown} holds {name}, in a folder that is no partition, so it does not look like "
                    "one data set to overwrite. Pick another folder, or empty this one yourself."
                )
        doomed = {f"{_canonical(self.url)}/{name}" for name in old}
        for url in (url for files in inputs if old for url in files.urls()):
            if _canonical(url) in doomed:
                raise ValueError(
                    f"{self._stage}: overwriting {shown} would remove the input {redact(url)}: pick another"
                )
        return leftovers + old

    def create(self) -> tuple[str, AbstractContextManager[pa.NativeFile]]:
        """A new staged file's name, and the file."""
        self._staged.append(f"{self._staging}/{self._peers.rank}-{len(self._staged)}")
        return self._staged[-1], self.storage.create(f"{self.url}/{self._staged[-1]}")

    def commit(self) -> list[str]:
        """Collective. Puts all ranks' parts in place of the old files, and returns the URLs of this rank's."""
        peers, marker = self._peers, UNFINISHED + self._suffix
        self.storage.remove(self.url, sorted(set(self._staged) - set(self.parts)))
        counts = peers.gather(len(self.parts))
        first, digits = sum(counts[: peers.rank]), max(5, len(str(sum(counts))))
        names = [f"part-{number:0{digits}}{self._suffix}" for number in range(first, first + len(self.parts))]
        self._staged = []  # from here on they may be the only copy
        if peers.rank == 0:
            with self.storage.create(f"{self.url}/{self._staging}/marker") as file:
                file.write(_MARKER_TEXT * 8)  # over a tar's block, so that it fails as a header
            self.storage.move(self.url, {f"{self._staging}/marker": marker})
        peers.gather(None)
        self.storage.remove(self.url, [name for name in self._old if name != marker])
        peers.gather(None)
        self.storage.move(self.url, dict(zip(self.parts, names, strict=True)))
        peers.gather(None)
        if peers.rank == 0:
            self.storage.remove(self.url, [marker])
        peers.gather(None)
        return [redact(f"{self.url}/{name}") for name in names]


def check_file_bytes(stage: str, max_file_bytes: int) -> int:
    if not isinstance(max_file_bytes, int | float) or not max_file_bytes >= 1:
        raise ValueError(f"{stage}: max_file_bytes must be a positive number of bytes, not {max_file_bytes!r}")
    return int(min(max_file_bytes, 1 << 62))


def _is_bookkeeping(name: str) -> bool:
    """Hidden files that describe the old data, and would be wrong about the new."""
    return name in ("_SUCCESS", "_metadata", "_common_metadata") or (
        name.endswith(".crc") and not is_hidden(name.rpartition("/")[0])
    )


def _canonical(url: str) -> str:
    return os.path.realpath(url) if is_local(url) else redact(url).partition("://")[2]
