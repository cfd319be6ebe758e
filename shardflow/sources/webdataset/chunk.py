"""Some bytes of a tar, and the first sifting of them for headers, which needs no knowledge of what came before."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from shardflow import wire
from shardflow.block import Indices, offsets_of

type Bytes = NDArray[np.uint8]

BLOCK = 512
CHECKSUM, PREFIX = np.s_[148:156], np.s_[345:500]
_FRONT_BYTES = 160


class Candidates(NamedTuple):
    """The blocks that may be headers."""

    rows: Indices
    fronts: Bytes
    """Each one's name, size, checksum and type, side by side: bytes that lie 512 apart would thrash the cache."""
    prefix_starts: Bytes
    halves: NDArray[np.uint16]
    """The sums of the bytes in its two halves."""


class Chunk:
    """`room` bytes at the front of `buffer` are spare, for the entry that the chunk before has left unfinished."""

    def __init__(self, buffer: Any, room: int = 0) -> None:
        self._with_room: Bytes = np.frombuffer(buffer, np.uint8)
        self.data = self._with_room[room:]
        self._candidates: Candidates | None = None

    def __len__(self) -> int:
        return len(self.data)

    @property
    def blocks(self) -> Bytes:
        return self.data[: len(self) // BLOCK * BLOCK].reshape(-1, BLOCK)

    def sifted(self) -> Self:
        """For a thread to call ahead of the scan. It takes few calls, and the long ones let go of the GIL."""
        self.candidates()
        return self

    def candidates(self) -> Candidates:
        if self._candidates is None:
            # A checksum starts with three octal digits or spaces, which rules out nearly all data.
            rows = np.flatnonzero(self.blocks.view("<u4")[:, CHECKSUM.start // 4] & 0xE8E8E8 == 0x202020)
            found = wire.allocate_array((len(rows), BLOCK), self.data.dtype)
            self.blocks.take(rows, axis=0, out=found, mode="clip")  # any other mode would buffer `out`
            halves = found.reshape(-1, 2, BLOCK // 2).sum(axis=2, dtype=np.uint16)  # the widest that cannot overflow
            self._candidates = Candidates(rows, found[:, :_FRONT_BYTES].copy(), found[:, PREFIX.start].copy(), halves)
        return self._candidates

    @classmethod
    def joined(cls, parts: Sequence[Chunk]) -> Chunk:
        if len(parts := [part for part in parts if len(part)]) <= 1:
            return parts[0] if parts else cls(b"")
        starts, last = offsets_of(list(map(len, parts)))[:-1], parts[-1]
        if (spare := len(last._with_room) - len(last) - starts[-1]) >= 0:
            whole = cls(last._with_room[spare:])
            np.concatenate([part.data for part in parts[:-1]], out=whole.data[: starts[-1]])
        else:
            whole = cls(join([part.data for part in parts]))
        if last._candidates and not (starts % BLOCK).any():
            rows, *others = zip(*(part.candidates() for part in parts), strict=True)
            shifted = list(map(np.add, rows, starts // BLOCK, strict=True))
            whole._candidates = Candidates(*map(np.concatenate, [shifted, *others]))
        return whole


def join(parts: Sequence[Any]) -> Bytes:
    arrays = [np.frombuffer(part, np.uint8) for part in parts if len(part)]
    if len(arrays) <= 1:
        return arrays[0] if arrays else np.empty(0, np.uint8)
    return np.concatenate(arrays, out=np.frombuffer(wire.allocate(sum(map(len, arrays))), np.uint8))
