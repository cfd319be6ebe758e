"""A tar archive, possibly compressed, read as a stream of buffers that each hold whole files."""

import bz2
import lzma
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from typing import IO, Any

import numpy as np

from shardflow.errors import CorruptDataError
from shardflow.sources.webdataset.chunk import BLOCK, Chunk, join
from shardflow.sources.webdataset.headers import Members, scan
from shardflow.sources.webdataset.names import to_text

MAX_MEMBER_BYTES = 1 << 30

_MAX_ENTRY_BYTES = MAX_MEMBER_BYTES + (64 << 10)  # with its headers
_CHUNK_BYTES = 4 << 20
INFLATE_STEP = 64 << 10


def _zstd_inflater() -> Any:
    from compression import zstd  # only here, since many Pythons are built without it

    return zstd.ZstdDecompressor(options={zstd.DecompressionParameter.window_log_max: 31})  # as `zstd --long` allows


_INFLATERS: dict[bytes, Callable[[], Any]] = {
    rb"\x1f\x8b\x08": partial(zlib.decompressobj, 31),
    rb"BZh[1-9]1AY&SY": bz2.BZ2Decompressor,
    rb"\xfd7zXZ\x00": partial(lzma.LZMADecompressor, memlimit=MAX_MEMBER_BYTES),
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": _zstd_inflater,  # pzstd starts with a skippable frame
}


def iterate_tar(stream: IO[bytes], name: str = "the tar stream") -> Iterator[tuple[str, bytes]]:
    """The name and bytes of each regular file in a plain, gzip, bzip2, xz or zstd tar. `name` appears in errors.

    Unlike `tarfile`, it raises `CorruptDataError` for an archive that is cut short, wherever the cut falls.
    """
    chunks = map(Chunk, iter(partial(stream.read, _CHUNK_BYTES), b""))
    for _, members, _ in scan_stream(unpacked(chunks, name), name):
        files = np.flatnonzero(~np.strings.endswith(members.names, b"/"))  # V7 marks folders by the slash alone
        starts, sizes = members.data_starts[files].tolist(), members.sizes[files].tolist()
        for path, start, size in zip(members.names[files].tolist(), starts, sizes, strict=True):
            yield to_text(path), members.buffer[start : start + size].tobytes()


def scan_stream(chunks: Iterable[Chunk], name: str, offset: int = 0) -> Iterator[tuple[int, Members, bool]]:
    """The files of the archive whose bytes from `offset` on are `chunks`, a buffer at a time.

    Each comes with its offset, and with whether the archive ends well after it. The files before a fault are yielded
    before it is raised.
    """
    chunks = iter(chunks)
    held: list[Chunk] = []
    held_bytes, needs = 0, 1
    for chunk in chunks:
        held.append(chunk)
        held_bytes += len(chunk)
        if held_bytes < needs:
            continue
        members = scan(Chunk.joined(held))
        if members.unsupported:
            start, reason = members.unsupported
            raise ValueError(f"{name}: the file at offset {offset + start} {reason}")
        if not members.needs:
            rest = chain([Chunk(members.buffer[members.stop :])], chunks)
            try:
                _check_end(rest, name, offset + members.stop, in_entry=members.stop != members.end)
            except CorruptDataError:
                yield offset, members, False
                raise
            yield offset, members, True
            return
        yield offset, members, False
        held = [Chunk(members.buffer[members.end :])]
        offset, held_bytes, needs = offset + members.end, len(held[0]), members.needs
        if needs > _MAX_ENTRY_BYTES:
            raise ValueError(
                f"{name}: the file at offset {offset} takes {needs:,} bytes, and the limit is {MAX_MEMBER_BYTES:,}; "
                "store it in pieces"
            )
    if not offset and 0 < held_bytes < BLOCK:
        raise CorruptDataError(f"{name} is truncated: it ends at offset {held_bytes}, or it is not a tar at all")
    where = f"inside the entry at offset {offset}" if held_bytes else "with no end-of-archive marker"
    raise CorruptDataError(f"{name} is truncated: it ends at offset {offset + held_bytes}, {where}")


def _check_end(chunks: Iterable[Chunk], name: str, start: int, *, in_entry: bool) -> None:
    """Where no header follows, there must be two or more blocks of zeros and nothing else."""
    offset = start
    for chunk in chunks:
        data = chunk.data
        if in_entry or data.any():
            found = offset + int((data != 0).argmax())
            if found >= start + 2 * BLOCK and not in_entry:
                raise CorruptDataError(
                    f"{name} is corrupt: the archive ends at offset {start}, but data follows at offset {found}. "
                    "Join tars with `tar --concatenate`, not `cat`"
                )
            if not start:
                raise CorruptDataError(
                    f"{name} is not a plain, gzip, bzip2, xz or zstd tar: no valid header at offset 0"
                )
            raise CorruptDataError(f"{name} is corrupt: no valid tar header at offset {start}")
        offset += len(data)
    if offset < start + 2 * BLOCK or offset % BLOCK:
        raise CorruptDataError(f"{name} is truncated: it ends at offset {offset}, inside the end-of-archive marker")


def inflater_for(head: Any) -> Callable[[], Any] | None:
    """The decompressor for a file that starts with `head`. Compression is known by content, not by name."""
    block = bytes(head[:BLOCK])
    make = next((make for magic, make in _INFLATERS.items() if re.match(magic, block)), None)
    return None if make is None or scan(Chunk(block)).stop else make  # a name may look like a magic


def unpacked(chunks: Iterable[Chunk], name: str) -> Iterator[Chunk]:
    """The bytes of the tar in a file's `chunks`, which begin at its start."""
    chunks = iter(chunks)
    head = Chunk(b"")
    while len(head) < BLOCK and (more := next(chunks, None)) is not None:  # a pipe may give a few bytes at a time
        head = Chunk.joined([head, more])
        del more
    make = inflater_for(head.data)
    chunks = chain([head], chunks)
    del head
    yield from _inflate(chunks, make, name) if make else chunks


def _inflate(chunks: Iterable[Chunk], make: Callable[[], Any], name: str) -> Iterator[Chunk]:
    """Chunks of bounded size, whatever the ratio, from one or several compressed streams laid end to end."""
    inflater: Any = None
    held, held_bytes, offset = [], 0, 0
    steps = (chunk.data[at : at + INFLATE_STEP] for chunk in chunks for at in range(0, len(chunk), INFLATE_STEP))
    for step in steps:
        data, has_more = bytes(step), False
        while data or has_more:
            if inflater is None and not (data := data.lstrip(b"\0")):  # padding between streams
                break
            inflater = inflater or make()
            try:
                piece = inflater.decompress(data, _CHUNK_BYTES)
            except MemoryError:
                raise
            except Exception as error:  # each format has a class of its own
                span = f"between offset {offset} and {offset + len(step)}"
                raise CorruptDataError(f"{name} is corrupt: decompression fails {span} ({error})") from None
            if inflater.eof:
                inflater, data, has_more = None, inflater.unused_data, False
            else:
                data, has_more = getattr(inflater, "unconsumed_tail", b""), len(piece) == _CHUNK_BYTES
            held.append(piece)
            held_bytes += len(piece)
            if held_bytes >= _CHUNK_BYTES:
                yield Chunk(join(held))
                held, held_bytes = [], 0
        offset += len(step)
    yield Chunk(join(held))
    if inflater:
        raise CorruptDataError(f"{name} is truncated: it ends at offset {offset}, inside the compressed stream")
