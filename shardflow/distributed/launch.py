"""Running a function on gloo ranks: torchrun's, or forks of this process, which need not import torch again."""

import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from shardflow.errors import Failure, PeerError, cause_of_death
from shardflow.threads import thread_count

_GRACE_SECONDS = 3
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def under_torchrun() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def join_torchrun(backend: str) -> None:
    """`init_process_group`, for a job that may be restarted."""
    # torchrun keeps its store over a restart, with the dead ranks' addresses in it, so each attempt takes a prefix.
    store, rank, ranks = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(f"attempt-{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}", store)
    dist.init_process_group(backend, store=store, rank=rank, world_size=ranks)


def on_ranks[Result](work: Callable[[], Result], ranks: int) -> Result | None:
    """Rank 0's `work()`, with the default process group initialised.

    Under torchrun it joins that job, and other ranks return None. Otherwise it starts `ranks` processes that talk over
    loopback, raises the first error among them, and leaves none running, however it ends.
    """
    if under_torchrun():
        join_torchrun("gloo")
        try:
            result = work()
            return None if dist.get_rank() else result
        finally:
            dist.destroy_process_group()
    return work() if ranks == 1 else _fork_ranks(work, ranks)


def _fork_ranks[Result](work: Callable[[], Result], ranks: int) -> Result:
    context = multiprocessing.get_context("fork")
    processes: list[BaseProcess] = []
    answers: list[Connection] = []
    with tempfile.TemporaryDirectory(prefix="shardflow-ranks-") as folder, ExitStack() as stack:
        stack.callback(_stop, processes)
        for rank in range(ranks):
            ours, theirs = context.Pipe(duplex=False)
            answers.append(stack.enter_context(ours))
            with theirs:
                process = context.Process(target=_be_rank, args=(work, rank, ranks, folder, theirs))
                process.start()
            processes.append(process)
        return _await_result(processes, answers)


def _await_result(processes: Sequence[BaseProcess], answers: Sequence[Connection]) -> Any:
    waiting, results = dict(enumerate(answers)), {}
    errors: list[tuple[float, Exception]] = []
    deadline = None
    while waiting and wait(list(waiting.values()), deadline and max(0, deadline - time.monotonic())):
        for rank in [rank for rank, answer in waiting.items() if answer.poll()]:
            try:
                when, results[rank] = waiting.pop(rank).recv()
                if isinstance(results[rank], Failure):
                    errors.append((when, results[rank].rebuild(f"rank {rank}")))
            except EOFError:
                errors.append((0, _death(rank, processes[rank])))
        if errors:  # the others learn of it by themselves, and are given time to remove their files
            deadline = deadline or time.monotonic() + _GRACE_SECONDS
    if errors:
        raise min(errors, key=lambda error: (isinstance(error[1], PeerError), error[0]))[1]
    return results[0]


def _death(rank: int, process: BaseProcess) -> Exception:
    process.join()
    return RuntimeError(f"rank {rank} {cause_of_death(process.exitcode)}")


def _stop(processes: Sequence[BaseProcess]) -> None:
    deadline = time.monotonic() + _GRACE_SECONDS
    try:
        for process in processes:
            process.terminate()
        for process in processes:
            process.join(max(0, deadline - time.monotonic()))
    finally:  # a second Ctrl-C cuts the wait short
        for process in processes:
            process.kill()
            process.join()


def _be_rank(work: Callable[[], Any], rank: int, ranks: int, folder: str, answer: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the launcher hears Ctrl-C too, and sends SIGTERM
    os.register_at_fork(after_in_child=answer.close)  # or this rank's workers would hide its death
    threading.Thread(target=_end_with_launcher, daemon=True).start()
    os.environ.update(LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE=str(ranks), GLOO_SOCKET_IFNAME=_LOOPBACK)
    torch.set_num_threads(thread_count())
    try:
        dist.init_process_group("gloo", store=dist.FileStore(f"{folder}/store", ranks), rank=rank, world_size=ranks)
        result = work()
    except Exception as error:
        result = Failure.of(error)
    sys.stdout.flush()
    with suppress(BrokenPipeError):
        answer.send((time.monotonic(), result))
    if not isinstance(result, Failure):
        threading.Event().wait()  # until all are done: a rank that left early would look dead to a slower one


def _end_with_launcher() -> None:
    launcher = os.getppid()
    while os.getppid() == launcher:
        time.sleep(0.2)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(_GRACE_SECONDS)
    os._exit(1)


@contextmanager
def exit_on_sigterm() -> Iterator[None]:
    """Makes SIGTERM unwind the stack, here and in forked ranks, so that temporary files are removed."""

    def leave(number: int, _: object) -> NoReturn:
        signal.signal(number, signal.SIG_IGN)
        raise SystemExit(128 + number)

    before = signal.signal(signal.SIGTERM, leave)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
