"""The channel on which the loader, the sort and the writers talk to the other ranks, and never hang."""

import contextlib
import ctypes
import enum
import os
import pickle
import time
import warnings
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch.distributed as dist

from shardflow import wire
from shardflow.distributed.group import is_initialised, membership, name_ranks, resolve
from shardflow.distributed.link import Cause, Link
from shardflow.distributed.rendezvous import open_backend
from shardflow.errors import Failure, PeerError

__all__ = ["DEFAULT_TIMEOUT", "Peers", "check_channels", "is_initialised", "membership"]

DEFAULT_TIMEOUT = 1800.0
_ROW_BYTES = 2048
_HEADER_BYTES = 64  # the operation, the sender's arrivals, the message's length and the longest that it sends
_INLINE_BYTES = _ROW_BYTES - _HEADER_BYTES
_CHECK_SECONDS = 0.05


class _Operation(enum.IntEnum):
    RENEW = 1
    GATHER = 2
    EXCHANGE = 3
    MAXIMUM = 4
    SUM = 5


class Peers:
    """The ranks of a group, on a gloo connection of their own that no failure can carry into the user's group.

    Operations are collective, and for one thread at a time. One that a rank will never join, because it failed, left
    or died, raises on the others promptly; one that all ranks joined completes, whatever a rank does afterwards.
    Any error in an operation closes the channel. A rank that is alive but silent is an error after `timeout` seconds.
    """

    def __init__(self, link: Link | None, group: Any, timeout: float) -> None:
        self.rank, self.size = (link.rank, link.size) if link else (0, 1)
        self._link = link
        self._group = group and weakref.ref(group)  # a destroyed group must be free to close its sockets
        self._timeout = timeout
        self._cause: Cause | None = None
        self._next_check = 0.0
        self._finalizer = weakref.finalize(self, _close_link, link, os.getpid())
        _channels.add(self)

    @classmethod
    def alone(cls) -> Peers:
        """A channel of one rank, which needs no process group."""
        return cls(None, None, DEFAULT_TIMEOUT)

    @classmethod
    def connect(cls, group: Any = None, timeout: float = DEFAULT_TIMEOUT) -> Peers:
        """A new channel. The members of `group`, and only they, call this, in the same order for each channel."""
        if membership(group)[1] == 1:
            return cls.alone()
        peers = cls(Link(open_backend(resolve(group), timeout), timeout), group, timeout)
        peers._swap(_Operation.RENEW, b"")  # after this, every rank is listening for the others' farewells
        return peers

    def renew(self) -> Peers:
        """A working channel for the same ranks, whatever became of this one: itself, if it is sound on all."""
        if self.is_open:
            started = time.monotonic()
            try:
                self._swap(_Operation.RENEW, b"")
                return self
            except Exception:
                if time.monotonic() - started >= self._timeout:
                    raise
        if self.size == 1:
            return Peers.alone()
        group = self._group and self._group()
        if not is_initialised() or (self._group and group is None):
            raise PeerError("the process group was destroyed; make a new loader for the new group")
        return Peers.connect(group, self._timeout)

    @property
    def is_open(self) -> bool:
        """False once this rank has failed, left or closed, or has raised for another that did."""
        return self._cause is None

    def gather(self, value: Any) -> list[Any]:
        """Every rank's `value`, in rank order. One round trip if all pickle to under 2 kB."""
        with self.guard():
            if not self._open_link():
                return [value]
            return [wire.decode(message) for message in self._swap(_Operation.GATHER, wire.pack(value))]

    def exchange(self, payloads: Sequence[Any]) -> list[memoryview]:
        """Sends the contiguous buffer `payloads[r]` to rank r, and returns what each rank sent here.

        None is sent as no bytes. Results are writable. This rank's own is not copied unless it is read-only.
        """
        with self.guard():
            if len(payloads) != self.size:
                raise ValueError(f"exchange needs one payload for each of {self.size} ranks, got {len(payloads)}")
            return self._swap(_Operation.EXCHANGE, list(payloads))

    def maximum(self, array: np.ndarray) -> np.ndarray:
        """The element-wise maximum of an integer array of the same shape on every rank, as int64."""
        return self._reduce(_Operation.MAXIMUM, array, np.maximum, dist.ReduceOp.MAX)

    def sum(self, array: np.ndarray) -> np.ndarray:
        """The element-wise sum of an integer array of the same shape on every rank, as int64."""
        return self._reduce(_Operation.SUM, array, np.add, dist.ReduceOp.SUM)

    def arrive(self) -> None:
        """Says, without waiting, that this rank's data was produced without error. `wait_for_all` comes next."""
        if link := self._open_link():
            link.arrive()

    def wait_for_all(self) -> None:
        """Returns when every rank has arrived, even if it has gone since. Raises if one went without arriving."""
        with self.guard():
            if link := self._open_link():
                link.wait_for_arrivals()

    def linger(self, seconds: float) -> None:
        """Instead of `wait_for_all`, where the others may need this rank elsewhere before they can arrive."""
        with self.guard():
            if link := self._open_link():
                link.linger(seconds)

    def check(self) -> None:
        """Raises the error of a rank that has failed. It sends nothing, and is cheap enough to call for each batch."""
        if self._link and (now := time.monotonic()) >= self._next_check:
            self._next_check = now + _CHECK_SECONDS
            with self.guard():
                self._link.raise_failure()

    def fail(self, error: BaseException) -> None:
        """Closes the channel, so that ranks that wait for this one raise `error`. Only the first cause counts."""
        if self.is_open:
            self._end(Cause(self.rank, Failure.of(error)))

    def leave(self) -> None:
        """Closes the channel, so that ranks that wait for this one raise a PeerError that says it left."""
        if self.is_open:
            self._end(Cause(self.rank))

    def close(self) -> None:
        """Frees the sockets and threads, without waiting for other ranks. To them it is the same as `leave`."""
        self.leave()

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """Calls `leave` if the generator around the block is closed, and `fail` on any other exception."""
        try:
            yield
        except GeneratorExit:
            self.leave()
            raise
        except BaseException as error:
            self.fail(error)
            raise

    def _end(self, cause: Cause) -> None:
        link, self._link = self._link, None
        self._cause = (link and link.cause) or cause
        if detached := self._finalizer.detach():
            _close_link(link, detached[2][1], cause)

    def _open_link(self) -> Link | None:
        if self._cause is None:
            return self._link
        if self._cause.rank != self.rank or self._cause.failure:
            raise self._cause.error()
        raise PeerError("this rank has closed its channel to the other ranks")

    def _reduce(self, operation: _Operation, array: np.ndarray, combine: np.ufunc, op: Any) -> np.ndarray:
        with self.guard():
            result = np.asarray(array).astype(np.int64, order="C", casting="safe")
            small = result.nbytes < _INLINE_BYTES // 2
            mine = pickle.dumps((result.shape, result.tobytes() if small else None))
            shapes, values = zip(*map(pickle.loads, self._swap(operation, mine)), strict=True)
            if len(set(shapes)) > 1:
                raise PeerError(f"the ranks reduce arrays of different shapes: {shapes}")
            if small:
                return combine.reduce([np.frombuffer(value, np.int64) for value in values]).reshape(result.shape)
            if self._link:
                self._link.all_reduce(result, op)
            return result

    def _swap(self, operation: _Operation, payloads: Any) -> list[memoryview]:
        """Sends a list of buffers, one a rank, or one buffer to all.

        Every operation starts with rows of one size, which carry small messages and announce large ones. Ranks that
        are out of step find out there, where gloo would abort on a message longer than its receiver expects.
        """
        with self.guard():
            link = self._open_link()
            messages = (
                list(map(_as_bytes, payloads)) if isinstance(payloads, list) else [_as_bytes(payloads)] * self.size
            )
            own = messages[self.rank]
            own = own if own.flags.writeable else own.copy()
            if link is None:
                return [own.data]
            messages[self.rank] = own[:0]
            rows = np.zeros((self.size, _ROW_BYTES), np.uint8)
            headers = rows.view(np.int64)
            headers[:, :3] = operation, link.arrivals, 0
            headers[:, 2] = lengths = [len(message) for message in messages]
            headers[:, 3] = max(lengths)
            for row, message in zip(rows, messages, strict=True):
                if len(message) <= _INLINE_BYTES:
                    row[_HEADER_BYTES : _HEADER_BYTES + len(message)] = message
            rows = link.all_to_all(rows)
            operations, arrivals, lengths, longest = rows.view(np.int64)[:, :4].T.tolist()
            self._require_same_step(link, operations, arrivals)
            received = [row[_HEADER_BYTES : _HEADER_BYTES + length] for row, length in zip(rows, lengths, strict=True)]
            if max(longest) > _INLINE_BYTES:
                large = {rank: _as_bytes(wire.allocate(n)) for rank, n in enumerate(lengths) if n > _INLINE_BYTES}
                with warnings.catch_warnings():  # torch warns of read-only buffers, which a send only reads
                    warnings.filterwarnings("ignore", "The given NumPy array is not writable")
                    link.transfer({r: m for r, m in enumerate(messages) if len(m) > _INLINE_BYTES}, large)
                received = [large.get(rank, message) for rank, message in enumerate(received)]
            received[self.rank] = own
            return [message.data for message in received]

    def _require_same_step(self, link: Link, operations: list[int], arrivals: list[int]) -> None:
        if len(set(operations)) == len(set(arrivals)) == 1:
            return
        if _Operation.RENEW in operations:  # that rank has gone on to the next epoch
            link.cause = Cause(operations.index(_Operation.RENEW))
            raise link.cause.error()
        others = [rank for rank, operation in enumerate(operations) if operation != operations[self.rank]]
        raise PeerError(
            f"{name_ranks(others) if others else 'another rank'} is at a different point than rank {self.rank}; "
            "every rank must run the same chain, and iterate its loaders in the same order"
        )


_channels: weakref.WeakSet[Peers] = weakref.WeakSet()
os.register_at_fork(after_in_child=_channels.clear)


def check_channels(group: Any) -> None:
    """Raises the error of a rank that has failed on any open channel over `group`."""
    for peers in list(_channels):
        if peers._link and resolve(peers._group and peers._group()) is group:
            with peers.guard():
                peers._link.raise_failure()


def _as_bytes(buffer: Any) -> np.ndarray:
    return np.empty(0, np.uint8) if buffer is None else np.frombuffer(buffer, np.uint8)


def _close_link(link: Link | None, owner: int, cause: Cause | None = None) -> None:
    if link is None:
        return
    if os.getpid() == owner:
        link.close(cause or Cause(link.rank))
    else:  # a forked child shares the sockets but not gloo's threads, so it must never run gloo's destructors
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(link))
