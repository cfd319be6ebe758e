"""Parquet footers: reading many at once, and what is kept of each."""

import hashlib
import mmap
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from shardflow.errors import CorruptDataError
from shardflow.meter import Meter
from shardflow.storage import Request, Storage, StoredFile
from shardflow.storage.urls import is_local
from shardflow.threads import map_ahead

_MAGIC = b"PAR1"
_TRAILER = 8
_SMALL_FILE = 16 << 10
_FILES_A_TASK = 256
# Parsed, a footer takes several times its size.
_HELD_BYTES = 24 << 20
_HELD_AT_LEAST = 8


class Summary(NamedTuple):
    """What planning needs of a file, and all that an index holds."""

    schema: bytes
    """In Arrow's IPC form. Files with the same schema share the object."""

    group_rows: list[int]
    unpacked_bytes: int

    tail_bytes: int
    digest: str
    """Of the file's size and its last `tail_bytes`: the footer, and a little of the data before it."""


class Footer(NamedTuple):
    summary: Summary
    metadata: pq.FileMetaData
    tail: bytes


def open_reader(source: Any, metadata: pq.FileMetaData | None = None, buffer_size: int = 0) -> pq.ParquetReader:
    reader = pq.ParquetReader()
    reader.open(
        source,
        metadata=metadata,
        buffer_size=buffer_size,
        pre_buffer=False,  # it would read on Arrow's own threads
        page_checksum_verification=True,
        arrow_extensions_enabled=True,
    )
    return reader


def check_row_group(footer: Footer, file: StoredFile, group: int, leaves: list[int]) -> None:
    """Raises if these columns' entries in the footer are corrupt, where `RowGroupMetaData.column` would abort.

    A reader checks them as it sets out. For a batch of no rows it reads nothing, so a blank file does for it.
    """
    if not leaves:  # Arrow would divide by the batch size
        return
    reader = open_reader(pa.py_buffer(mmap.mmap(-1, file.size, mmap.MAP_PRIVATE, mmap.PROT_READ)), footer.metadata, 1)
    next(reader.iter_batches(0, [group], leaves, use_threads=False), None)


def corruption(file: StoredFile, part: str, offset: int, error: Exception) -> CorruptDataError:
    return CorruptDataError(
        f"read_parquet: {part} of {file.shown}, at offset {offset}, is corrupt ({str(error).strip()}). "
        "Replace the file, or pass on_error='skip'."
    )


def is_corruption(error: BaseException) -> bool:
    """Arrow reports bad Parquet as a plain `OSError`, which unlike the system's has no number."""
    if type(error) is OSError:
        return error.errno is None
    return isinstance(error, pa.ArrowInvalid | pa.ArrowIndexError | UnicodeDecodeError)


