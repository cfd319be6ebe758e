"""A sort's result in a folder, for later runs.

Each share is one file: its pieces as Arrow IPC streams, in order; the records' schema in Arrow's format; a JSON
trailer that says where those lie; the trailer's length in 8 bytes; and `_MAGIC`. A file gets its name only when whole.
"""

import contextlib
import fcntl
import hashlib
import json
import os
import secrets
from pathlib import Path
from typing import Any

import pyarrow as pa

from shardflow.distributed.peers import Peers
from shardflow.sort.forms import Form
from shardflow.sort.memory import MemoryPlan
from shardflow.sort.result import Sorted
from shardflow.sort.store import Held, OnDisk, OpenFile, aligned, serialize

VERSION = 1
_MAGIC = b"SFSORTED"


class SortCache:
    """The result that `identity` describes, cut into `shares` shares. The ranks need not share the folder."""

    def __init__(self, folder: str, identity: str, shares: int, peers: Peers) -> None:
        self._folder, self._peers = Path(folder), peers
        self._digest = hashlib.sha256(identity.encode(errors="surrogatepass")).hexdigest()
        self._paths = {
            share: self._folder / f"sort-v{VERSION}-{self._digest[:32]}-{share:05d}-of-{shares:05d}.sorted"
            for share in range(peers.rank, shares, peers.size)
        }

    def open(self, memory: MemoryPlan) -> Sorted | None:
        """The result, if every rank finds its shares, whole and from the same run. Collective."""
        summaries, shares = [], {}
        for share, path in self._paths.items():
            summary, shares[share] = self._open_share(path)
            summaries.append(summary)
        # Two runs of a random map differ, and shares from both would lose some records and repeat others.
        summaries = [summary for found in self._peers.gather(summaries) for summary in found]
        if summaries[0] is None or any(summary != summaries[0] for summary in summaries):
            return None
        _, form, total, record_bytes = summaries[0]
        return Sorted(form, total, record_bytes, shares, memory)

    def save(self, result: Sorted) -> None:
        """Collective. When it returns, all ranks have written their shares."""
        run = self._peers.gather(secrets.token_hex(16))[0]
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._remove_abandoned()
            for share, path in self._paths.items():
                self._save_share(path, result, share, run)
        except OSError as error:
            raise OSError(
                error.errno,
                f"global_sort cannot write its cache in {str(self._folder)!r} ({error.strerror}); "
                "free some room or give `cache` another folder",
            ) from error
        self._peers.gather(None)

    def _open_share(self, path: Path) -> tuple[Any, list[Held]]:
        try:
            file = OpenFile(os.open(path, os.O_RDONLY))
            end = os.fstat(file.descriptor).st_size - 16
            tail = bytes(file.read(end, 16))
            length = int.from_bytes(tail[:8], "little")
            if tail[8:] != _MAGIC or length > end:
                return None, []
            trailer = json.loads(bytes(file.read(end - length, length)))
            if (trailer["version"], trailer["identity"], trailer["name"]) != (VERSION, self._digest, path.name):
                return None, []
            form = Form(trailer["kind"], pa.ipc.read_schema(pa.py_buffer(file.read(*trailer["schema"]))))
            pieces: list[Held] = [OnDisk(file, *piece) for piece in trailer["pieces"]]
            return (trailer["run"], form, trailer["total"], trailer["record_bytes"]), pieces
        except OSError, ValueError, KeyError:  # absent or damaged: the sort is done again
            return None, []

    def _save_share(self, path: Path, result: Sorted, share: int, run: str) -> None:
        partial = path.with_name(f".{path.name}.{run}.partial")
        with open(partial, "xb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX)

                def append(data: pa.Buffer) -> list[int]:
                    offset = file.seek(aligned(file.tell()))
                    return [offset, file.write(data)]

                pieces = []
                for piece in result.shares[share]:
                    self._peers.check()
                    pieces.append([*append(serialize(piece.load())), piece.rows])
                trailer = {"version": VERSION, "identity": self._digest, "name": path.name, "run": run}
                trailer |= {"total": result.total, "record_bytes": result.record_bytes, "kind": result.form.kind}
                text = json.dumps(
                    trailer | {"schema": append(result.form.schema.serialize()), "pieces": pieces}
                ).encode()
                file.write(text + len(text).to_bytes(8, "little") + _MAGIC)
                file.flush()
                os.fsync(file.fileno())
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)

    def _remove_abandoned(self) -> None:
        """Removes what killed jobs were writing. A living writer holds a lock, from before its first byte."""
        for partial in self._folder.glob(".sort-v*.partial"):
            with contextlib.suppress(OSError), open(partial, "r+b") as file:
                if os.fstat(file.fileno()).st_size:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    partial.unlink()
