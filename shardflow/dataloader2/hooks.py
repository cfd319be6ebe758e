"""torchdata's `worker_init_fn` and `worker_reset_fn`."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch.utils.data import IterDataPipe

from shardflow.dataloader2.services import InitFn, ResetFn, SeedGenerator, WorkerInfo
from shardflow.opaque.foreign import Foreign
from shardflow.sharding import MULTIPROCESSING
from shardflow.workers.jobs import Executor, Job


class Hooked(Foreign):
    """A chain with its hooks. Each worker has a copy, whose `iterable` is what the hooks last returned there.

    If they return another pipe than they got, only the workers know the chain, so all of it runs as an opaque part.
    """

    def __init__(self, datapipe: IterDataPipe, init_fn: InitFn | None, reset_fn: ResetFn | None) -> None:
        super().__init__(datapipe)
        self._original, self._init_fn, self._reset_fn = datapipe, init_fn, reset_fn
        self._initialised_as: WorkerInfo | None = None
        self._runs_alone = False

    def copies(self, workers: int, sharded: bool) -> int:
        if self.sorts():
            raise ValueError("a chain with global_sort() cannot be replaced by worker_init_fn or worker_reset_fn")
        return workers if sharded else 1

    def start_epoch(self, executor: Executor, seeds: SeedGenerator) -> bool:
        """Call the hooks in every worker, or here if there is none, and say whether they replaced the pipe."""
        infos = [WorkerInfo(executor.workers or 1, worker) for worker in range(executor.workers or 1)]
        is_replaced = self._call_in_workers(executor, [WorkerInfo(1, 0)] if self._runs_alone else infos, seeds)
        if is_replaced and len(infos) > 1 and not (self._runs_alone or self.is_sharded_by(MULTIPROCESSING)):
            # Whether the hooks dealt the records by `worker_id` cannot be told. One worker that knows it is the only
            # one yields each record once either way.
            self._runs_alone = True
            return self.start_epoch(executor, seeds)
        return is_replaced

    def _call_in_workers(self, executor: Executor, infos: list[WorkerInfo], seeds: SeedGenerator) -> bool:
        jobs = [Job(_call_hooks, [self], (info, seeds.spawn(info.worker_id)), False) for info in infos]
        handles = [executor.submit(job, worker) for worker, job in enumerate(jobs)]
        return any([handle.next()[0] for handle in handles])  # noqa: C419 (every worker's error must be heard)

    def call(self, info: WorkerInfo, seeds: SeedGenerator) -> bool:
        pipe: Any = self.iterable
        if info != self._initialised_as:
            pipe = _returned("worker_init_fn", self._init_fn(self._original, info)) if self._init_fn else self._original
            self._initialised_as = info
        if self._reset_fn:
            pipe = _returned("worker_reset_fn", self._reset_fn(pipe, info, seeds))
        self.iterable = pipe
        vars(self).pop("_paths", None)
        return pipe is not self._original


def _call_hooks(shared: Sequence[Hooked], info: WorkerInfo, seeds: SeedGenerator) -> Iterator[tuple[bool, bool]]:
    yield shared[0].call(info, seeds), True


def _returned(hook: str, pipe: Any) -> IterDataPipe:
    if not isinstance(pipe, IterDataPipe):
        raise TypeError(f"{hook} must return a datapipe, not {pipe!r}")
    return pipe
