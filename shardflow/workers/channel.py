"""Messages between a rank and its workers: a small header, and at most one buffer of anonymous shared memory.

The memory has no name, so nothing is left to clean up after a kill, and the size of /dev/shm does not limit it.
"""

import os
import socket
import struct
from enum import IntEnum
from typing import Any, NamedTuple

from shardflow import wire

_HEADER = struct.Struct("qqq")


class Kind(IntEnum):
    START = 0
    ADVANCE = 1
    CANCEL = 2
    STOP = 3
    RESULT = 4
    LAST_RESULT = 5
    ERROR = 6


class Message(NamedTuple):
    kind: Kind
    job: int
    worker: int
    payload: memoryview | None


def socket_pair() -> tuple[socket.socket, socket.socket]:
    # Datagrams arrive whole, so several workers can share one socket.
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)


def store(value: Any) -> int:
    """The descriptor of new shared memory that holds `value`."""
    parts = wire.encode(value)
    descriptor = wire.anonymous_file("shardflow")
    with open(descriptor, "wb", closefd=False) as memory:
        memory.writelines(parts)
    return descriptor


def send(channel: socket.socket, kind: Kind, job: int = 0, worker: int = 0, memory: int | None = None) -> None:
    header = _HEADER.pack(kind, job, worker)
    if memory is None:
        channel.send(header)
    else:
        socket.send_fds(channel, [header], [memory])


def receive(channel: socket.socket) -> Message | None:
    """The next message on a non-blocking socket, if there is one."""
    try:
        header, descriptors, _, _ = socket.recv_fds(channel, _HEADER.size, 1)
    except BlockingIOError:
        return None
    kind, job, worker = _HEADER.unpack(header)
    return Message(Kind(kind), job, worker, _load(descriptors[0]) if descriptors else None)


def _load(descriptor: int) -> memoryview:
    # A mapping would cost a descriptor for as long as the user holds a batch, and its page faults cost a copy's time.
    with open(descriptor, "rb") as memory:
        buffer = wire.allocate(os.fstat(descriptor).st_size)
        memory.seek(0)
        memory.readinto(buffer)
    return buffer
