"""The requests that are under way ahead of a reader: how many there may be, and when their work starts."""

from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import islice
from typing import Generic, TypeVar

from shardflow.storage.remote import CONNECTIONS
from shardflow.threads import thread_count

Result = TypeVar("Result")

RAMP_FACTOR = 8
MAX_REQUESTS = 4 * CONNECTIONS


@dataclass
class Ramp:
    """How many requests a reader may have under way. It grows with each result taken, so a look costs little."""

    requests: int = 1

    def grow(self) -> None:
        self.requests = min(self.requests * RAMP_FACTOR, MAX_REQUESTS)


@dataclass
class Job(Generic[Result]):
    """Work in the CPU pool, or a download that will put it there."""

    nbytes: int
    working: Future[Result] | None = None
    fetching: Future[Future[Result]] | None = None
    turn: Future[None] | None = None
    """What the work awaits, if it will take `growth` bytes more than its download."""
    growth: int = 0

    def result(self) -> Result:
        working = self.fetching.result() if self.fetching else self.working
        assert working
        return working.result()

    def is_done(self) -> bool:
        if self.fetching:
            return self.fetching.done() and (self.fetching.exception() is not None or self.fetching.result().done())
        return self.working is not None and self.working.done()

    def cancel(self) -> None:
        for future in (self.fetching, self.working):
            if future:
                future.cancel()


class Jobs(Generic[Result]):
    """Jobs in order. Only those near the front are unpacked, so that `max_bytes` has room for more downloads."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes, self._nbytes = max_bytes, 0
        self._jobs: deque[Job[Result]] = deque()

    def __len__(self) -> int:
        return len(self._jobs)

    @property
    def first(self) -> Job[Result]:
        return self._jobs[0]

    @property
    def is_full(self) -> bool:
        return self._nbytes > self._max_bytes and len(self) > 1

    def append(self, job: Job[Result]) -> None:
        self._jobs.append(job)
        self._nbytes += job.nbytes
        self._give_turns()

    def drop_first(self) -> None:
        self._nbytes -= self._jobs.popleft().nbytes
        self._give_turns()

    def cancel(self) -> None:
        for job in self._jobs:
            job.cancel()

    def _give_turns(self) -> None:
        for job in islice(self._jobs, thread_count() + 1):
            if job.turn and not job.turn.done() and (job is self.first or not self.is_full):
                job.nbytes += job.growth
                self._nbytes += job.growth
                job.turn.set_result(None)
