"""A chain as a plain `IterableDataset`, which is the only kind whose state `StatefulDataLoader` saves."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import cloudpickle
import torch
from torch.utils.data import IterableDataset, IterDataPipe, get_worker_info

from shardflow.dataloader2 import InProcessReadingService
from shardflow.distributed.peers import is_initialised, membership
from shardflow.engine.standalone import refuse_sort_in_worker
from shardflow.errors import whole
from shardflow.interop.passes import Passes
from shardflow.opaque.foreign import Foreign, Host
from shardflow.pipe import as_pipe
from shardflow.plan.node import Setting
from shardflow.plan.plan import Plan
from shardflow.sharding import MULTIPROCESSING

_MAX_WORKERS = 1024


class PipeDataset(IterableDataset[Any]):
    """Each record once an epoch across the ranks of `group` and their workers, in a new order each epoch.

    Each `iter()` starts the next epoch. A resume is exact and reads nothing again. Each rank saves its own state,
    for the same numbers of ranks and workers. Only a batched chain read with no workers keeps the ranks' steps equal.
    """

    def __init__(self, datapipe: IterDataPipe, *, seed: int = 0, group: Any = None) -> None:
        self._pipe, self._seed, self._group = as_pipe(datapipe), seed, group
        # Workers that are started anew for each epoch can keep count only here. Each has slots of its own.
        self._next_epochs = torch.zeros(_MAX_WORKERS, dtype=torch.int64, device="cpu").share_memory_()
        self._parents_place = 0, 1
        self._running: tuple[int, Passes] | None = None
        self._inherited: list[Any] = []
        self._sharded = ExitStack()

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch that the next `iter()` starts, in persistent workers too. A loaded state comes first."""
        self._next_epochs.fill_(whole("epoch", epoch, 0))

    def __iter__(self) -> Iterator[Any]:
        worker = get_worker_info()
        slots = self._next_epochs[worker.id :: worker.num_workers] if worker else self._next_epochs
        items = self._passes.start(int(slots[0]))
        slots.fill_(self._passes.epoch + 1)
        return items

    def state_dict(self) -> dict[str, Any]:
        return self._passes.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._passes.load_state_dict(state_dict)

    @property
    def _place(self) -> tuple[int, int]:
        """A spawned worker has no process group to ask."""
        return membership(self._group) if is_initialised() else self._parents_place

    @property
    def _passes(self) -> Passes:
        if not self._running or self._running[0] != os.getpid():
            self._inherited.append(self._running)  # a forked worker must not finalise its parent's loader
            self._running = os.getpid(), self._open()
        return self._running[1]

    def _open(self) -> Passes:
        pipe, parts, info, (rank, ranks) = self._pipe, Foreign(self._pipe), get_worker_info(), self._place
        refuse_sort_in_worker(parts.sorts())
        # Ranks talk only where they must: a loader that batches records itself may stop early on some of them.
        if not info and (ranks == 1 or parts.sorts() or parts.yields_batches()):
            return Passes(pipe, seed=self._seed, group=self._group)
        if ranks > 1:
            Plan(pipe, Setting()).require_sharded_files()
        if info and not parts.is_sharded_by(MULTIPROCESSING):
            pipe = pipe.sharding_filter(MULTIPROCESSING)
        worker = (info.num_workers, info.id) if info else (1, 0)

        def share(copy: IterDataPipe) -> IterDataPipe:
            self._sharded.enter_context(Foreign(copy).hosted(Host((ranks, rank), worker)))
            return copy

        # As an adapter, `share` gets a copy of the pipe. A worker has one already.
        chain, adapter = (share(pipe), None) if info else (pipe, share)
        passes = Passes(chain, adapter, InProcessReadingService(), seed=self._seed)
        passes.salt = rank, worker[1]
        return passes

    def __getstate__(self) -> tuple[Any, ...]:
        return cloudpickle.dumps(self._pipe), self._seed, self._next_epochs, self._place

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        pipe, seed, next_epochs, place = state
        PipeDataset.__init__(self, cloudpickle.loads(pipe), seed=seed)
        self._next_epochs, self._parents_place = next_epochs.share_memory_(), place
