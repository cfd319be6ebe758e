"""Jobs, and the executor that runs them in the calling process."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from shardflow.seeds import GlobalState


class Job(NamedTuple):
    """The call `function(shared, *args)`, which yields `(result, is_last)` pairs.

    Workers got the `shared` objects, which hold users' functions, when they started; `args` travel with the job.
    """

    function: Callable[..., Iterator[tuple[Any, bool]]]
    shared: Sequence[Any]
    args: Sequence[Any]
    draws_random: bool = True


class Handle(ABC):
    """A job in progress. It pauses after each result until it is asked for more, so it never blocks its worker."""

    @abstractmethod
    def next(self) -> tuple[Any, bool]:
        """The next result, and whether it is the last."""

    def run_ahead(self, max_bytes: int) -> None:
        """Let the job make about this many bytes of results before they are asked for."""
        return

    @abstractmethod
    def cancel(self) -> None: ...


class Running(Handle):
    """A job in this process. It has the global generators to itself, and hands back the caller's when it pauses."""

    def __init__(self, job: Job, *, keep_callers_state: bool) -> None:
        self._results = job.function(job.shared, *job.args)
        self._draws_random = job.draws_random
        self._keep_callers_state = keep_callers_state and job.draws_random
        self._state: GlobalState | None = None

    def next(self) -> tuple[Any, bool]:
        callers = GlobalState() if self._keep_callers_state else None
        try:
            if self._state:
                self._state.restore()
            result, is_last = next(self._results)
            self._state = GlobalState() if self._draws_random and not is_last else None
            return result, is_last
        finally:
            if callers:
                callers.restore()

    def cancel(self) -> None:
        self._results = iter(())


class Executor:
    """Runs each job in this process, when its result is asked for."""

    workers = 0

    def submit(self, job: Job, worker: int | None = None) -> Handle:
        """Give the job to this worker, or to the first that is free."""
        return Running(job, keep_callers_state=True)


IN_PROCESS = Executor()
