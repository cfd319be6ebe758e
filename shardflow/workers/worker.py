"""The life of one worker process. It owns no cursor and joins no collective."""

import gc
import multiprocessing
import os
import pickle
import select
import signal
import socket
import threading
from collections.abc import Sequence
from typing import Any

import torch

from shardflow import threads, wire
from shardflow.errors import Failure, add_context
from shardflow.workers import channel
from shardflow.workers.channel import Kind, Message
from shardflow.workers.jobs import Job, Running


def serve(
    number: int, shared: Sequence[Any] | bytes, orders: socket.socket, queue: socket.socket, results: socket.socket
) -> None:
    """Run jobs from this worker's own `orders` and, when it has none, from the `queue` that all workers share."""
    gc.freeze()  # a collection would copy the forked heap, and finalise objects that belong to the rank
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the trainer's to handle
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    torch.set_num_threads(1)
    threads.limit_threads(1)

    worker = _Worker(number, shared, results)
    inbox = select.poll()
    for source in orders, queue:
        source.setblocking(False)
        inbox.register(source, select.POLLIN)
    while True:
        message = channel.receive(orders) or channel.receive(queue)
        if message is None:
            inbox.poll()
        elif message.kind is Kind.STOP:
            return
        else:
            worker.handle(message)


def _exit_with_parent() -> None:
    parent, parent_id = multiprocessing.parent_process(), os.getppid()
    assert parent
    # The parent's other children can hold its sentinel open, so the process id is watched too.
    while parent.is_alive() and os.getppid() == parent_id:
        parent.join(0.5)
    os._exit(1)


class _Worker:
    def __init__(self, number: int, shared: Sequence[Any] | bytes, results: socket.socket) -> None:
        self._number = number
        self._shared = shared
        self._results = results
        self._paused: dict[int, Running] = {}

    def handle(self, message: Message) -> None:
        try:
            running = self._start(message) if message.kind is Kind.START else self._paused.pop(message.job, None)
            if running is None or message.kind is Kind.CANCEL:
                return
            result, is_last = running.next()
            kind, memory = Kind.LAST_RESULT if is_last else Kind.RESULT, _store_result(result)
            if not is_last:
                self._paused[message.job] = running
        except Exception as error:
            kind, memory = Kind.ERROR, channel.store(Failure.of(error))
        channel.send(self._results, kind, message.job, self._number, memory)
        os.close(memory)

    def _start(self, message: Message) -> Running:
        if isinstance(self._shared, bytes):  # loaded here, so that a failure reaches the trainer as an error
            self._shared = pickle.loads(self._shared)
        job: Job = wire.decode(message.payload)
        return Running(job._replace(shared=[self._shared[index] for index in job.shared]), keep_callers_state=False)


def _store_result(result: Any) -> int:
    try:
        return channel.store(result)
    except (TypeError, pickle.PicklingError) as error:
        add_context(error, "records that leave a worker must be picklable; change them, or use num_workers=0")
        raise