class Footers:
    """Reads footers, and holds the latest within a bound."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._held: dict[StoredFile, Footer] = {}
        self._held_bytes = 0
        self._schemas: dict[bytes, bytes] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Footers, (self._storage,)

    def read(self, files: Sequence[StoredFile], meter: Meter) -> Iterator[Footer | CorruptDataError]:
        """Each file's footer, or what is wrong with it."""

        def read_local(files: Sequence[StoredFile]) -> list[Footer | CorruptDataError]:
            return [self._read_local(file, meter) for file in files]

        footers: Iterator[Footer | CorruptDataError]
        if all(is_local(file.url) for file in files):
            step = min(_FILES_A_TASK, len(files) // 8 + 1)
            footers = chain.from_iterable(
                map_ahead(read_local, (files[i : i + step] for i in range(0, len(files), step)))
            )
        else:
            footers = self._read_remote(files, meter)
        for file, footer in zip(files, footers, strict=True):
            if isinstance(footer, Footer):
                self._hold(file, footer)
            yield footer

    def _read_local(self, file: StoredFile, meter: Meter) -> Footer | CorruptDataError:
        tail = bytes(self._storage.read(file, _guess_tail_start(file), file.size, meter))
        if missing := _missing(file, tail):
            tail = bytes(self._storage.read(file, *missing[0], meter)) + tail
        return self._parse(file, tail)

    def _read_remote(self, files: Sequence[StoredFile], meter: Meter) -> Iterator[Footer | CorruptDataError]:
        def ask_for_rest(request: Request[None], buffers: list[memoryview]) -> Request[bytes]:
            return Request(request.file, _missing(request.file, tail := bytes(buffers[0])), tail)

        def parse(request: Request[bytes], buffers: list[memoryview]) -> Footer | CorruptDataError:
            return self._parse(request.file, b"".join([*buffers, request.tag]))

        guesses = (Request(file, [(_guess_tail_start(file), file.size)], None) for file in files)
        rests = self._storage.map_fetched(ask_for_rest, guesses, meter, _HELD_BYTES)
        return self._storage.map_fetched(parse, rests, meter, _HELD_BYTES)

    def recall(self, summaries: dict[StoredFile, Summary], meter: Meter) -> dict[StoredFile, Footer]:
        """The footers that these summaries were made from, read again where they are not held."""

        def verify(request: Request[Summary], buffers: list[memoryview]) -> Footer:
            footer = self._parse(request.file, bytes(buffers[0]))
            if not isinstance(footer, Footer) or footer.summary.digest != request.tag.digest:
                raise request.file.changed("has other contents")
            return footer

        found = {file: footer for file in summaries if (footer := self._held.get(file))}
        wanted = [(file, summary) for file, summary in summaries.items() if file not in found]
        requests = (Request(file, [(file.size - known.tail_bytes, file.size)], known) for file, known in wanted)
        footers = self._storage.map_fetched(verify, requests, meter, _HELD_BYTES)
        for (file, _), footer in zip(wanted, footers, strict=True):
            found[file] = footer
            self._hold(file, footer)
        return found

    def clear(self) -> None:
        self._held, self._held_bytes = {}, 0

    def _hold(self, file: StoredFile, footer: Footer) -> None:
        self._held_bytes += 0 if file in self._held else len(footer.tail)
        self._held[file] = footer
        with suppress(KeyError, RuntimeError):  # another thread is evicting too
            while self._held_bytes > _HELD_BYTES and len(self._held) > _HELD_AT_LEAST:
                self._held_bytes -= len(self._held.pop(next(iter(self._held))).tail)

    def _parse(self, file: StoredFile, tail: bytes) -> Footer | CorruptDataError:
        if tail.endswith(b"PARE"):
            raise ValueError(f"read_parquet: {file.shown} is encrypted, which is not supported")
        if not (length := _footer_length(file, tail)):
            return CorruptDataError(
                f"read_parquet: {file.shown} is not a Parquet file, or is cut short: it ends at offset {file.size} "
                "without a Parquet footer. Leave it out of `paths`, or pass on_error='skip'."
            )
        tail = tail[-_tail_length(file, length) :]
        footer = tail[-length - _TRAILER :]
        try:
            reader = open_reader(pa.py_buffer(footer))
            metadata, schema = reader.metadata, reader.schema_arrow.remove_metadata().serialize().to_pybytes()
            groups = list(map(metadata.row_group, range(metadata.num_row_groups)))
            rows = [group.num_rows for group in groups]
            if any(group.num_rows < 0 or group.num_columns != metadata.num_columns for group in groups):
                raise pa.ArrowInvalid("a row group does not fit the schema")
        except Exception as error:
            if not is_corruption(error):
                raise
            return corruption(file, "the footer", file.size - len(footer), error)
        digest = hashlib.sha256(b"%d:%b" % (file.size, tail)).hexdigest()[:24]
        unpacked = sum(group.total_byte_size for group in groups)
        summary = Summary(self._schemas.setdefault(schema, schema), rows, unpacked, len(tail), digest)
        return Footer(summary, metadata, footer)


def _tail_length(file: StoredFile, footer_length: int) -> int:
    if file.size <= _SMALL_FILE:
        return file.size
    return min(file.size, _TRAILER + footer_length + min(file.size // 512, _SMALL_FILE))


def _guess_tail_start(file: StoredFile) -> int:
    """Every rank reads every footer, so a guess that spares a second request must stay small beside the file."""
    return file.size - _tail_length(file, min(max(file.size // 512, 1024), 64 << 10))


def _footer_length(file: StoredFile, tail: bytes) -> int:
    """Zero if the file does not end as Parquet does."""
    length = int.from_bytes(tail[-_TRAILER : -len(_MAGIC)], "little")
    return length if tail.endswith(_MAGIC) and length + _TRAILER + len(_MAGIC) <= file.size else 0


def _missing(file: StoredFile, tail: bytes) -> list[tuple[int, int]]:
    needed = _tail_length(file, _footer_length(file, tail))
    return [(file.size - needed, file.size - len(tail))] if needed > len(tail) else []
