"""The processes of one contender, kept alive between its runs."""

import contextlib
import pickle
import socket
import subprocess
import sys
import tempfile
import time
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, Self

import numpy as np
import psutil

from benchmarks import isolation
from benchmarks.checks import Observation
from benchmarks.job import CORES, Job, Timing
from benchmarks.spec import Entry

ROOT = Path(__file__).parents[1]
PEERS_PYTHON = ROOT / ".tools/bench-venv/bin/python"
_OLD_TORCHDATA = ROOT / ".tools/torchdata-0.9"
_TIMEOUT = 900


class ContenderError(Exception):
    """A contender crashed or hung."""


class Team:
    def __init__(self, entry: Entry) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="bench-", ignore_cleanup_errors=True)
        self.scratch = Path(self._folder.name)
        self.idle_bytes = self.peak_bytes = 0
        self._processes: list[psutil.Popen] = []
        self._connections: list[Connection] = []
        python = sys.executable if entry.environment == "ours" else PEERS_PYTHON
        environment = isolation.environment(self.scratch) | {
            "PYTHONPATH": str(_OLD_TORCHDATA if entry.environment == "torchdata-0.9" else ROOT),
            "OMP_NUM_THREADS": str(max(1, CORES // entry.ranks)),
            "ARROW_USER_SIMD_LEVEL": "AVX2",  # shardflow's default, which helps every peer that stands on Arrow
            "WORLD_SIZE": str(entry.ranks),
            "LOCAL_WORLD_SIZE": str(entry.ranks),
        }
        for rank in range(entry.ranks):
            ours, theirs = socket.socketpair()
            with theirs, open(self.scratch / "log", "ab") as log:
                process = psutil.Popen(
                    [python, "-m", "benchmarks.rank", str(theirs.fileno()), entry.contender, self.scratch / "store"],
                    cwd=ROOT,
                    env=environment | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
                    pass_fds=[theirs.fileno()],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                )
            self._processes.append(process)
            self._connections.append(Connection(ours.detach()))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        family = self._family()
        for connection in self._connections:
            connection.close()
        psutil.wait_procs(self._processes, timeout=10)
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self._folder.cleanup()

    def run(self, job: Job, observer: str | None = None, sampling: float = 0) -> Timing:
        """One run. `sampling` is the share of a core to spend on watching memory."""
        self._ask([(job, observer, str(self._notes(rank))) for rank in range(len(self._processes))], 0)
        if sampling:
            self.peak_bytes = self.idle_bytes = self._memory()
        timings = self._ask(["go"] * len(self._processes), sampling)
        start, first, last = zip(*((each.start, each.first_batch, each.last_batch) for each in timings), strict=True)
        return Timing(min(start), max(first), max(last))

    def observed(self) -> list[Observation]:
        """What each rank's observer saw in the latest run that had one."""
        ranks = []
        for rank in range(len(self._processes)):
            batches = []
            with open(self._notes(rank), "rb") as file, contextlib.suppress(EOFError):
                while True:
                    batches.append(pickle.load(file))
            ranks.append(joined(batches))
        return ranks

    def _notes(self, rank: int) -> Path:
        return self.scratch / f"observed{rank}"

    def _ask(self, messages: list[Any], sampling: float) -> list[Any]:
        answers, deadline, pause = {}, time.monotonic() + _TIMEOUT, 0.005 if sampling else 1.0
        try:
            for connection, message in zip(self._connections, messages, strict=True):
                connection.send(message)
            while waiting := [connection for connection in self._connections if connection not in answers]:
                answers |= {connection: connection.recv() for connection in wait(waiting, pause)}  # type: ignore[union-attr]
                if (now := time.monotonic()) > deadline:
                    raise ContenderError(f"no answer in {_TIMEOUT} s")
                if sampling:
                    self.peak_bytes = max(self.peak_bytes, self._memory())
                    pause = max(0.005, (time.monotonic() - now) / sampling)
        except EOFError, OSError:
            raise ContenderError((self.scratch / "log").read_text(errors="replace")[-4000:].strip()) from None
        return [answers[connection] for connection in self._connections]

    def _family(self) -> list[psutil.Process]:
        family: list[psutil.Process] = []
        for process in self._processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                family += [process, *process.children(recursive=True)]
        return family

    def _memory(self) -> int:
        """Proportional set sizes, so that a page that the processes share counts once."""
        total = 0
        for process in self._family():
            with contextlib.suppress(psutil.Error):
                total += process.memory_full_info().pss
        return total


def joined(parts: list[Observation]) -> Observation:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
