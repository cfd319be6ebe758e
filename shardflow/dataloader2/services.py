"""Reading services. The four built in are plain settings; a user's own gets its hooks called."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.utils.data import IterDataPipe

from shardflow import seeds


@dataclass(frozen=True)
class WorkerInfo:
    num_workers: int
    worker_id: int


class SeedGenerator:
    """Seeds for one epoch. Shared ones are the same in every rank and worker; the others differ in each."""

    def __init__(self, shared: int, *place: int) -> None:
        self._shared, self._place = shared, place
        self._drawn = [0, 0]

    def generate_shared_seed(self) -> int:
        self._drawn[0] += 1
        return seeds.derive(self._shared, self._drawn[0]) >> 1

    def generate_seed(self) -> int:
        self._drawn[1] += 1
        return seeds.derive(self._shared, self._place, self._drawn[1]) >> 1

    def spawn(self, worker_id: int) -> SeedGenerator:
        return SeedGenerator(self._shared, *self._place, worker_id)


InitFn = Callable[[IterDataPipe, WorkerInfo], IterDataPipe]
ResetFn = Callable[[IterDataPipe, WorkerInfo, SeedGenerator], IterDataPipe]


class ReadingServiceInterface:
    """Subclass it to change the pipe once, and to act around each epoch."""

    def initialize(self, datapipe: IterDataPipe) -> IterDataPipe:
        """Called before the pipe is first used."""
        return datapipe

    def initialize_iteration(self, seed_generator: SeedGenerator, iter_reset_fn: Any = None) -> Any:
        """Called at the start of each epoch."""
        return iter_reset_fn

    def finalize_iteration(self) -> None:
        """Called at the end of each epoch."""

    def finalize(self) -> None:
        """Called at shutdown."""


@dataclass(frozen=True)
class InProcessReadingService(ReadingServiceInterface):
    """No workers and, alone, no other ranks. Read-ahead is set by the loader's `prefetch_bytes`, not by counts."""

    prefetch_cnt: int = 0
    init_fn: InitFn | None = None
    reset_fn: ResetFn | None = None


@dataclass(frozen=True)
class MultiProcessingReadingService(ReadingServiceInterface):
    """Workers and, alone, no other ranks. They are forked unless `multiprocessing_context` names another method."""

    num_workers: int = 0
    multiprocessing_context: str | None = None
    worker_prefetch_cnt: int = 10
    main_prefetch_cnt: int = 10
    worker_init_fn: InitFn | None = None
    worker_reset_fn: ResetFn | None = None

    def __post_init__(self) -> None:
        if self.multiprocessing_context not in (None, "fork", "spawn", "forkserver"):
            raise ValueError(
                f"multiprocessing_context is 'fork', 'spawn' or 'forkserver', not {self.multiprocessing_context!r}"
            )


@dataclass(frozen=True)
class DistributedReadingService(ReadingServiceInterface):
    """Deal records to the ranks of the process group. `timeout` is the seconds to wait for a silent one."""

    timeout: float | None = None


class SequentialReadingService(ReadingServiceInterface):
    def __init__(self, *reading_services: ReadingServiceInterface) -> None:
        self.reading_services = reading_services


def flatten(service: ReadingServiceInterface | None) -> list[ReadingServiceInterface]:
    if isinstance(service, SequentialReadingService):
        return [each for part in service.reading_services for each in flatten(part)]
    if service is not None and not isinstance(service, ReadingServiceInterface):
        raise TypeError(f"reading_service must be a ReadingServiceInterface, not {service!r}; try num_workers=")
    return [] if service is None else [service]
