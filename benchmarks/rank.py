"""A contender's process: it does its imports, joins its process group, and then runs jobs until it is hung up on."""

import contextlib
import importlib
import multiprocessing
import os
import pickle
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection
from typing import Any

from benchmarks import checks
from benchmarks.job import Timing


def consume(batches: Iterable[Any], look: Callable[[Any], None]) -> Timing:
    start = time.monotonic()
    first = last = 0.0
    for batch in batches:
        last = time.monotonic()
        first = first or last
        look(batch)
    return Timing(start, first, last)


@contextlib.contextmanager
def recorder(observer: str | None, path: str) -> Iterator[Callable[[Any], None]]:
    """Writes what `observer` sees in each batch to a file, where it adds nothing to this process's memory."""
    if observer is None:
        yield lambda _: None
        return
    with open(path, "wb") as file:
        yield lambda batch: pickle.dump(getattr(checks, observer)(batch), file)


def join_group(store: str) -> Callable[[], Any]:
    """Returns the barrier at which the ranks start a run together."""
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if size == 1:
        return lambda: None
    import torch.distributed as dist  # not every contender stands on torch, or should pay for its memory

    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=size)
    return dist.barrier


def serve(connection: Connection, contender: str, store: str) -> None:
    module, function = contender.split(".")
    prepare = getattr(importlib.import_module(f"benchmarks.contenders.{module}"), function)
    barrier = join_group(store)
    with contextlib.suppress(EOFError):
        while True:
            job, observer, path = connection.recv()
            batches = prepare(job)
            connection.send("ready")
            connection.recv()
            with recorder(observer, path) as look:
                barrier()
                timing = consume(batches, look)
            del batches
            connection.send(timing)


if __name__ == "__main__":
    multiprocessing.set_start_method("fork")  # by default each of a peer's workers would import torch on the clock
    serve(Connection(int(sys.argv[1])), *sys.argv[2:])
