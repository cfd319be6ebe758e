"""A private gloo connection whose waits can be interrupted, and whose ranks say why they go.

Gloo moves a message only once its receiver has asked for it. So each rank asks, at the start, for one farewell from
every other and for their next arrival. Those are then written without waiting for anybody, reach their buffer even if
the sender exits at once, and are seen by looking at that memory.
"""

import contextlib
import pickle
import struct
import time
import zlib
from collections.abc import Callable, Iterable
from concurrent import futures
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

import numpy as np
import torch

from shardflow.distributed.group import disconnected, name_ranks
from shardflow.distributed.rendezvous import ticks
from shardflow.errors import Failure, PeerError

_DATA, _FAREWELL, _ARRIVAL, _NEVER_SENT = range(4)  # gloo tags
_FAREWELL_BYTES = 32 * 1024
_SEAL = struct.Struct("<II")  # length and checksum, which tell a whole farewell from one that is still arriving
_POLL = timedelta(milliseconds=50)
_FLUSH_SECONDS = 1.0
_LINGER_SECONDS = 0.025
_FOREVER = timedelta(days=365)  # deadlines are kept here, where they can name the silent rank
_PIECE_BYTES = 1 << 30


@dataclass(frozen=True)
class Cause:
    """Why a link closed: `rank` raised `failure` or, with none, left."""

    rank: int
    failure: Failure | None = None

    def error(self) -> Exception:
        if self.failure:
            return self.failure.rebuild(f"rank {self.rank}")
        return PeerError(
            f"rank {self.rank} left the loop early, while other ranks still wait for it. "
            "Every rank must take the same number of steps, or break at the same one"
        )


