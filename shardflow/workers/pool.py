"""The rank's side of its worker processes."""

import multiprocessing
import os
import resource
import select
import socket
import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from multiprocessing.process import BaseProcess
from time import monotonic
from types import CellType
from typing import Any

import cloudpickle
import pyarrow as pa

from shardflow import wire
from shardflow.errors import WorkerError, cause_of_death
from shardflow.workers import channel
from shardflow.workers.channel import Kind, Message
from shardflow.workers.jobs import Executor, Handle, Job
from shardflow.workers.worker import serve

_MAX_RESULTS_AHEAD = 16
_GRACE_SECONDS = 0.5


class WorkerPool(Executor):
    """Processes that run jobs on the `shared` objects. It needs no thread: results wait in a socket until asked for."""

    def __init__(self, workers: int, shared: Sequence[Any], start_method: str | None, timeout: float) -> None:
        self.workers = workers
        self.timeout = timeout
        self._index_of = {id(item): index for index, item in enumerate(shared)}
        self._numbers = count()
        self._handles: dict[int, _Remote] = {}
        self._processes: list[BaseProcess] = []
        self._orders: list[socket.socket] = []
        self._queue, self._queue_out = channel.socket_pair()
        self._results, results_in = channel.socket_pair()
        sockets = [self._queue, self._queue_out, self._results, results_in]
        self.close = weakref.finalize(self, _stop, os.getpid(), self._processes, self._orders, sockets)
        for end in self._queue, self._queue_out, self._results:
            end.setblocking(False)
        _allow_descriptors_in_flight()
        # Free pages that were shared with a fork would be copied, one by one, when the pool used them again.
        pa.default_memory_pool().release_unused()

        # Forking starts in milliseconds and takes any function, picklable or not.
        context: Any = multiprocessing.get_context(start_method or "fork")
        payload = _with_known_classes(shared) if context.get_start_method() == "fork" else _pickle_shared(shared)
        self._events = select.poll()
        self._events.register(self._results, select.POLLIN)
        for number in range(workers):
            orders, orders_out = channel.socket_pair()
            orders.setblocking(False)
            self._orders.append(orders)
            sockets.append(orders_out)  # held open, so that a dead worker shows as such and not as a failed send
            arguments = number, payload, orders_out, self._queue_out, results_in
            process = context.Process(target=serve, args=arguments, name=f"shardflow-worker-{number}", daemon=True)
            process.start()
            self._processes.append(process)
            self._events.register(process.sentinel, select.POLLIN)

    @property
    def is_open(self) -> bool:
        return self.close.alive

    def submit(self, job: Job, worker: int | None = None) -> Handle:
        number = next(self._numbers)
        memory = channel.store(job._replace(shared=[self._index_of[id(item)] for item in job.shared]))
        handle = self._handles[number] = _Remote(self, number)
        try:
            self.send(Kind.START, number, worker, memory)
        finally:
            os.close(memory)
        return handle

    def send(self, kind: Kind, job: int, worker: int | None, memory: int | None = None) -> None:
        while True:
            with suppress(BlockingIOError):
                return channel.send(self._queue if worker is None else self._orders[worker], kind, job, memory=memory)
            self.collect(0.005)  # the workers may themselves be waiting for room to send

    def collect(self, wait: float = 0) -> None:
        """File the results that have come, waiting up to `wait` seconds for the first."""
        events = self._events.poll(wait * 1000)
        while message := channel.receive(self._results):
            if handle := self._handles.get(message.job):
                handle.accept(message)
            elif message.kind is Kind.RESULT:
                self._tell_to_cancel(message.job, message.worker)
        for number, process in enumerate(self._processes):
            if any(descriptor == process.sentinel for descriptor, _ in events):
                process.join()
                error = WorkerError(f"worker {number} (process {process.pid}) {cause_of_death(process.exitcode)}")
                self.close()
                raise error

    def forget(self, job: int, paused_on: int | None = None) -> None:
        self._handles.pop(job, None)
        if paused_on is not None and self.is_open:
            self._tell_to_cancel(job, paused_on)

    def _tell_to_cancel(self, job: int, worker: int) -> None:
        with suppress(BlockingIOError):  # at worst the worker keeps a paused generator
            channel.send(self._orders[worker], Kind.CANCEL, job)

    def clear(self) -> None:
        """Give up all jobs, and take back those that no worker has begun."""
        while self.is_open and channel.receive(self._queue_out):
            pass
        for handle in list(self._handles.values()):
            handle.cancel()


class _Remote(Handle):
    def __init__(self, pool: WorkerPool, number: int) -> None:
        self._pool = pool
        self._number = number
        self._ready: deque[Message] = deque()
        self._owed = 1
        self._paused_on: int | None = None
        self._result_bytes = 0

    def accept(self, message: Message) -> None:
        self._ready.append(message)
        self._owed -= 1
        self._paused_on = message.worker if message.kind is Kind.RESULT else None
        self._result_bytes = len(message.payload or b"")

    def next(self) -> tuple[Any, bool]:
        deadline = monotonic() + self._pool.timeout
        self._pool.collect()
        while not self._ready:
            self.run_ahead(0)
            if monotonic() > deadline:
                self._pool.close()
                raise WorkerError(f"the workers gave no result in {self._pool.timeout:g} s; a larger timeout may help")
            self._pool.collect(min(1.0, self._pool.timeout))
        message = self._ready.popleft()
        if message.kind is not Kind.RESULT:
            self._pool.forget(self._number)
        result = wire.decode(message.payload)
        if message.kind is Kind.ERROR:
            raise result.rebuild(f"worker {message.worker}")
        return result, message.kind is Kind.LAST_RESULT

    def run_ahead(self, max_bytes: int) -> None:
        wanted = min(_MAX_RESULTS_AHEAD, 1 + max_bytes // max(1, self._result_bytes))
        while self._paused_on is not None and self._owed + len(self._ready) < wanted:
            self._owed += 1
            self._pool.send(Kind.ADVANCE, self._number, self._paused_on)

    def cancel(self) -> None:
        self._pool.forget(self._number, self._paused_on)
        self._paused_on = None


def _with_known_classes(shared: Sequence[Any]) -> Sequence[Any]:
    """A class made inside a function travels by value. Once cloudpickle has seen it here, it comes back as itself."""
    for item in shared:
        function = getattr(item, "function", None)
        for cell in [CellType(function), *(getattr(function, "__closure__", None) or ())]:
            with suppress(Exception):  # an empty cell, or a class that cannot travel anyway
                if isinstance(cell.cell_contents, type):
                    cloudpickle.dumps(cell.cell_contents)
    return shared


def _pickle_shared(shared: Sequence[Any]) -> bytes:
    try:
        return bytes(cloudpickle.dumps(shared))
    except Exception as error:
        for item in shared:
            try:
                cloudpickle.dumps(item)
            except Exception:
                raise TypeError(
                    f"{item!r} cannot be pickled for spawned workers ({error}); use multiprocessing_context='fork'"
                ) from error
        raise


def _allow_descriptors_in_flight() -> None:
    """Linux counts all of a user's descriptors that wait in sockets against each sender's limit on open files."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536)), hard))


def _stop(owner: int, processes: list[BaseProcess], orders: list[socket.socket], others: list[socket.socket]) -> None:
    if os.getpid() != owner:
        return
    for order in orders:
        with suppress(OSError):
            channel.send(order, Kind.STOP)
    deadline = monotonic() + _GRACE_SECONDS
    for process in processes:
        process.join(max(0.0, deadline - monotonic()))
        process.kill()
        process.join()
        process.close()
    for end in *orders, *others:
        end.close()
