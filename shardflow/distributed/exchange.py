"""An all-to-all of any size in rounds of bounded size, through shared memory between the ranks that can share it."""

import mmap
import os
import secrets
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from shardflow import wire
from shardflow.distributed.peers import Peers
from shardflow.meter import Meter

_ALIGNMENT = 64


class Parcel(NamedTuple):
    rank: int
    """Where it goes or, once delivered, where it came from."""
    nbytes: int
    value: Any


class Exchange:
    """Making one is collective. With `share_memory`, on all ranks or none, each tries to open the others' memory."""

    def __init__(self, peers: Peers, meter: Meter, *, share_memory: bool) -> None:
        self.peers = peers
        self._meter = meter
        self._windows: dict[int, _Window] = {}  # this rank's own, and those that it can read
        self.neighbours: set[int] = set()  # the ranks that can read its memory
        if share_memory and peers.size > 1:
            self._meet()

    def rounds(self, parcels: Iterable[Parcel], round_bytes: int) -> Iterator[list[Parcel]]:
        """Delivers every rank's `parcels`, and yields those that came here. Collective.

        A rank sends about `round_bytes` in a round, and receives at most about twice that. What came from another rank
        may point into that rank's memory: copy what is to be kept before asking for the next round.
        """
        source, size = iter(parcels), self.peers.size
        more = True
        while more:
            outbox: list[list[Parcel]] = [[] for _ in range(size)]
            sizes = np.zeros(size + 1, np.int64)  # the last says whether this rank may have more
            filled = 0
            for parcel in source:
                outbox[parcel.rank].append(parcel._replace(rank=self.peers.rank))
                sizes[parcel.rank] += parcel.nbytes
                filled += parcel.nbytes
                del parcel
                if filled >= round_bytes:
                    sizes[-1] = 1
                    break
            arrived, outbox[self.peers.rank] = outbox[self.peers.rank], []
            sizes[self.peers.rank] = 0
            # No rank joins this sum before it is done with the last round, so the windows are free again after it.
            incoming = self.peers.sum(sizes)
            more = bool(incoming[-1])
            for turn, due in enumerate(self._turns(sizes[:-1], incoming[:-1], 2 * round_bytes)):
                if turn:
                    yield arrived
                    arrived.clear()
                    self.peers.gather(None)
                arrived += self._swap([parcels if now else [] for parcels, now in zip(outbox, due, strict=True)])
            del outbox
            yield arrived
            arrived.clear()

    def _turns(self, sizes: np.ndarray, incoming: np.ndarray, limit: int) -> list[np.ndarray]:
        """For each turn of a round, the ranks that this one sends to. Senders take turns at one they would swamp."""
        if not incoming.any():
            return []
        turns = np.zeros(len(sizes), np.int64)
        count = 1
        if len(swamped := np.flatnonzero(incoming > limit)):
            sent = np.stack(self.peers.gather(sizes[swamped]))
            starts = (sent.cumsum(0) - sent) // limit * (sent > 0)
            turns[swamped], count = starts[self.peers.rank], int(starts.max()) + 1
        return [turns == turn for turn in range(count)]

    def _swap(self, outbox: list[list[Parcel]]) -> list[Parcel]:
        messages: list[Any] = [None] * len(outbox)
        end = 0
        for rank, parcels in enumerate(outbox):
            if parcels and rank in self.neighbours:
                start, end = end, self._windows[self.peers.rank].write(wire.encode(parcels), end)
                messages[rank] = wire.pack(range(start, end))
            elif parcels:
                messages[rank] = wire.pack(parcels)
        self._meter.count("bytes_exchanged", sum(parcel.nbytes for parcels in outbox for parcel in parcels))
        received: list[Parcel] = []
        for rank, message in enumerate(self.peers.exchange(messages)):
            content = wire.decode(message) if len(message) else []
            received += wire.decode(self._windows[rank].view(content)) if isinstance(content, range) else content
        return received

    def _meet(self) -> None:
        own = _Window.create()
        addresses = self.peers.gather(own and own.address)
        for rank, address in enumerate(addresses):
            if window := own if rank == self.peers.rank else address and _Window.open(*address):
                self._windows[rank] = window
        opened = self.peers.exchange([bytes([rank in self._windows]) for rank in range(self.peers.size)])
        self.neighbours = {rank for rank, answer in enumerate(opened) if answer[0]}


class _Window:
    """Memory that one rank writes and others read. It is not in /dev/shm, whose size cannot limit it.

    Having no name, it is never left behind. Every round uses the same pages: touching new ones costs more than a copy.
    """

    def __init__(self, descriptor: int, writable: bool) -> None:
        self._descriptor = descriptor
        self._access = mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ
        self._mapped = memoryview(b"")

    def __del__(self) -> None:
        os.close(self._descriptor)

    @classmethod
    def create(cls) -> _Window | None:
        try:
            window = cls(wire.anonymous_file(f"shardflow-{secrets.token_hex(16)}"), writable=True)
            return window if window.address else None
        except OSError:  # no /proc
            return None

    @classmethod
    def open(cls, path: str, name: str) -> _Window | None:
        """The window at another rank's `address`, or None if that rank is on another host or out of reach."""
        try:
            return cls(os.open(path, os.O_RDONLY), writable=False) if os.readlink(path) == name else None
        except OSError:
            return None

    @property
    def address(self) -> tuple[str, str]:
        path = f"/proc/{os.readlink('/proc/self')}/fd/{self._descriptor}"
        return path, os.readlink(path)

    def write(self, parts: list[memoryview], start: int) -> int:
        """Lays `parts` end to end from `start`, and says where the next message can begin."""
        end = start + sum(map(len, parts))
        end += -end % _ALIGNMENT
        if end > len(self._mapped):
            os.ftruncate(self._descriptor, 2 * end)  # pages take memory only once they are written
        target = np.frombuffer(self.view(range(start, end)), np.uint8)
        for part in parts:
            target[: len(part)] = np.frombuffer(part, np.uint8)
            target = target[len(part) :]
        return end

    def view(self, span: range) -> memoryview:
        if span.stop > len(self._mapped):
            self._mapped = memoryview(mmap.mmap(self._descriptor, 0, access=self._access))
        return self._mapped[span.start : span.stop]