class Link:
    """Collectives on bytes. After any error the caller must `close`, which tells the other ranks."""

    def __init__(self, backend: Any, timeout: float) -> None:
        self.rank: int = backend.rank()
        self.size: int = backend.size()
        self.arrivals = 0
        self.cause: Cause | None = None  # set when another rank's farewell ends this link
        self._backend = backend
        self._timeout = timeout
        self._others = [(self.rank + step) % self.size for step in range(1, self.size)]
        self._completed = 0
        # Gloo's handles keep its sockets and threads alive, so none is held in a local that a traceback could keep.
        self._unfinished: list[Any] = []
        self._waiter = futures.ThreadPoolExecutor(1, "shardflow-link")
        self._farewells = np.zeros((self.size, _FAREWELL_BYTES), np.uint8)
        self._farewell_receives = self._post(backend.recv, _FAREWELL, self._farewells.__getitem__)
        self._arrived = np.zeros((self.size, 1), np.int64)
        self._arrival_messages = [self._post(backend.recv, _ARRIVAL, self._arrived.__getitem__)]

    def all_to_all(self, rows: np.ndarray) -> np.ndarray:
        """Sends row r to rank r, and returns the row that each rank sent here. No row may start with a zero."""
        received = np.zeros_like(rows)
        tensors = torch.from_numpy(received), torch.from_numpy(rows)
        self._unfinished = [self._backend.alltoall_base(*tensors, [], [], _FOREVER)]
        self._await_collective(lambda: np.flatnonzero(received[:, 0] == 0).tolist())
        return received

    def all_reduce(self, array: np.ndarray, op: Any) -> None:
        """Reduces `array` in place. All ranks must be known to pass the same shape."""
        self._unfinished = [self._backend.allreduce([torch.from_numpy(array)], op, _FOREVER)]
        self._await_collective(list)

    def transfer(self, outgoing: dict[int, np.ndarray], incoming: dict[int, np.ndarray]) -> None:
        """Sends and fills byte arrays, by rank, without copying them. Both ends must know each length."""
        try:
            for post, arrays in ((self._backend.recv, incoming), (self._backend.send, outgoing)):
                for rank in self._others:
                    for start in range(0, len(arrays.get(rank, ())), _PIECE_BYTES):
                        piece = torch.from_numpy(arrays[rank][start : start + _PIECE_BYTES])
                        self._unfinished.append(post([piece], rank, _DATA))
        except RuntimeError as error:
            raise self._diagnose(error)  # noqa: B904 (it has its own cause, the traceback on the other rank)
        # A point-to-point wait cannot be polled (its timeout cuts the connection), so a thread does it.
        done = self._waiter.submit(self._wait_for_transfer)
        self._await(lambda: bool(futures.wait([done], _POLL.total_seconds()).done), done.result, list)

    def arrive(self) -> None:
        """Tells every rank, without waiting, that this one has reached the next meeting point."""
        self.arrivals += 1
        count = np.array([self.arrivals], np.int64)
        # Asking for the next arrival first means that a rank that has seen this one can send its next at once.
        following = self._post(self._backend.recv, _ARRIVAL, self._arrived.__getitem__)
        sends = self._post(self._backend.send, _ARRIVAL, lambda _: count)
        self._arrival_messages = [self._arrival_messages[-1], sends, following]
        self._flush(sends)

    def wait_for_arrivals(self) -> None:
        """Returns when every rank has arrived as often as this one."""
        absent = self._absent
        for probe in ticks(self._timeout):
            # Read before the arrivals, which a rank sends before it goes.
            gone = {*self._read_farewells(), *(disconnected(self._backend, absent()) if probe else ())}
            missing = absent()
            if not missing:
                return
            if gone.intersection(missing):
                raise self._diagnose(None, missing)
        raise self._silence(absent())

    def linger(self, seconds: float) -> None:
        """Waits a while for the others to arrive or leave. Raises only the error of one that fails first."""
        for _ in ticks(seconds):
            farewells = self._read_farewells()
            missing = self._absent()
            if any(rank in farewells and farewells[rank][1].failure for rank in missing):
                self.raise_failure()
            if all(rank in farewells for rank in missing):
                return

    def _absent(self) -> list[int]:
        return [rank for rank in sorted(self._others) if self._arrived[rank, 0] < self.arrivals]

    def raise_failure(self) -> None:
        """Raises the error of a rank that has failed, if there is one."""
        for _, cause in self._read_farewells().values():
            if cause.failure:
                self.cause = cause
                raise cause.error()

    def close(self, cause: Cause) -> None:
        """Says farewell and frees the sockets and threads."""
        message = _seal(self._completed, self.cause or cause)
        self._flush(self._post(self._backend.send, _FAREWELL, lambda _: message))
        # A rank that writes to a closed socket drops what it has not read from it, so give its reader thread a moment.
        for _ in ticks(_LINGER_SECONDS):
            if len(self._read_farewells()) == len(self._others):
                break
        if self._unfinished:
            # Gloo has no abort, but a receive that times out fails all that is pending, which frees its threads.
            for work in self._post(self._backend.recv, _NEVER_SENT, lambda _: message):
                with contextlib.suppress(RuntimeError):
                    work.wait(timedelta(milliseconds=1))
        self._waiter.shutdown()
        del self._backend, self._unfinished, self._farewell_receives, self._arrival_messages

    def _post(self, post: Callable[..., Any], tag: int, array_for: Callable[[int], np.ndarray]) -> list[Any]:
        """Starts a send to, or a receive from, every rank that is still connected."""
        works = []
        for rank in self._others:
            with contextlib.suppress(RuntimeError):
                works.append(post([torch.from_numpy(array_for(rank))], rank, tag))
        return works

    def _flush(self, sends: list[Any]) -> None:
        """Lets small sends reach the kernel. That is at once, unless they queue behind data for a stalled rank."""
        deadline = time.monotonic() + _FLUSH_SECONDS
        for work in sends:
            with contextlib.suppress(RuntimeError):
                work.wait(timedelta(seconds=max(0.001, deadline - time.monotonic())))

    def _wait_for_transfer(self) -> None:
        for index in range(len(self._unfinished)):
            self._unfinished[index].wait(_FOREVER)

    def _await_collective(self, silent: Callable[[], list[int]]) -> None:
        self._await(lambda: finishes_soon(self._unfinished[0]), lambda: self._unfinished[0].wait(), silent)

    def _await(self, poll: Callable[[], bool], result: Callable[[], Any], silent: Callable[[], list[int]]) -> None:
        deadline = time.monotonic() + self._timeout
        while not poll():
            # A rank that finished this operation before it went has already sent its part.
            if any(completed <= self._completed for completed, _ in self._read_farewells().values()):
                raise self._diagnose(None)
            if time.monotonic() > deadline:
                raise self._silence(silent())
        try:
            result()
        except RuntimeError as error:
            raise self._diagnose(error)  # noqa: B904 (it has its own cause, the traceback on the other rank)
        self._unfinished.clear()
        self._completed += 1

    def _read_farewells(self) -> dict[int, tuple[int, Cause]]:
        """For each rank that has gone: how many operations it completed, and why it went."""
        farewells = {}
        for rank in np.flatnonzero(self._farewells[:, :4].view(np.uint32)).tolist():
            length, checksum = _SEAL.unpack_from(self._farewells[rank].data)
            body = self._farewells[rank, _SEAL.size : _SEAL.size + length].tobytes()
            if zlib.crc32(body) == checksum:
                farewells[rank] = pickle.loads(zlib.decompress(body))
        return farewells

    def _diagnose(self, error: Exception | None, suspects: Iterable[int] | None = None) -> Exception:
        """The first cause of a broken operation: a failure, else a death, else a rank that left."""
        closed = disconnected(self._backend, self._others if suspects is None else suspects)
        farewells = self._read_farewells()
        causes = [cause for _, cause in sorted(farewells.values(), key=lambda farewell: farewell[0])]
        failures = [cause for cause in causes if cause.failure]
        if not failures and (dead := sorted(set(closed) - set(farewells))):
            return PeerError(f"{name_ranks(dead)} died or exited while other ranks wait for it; see its own output")
        if not causes:
            return PeerError(f"the connection to another rank broke: {error}")
        blamed = [cause for cause in causes if suspects is None or cause.rank in suspects]
        self.cause = (failures or blamed or causes)[0]
        return self.cause.error()

    def _silence(self, ranks: list[int]) -> PeerError:
        who = name_ranks(ranks) if ranks else "another rank"
        return PeerError(f"{who} did not answer within {self._timeout:g} s; if it is only slow, raise `timeout`")


def finishes_soon(work: Any) -> bool:
    """Waits a moment for a gloo collective, and says whether it has ended, well or badly."""
    try:
        return work.wait(_POLL)
    except RuntimeError:
        return work.is_completed()


def _seal(completed: int, cause: Cause) -> np.ndarray:
    body = zlib.compress(pickle.dumps((completed, cause)))
    if cause.failure and len(body) > _FAREWELL_BYTES - _SEAL.size:
        return _seal(completed, replace(cause, failure=_shorten(cause.failure)))
    return np.frombuffer(bytearray(_SEAL.pack(len(body), zlib.crc32(body)) + body), np.uint8)


def _shorten(failure: Failure) -> Failure:
    """A smaller form of an error that carries much data: first with its type and the start of its text, then less."""
    summary, trace = failure.summary[:2000], failure.trace[:4000]
    if failure.pickled and (summary, trace) != (failure.summary, failure.trace):
        with contextlib.suppress(Exception):  # not every exception can be made from a message
            error = pickle.loads(failure.pickled)
            return Failure(Failure.of(type(error)(str(error)[:2000])).pickled, summary, trace)
    return Failure(None, summary, trace)
