"""Run a function on real gloo ranks, cheaply: they are forked from a server that has imported torch already.

Ranks are kept between calls, one set for each world size, until a call on them raises.
"""

import atexit
import contextlib
import faulthandler
import gc
import importlib
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from multiprocessing.connection import Connection, wait
from pathlib import Path

import cloudpickle

from shardflow.errors import Failure

_ROOT = Path(__file__).parents[2]
_PRELOADED = ["torch.distributed", "pyarrow.parquet", "pyarrow.compute", "fsspec", "pytest", "hypothesis"]


@dataclass(frozen=True)
class Died:
    """Stands for the result of a rank whose process ended before it answered."""

    rank: int


def run_ranks(world_size: int, fn: Callable, *args, timeout=60, fresh=False, errors="raise") -> list:
    """Each rank's `fn(*args)`, with the default group initialised and the caller's environment and folder.

    `fresh=True` uses processes of this call's own, for tests that kill ranks or break the group.
    `errors="return"` puts a rank's exception, or `Died`, in its place in the list; otherwise the first is raised.
    A rank that has not answered after `timeout` seconds fails the test, with its stack.
    """
    ranks = (None if fresh else _idle.pop(world_size, None)) or _Ranks(world_size)
    reusable = False
    try:
        results, faults = ranks.call(fn, args, timeout, stop_at_fault=errors == "raise")
        reusable = not fresh and not faults
    finally:
        if reusable:
            _idle[world_size] = ranks
        else:
            ranks.kill()
    if faults and errors == "raise":
        raise faults[0] if isinstance(faults[0], Exception) else AssertionError(f"rank {faults[0].rank} died")
    return results


class _Ranks:
    def __init__(self, world_size):
        self._folder = tempfile.TemporaryDirectory(prefix="ranks-")
        self._connections, self._pids = [], []
        for rank in range(world_size):
            ours, theirs = socket.socketpair()
            with theirs:
                socket.send_fds(_fork_server(), [b"."], [theirs.fileno()])
            connection = Connection(ours.detach())
            connection.send((rank, world_size, self._folder.name))
            self._connections.append(connection)
        self._pids = [connection.recv() for connection in self._connections]

    def call(self, fn, args, timeout, stop_at_fault):
        job = cloudpickle.dumps((fn, args))
        for connection in self._connections:
            connection.send((dict(os.environ), os.getcwd(), sys.path, job))
        waiting = {connection: rank for rank, connection in enumerate(self._connections)}
        results, faults = [None] * len(waiting), []
        deadline = time.monotonic() + timeout
        while waiting and not (faults and stop_at_fault):
            ready = wait(list(waiting), max(0, deadline - time.monotonic()))
            if not ready:
                raise AssertionError(
                    f"no answer in {timeout} s; others gave {faults}\n{self._stacks(waiting.values())}"
                )
            for connection in ready:
                rank = waiting.pop(connection)
                try:
                    returned, value = cloudpickle.loads(connection.recv_bytes())
                    results[rank] = value if returned else value.rebuild(f"test rank {rank}")
                except EOFError, ConnectionResetError:
                    returned, results[rank] = False, Died(rank)
                if not returned:
                    faults.append(results[rank])
        return results, faults

    def _stacks(self, ranks):
        for rank in ranks:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pids[rank], signal.SIGUSR2)
        time.sleep(0.5)
        return "\n".join(f"--- rank {rank}\n{Path(self._folder.name, f'stack{rank}').read_text()}" for rank in ranks)

    def kill(self):
        for pid, connection in zip(self._pids, self._connections, strict=True):
            with contextlib.suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)
            connection.close()
        self._folder.cleanup()


_idle: dict[int, _Ranks] = {}


@cache
def _fork_server():
    ours, theirs = socket.socketpair()
    with theirs:
        command = [sys.executable, "-c", f"from tests.support.ranks import _serve; _serve({theirs.fileno()})"]
        server = subprocess.Popen(command, cwd=_ROOT, pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL)

    @atexit.register
    def stop():
        while _idle:
            _idle.popitem()[1].kill()
        ours.close()
        server.kill()
        server.wait()

    return ours


def _serve(descriptor):
    for name in _PRELOADED:
        importlib.import_module(name)
    multiprocessing.set_start_method("fork")  # for torch's DataLoader, which is given local functions
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    requests = socket.socket(fileno=descriptor)
    while descriptors := socket.recv_fds(requests, 1, 1)[1]:
        if os.fork() == 0:
            try:
                requests.close()
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                os.setpgid(0, 0)  # so that a rank's workers can be ended with it
                _be_rank(Connection(descriptors[0]))
            except EOFError:
                pass
            except BaseException:
                sys.excepthook(*sys.exc_info())
            finally:
                os._exit(0)
        os.close(descriptors[0])


def _be_rank(connection):
    import torch
    import torch.distributed as dist

    rank, world_size, folder = connection.recv()
    os.set_inheritable(connection.fileno(), False)
    os.register_at_fork(after_in_child=connection.close)  # or a rank's workers would hide its death
    faulthandler.register(signal.SIGUSR2, os.open(f"{folder}/stack{rank}", os.O_WRONLY | os.O_CREAT))
    connection.send(os.getpid())
    launcher = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": world_size, "LOCAL_WORLD_SIZE": world_size}
    launcher = {name: str(value) for name, value in launcher.items()} | {"GLOO_SOCKET_IFNAME": "lo"}
    os.environ.update(launcher)
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=world_size)
    dist.barrier()
    while True:
        environment, directory, sys.path[:], job = connection.recv()
        os.environ.clear()
        os.environ.update(environment | launcher)
        os.chdir(directory)
        answer = _answer(job)
        sys.stdout.flush()
        connection.send_bytes(answer)


def _answer(job):
    try:
        fn, args = cloudpickle.loads(job)
        return cloudpickle.dumps((True, fn(*args)))
    except BaseException as error:
        return cloudpickle.dumps((False, Failure.of(error)))
