"""The requests that are under way ahead of a reader: how many there may be, and when their work starts."""

from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import islice

from shardflow.storage.remote import CONNECTIONS
from shardflow.threads import pool_size, thread_count

RAMP_FACTOR = 8
MAX_REQUESTS = 4 * CONNECTIONS


@dataclass
class Ramp:
    """How many requests a reader may have under way. It grows with each result taken, so a look costs little."""

    requests: int = 1
    is_busy: bool = False
    """The caller computes without pause, as a sort does. A trainer waits for its device, and leaves its core free."""

    def grow(self) -> None:
        self.requests = min(self.requests * RAMP_FACTOR, MAX_REQUESTS)

    @property
    def local_requests(self) -> int:
        """Local reads have no latency to hide, and results that wait fall out of the CPU's caches."""
        cores = thread_count()
        return 0 if self.is_busy and cores == 1 else min(self.requests, 2 * cores)


@dataclass
class Turn:
    """What the work on a download awaits, if it will take `growth` more bytes."""

    growth: int
    given: Future[None] = field(default_factory=Future)


@dataclass
class Pending[Result]:
    """Work in the CPU pool, or a download that will put it there."""

    nbytes: int
    working: Future[Result] | None = None
    fetching: Future[Future[Result]] | None = None
    turn: Turn | None = None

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


class Backlog[Result]:
    """Requests in order. Only those near the front are unpacked, so that `max_bytes` has room for more downloads."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes, self._nbytes = max_bytes, 0
        self._queue: deque[Pending[Result]] = deque()

    def __len__(self) -> int:
        return len(self._queue)

    @property
    def first(self) -> Pending[Result]:
        return self._queue[0]

    @property
    def is_full(self) -> bool:
        return self._nbytes > self._max_bytes and len(self) > 1

    def append(self, pending: Pending[Result]) -> None:
        self._queue.append(pending)
        self._nbytes += pending.nbytes
        self._give_turns()

    def drop_first(self) -> None:
        self._nbytes -= self._queue.popleft().nbytes
        self._give_turns()

    def cancel(self) -> None:
        for pending in self._queue:
            pending.cancel()

    def _give_turns(self) -> None:
        for pending in islice(self._queue, _front_length()):
            if (turn := pending.turn) and not turn.given.done() and (pending is self.first or not self.is_full):
                pending.nbytes += turn.growth
                self._nbytes += turn.growth
                turn.given.set_result(None)


def _front_length() -> int:
    """Enough to fill the pool and, on one core, to unpack a result while the one before it is used."""
    return max(2, pool_size())
