"""DataLoader2: it owns the workers and the channel to the other ranks, and runs one epoch after another on them."""

import copy
import weakref
from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import ExitStack, closing, suppress
from datetime import timedelta
from functools import cached_property
from itertools import chain
from operator import index
from time import perf_counter
from types import GenericAlias, SimpleNamespace
from typing import Any, Literal, Self

import numpy as np
import torch
from torch.utils.data import IterDataPipe

from shardflow.dataloader2.bookmark import Bookmark
from shardflow.dataloader2.hooks import Hooked
from shardflow.dataloader2.iterator import EpochIterator
from shardflow.dataloader2.services import (
    DistributedReadingService,
    InProcessReadingService,
    MultiProcessingReadingService,
    ReadingServiceInterface,
    SeedGenerator,
    flatten,
)
from shardflow.dataloader2.stats import LoaderStats
from shardflow.distributed.peers import DEFAULT_TIMEOUT, Peers, is_initialised, membership
from shardflow.engine.epoch import WAITED, Epoch
from shardflow.engine.prepare import SortResults
from shardflow.engine.schedule import UNEVEN
from shardflow.engine.start import rule_for
from shardflow.engine.state import Signature, State
from shardflow.errors import length_unknown_on_error, whole
from shardflow.meter import Meter
from shardflow.pipe import Pipe, as_pipe
from shardflow.plan.delivery import Delivery
from shardflow.plan.node import Setting
from shardflow.plan.plan import Plan
from shardflow.plan.sources import ReadOpaque
from shardflow.seeds import derive
from shardflow.storage import RAMP_FACTOR, Ramp
from shardflow.streams.stream import Run
from shardflow.workers.jobs import IN_PROCESS, Executor
from shardflow.workers.pool import WorkerPool

Adapter = Callable[[IterDataPipe], IterDataPipe]


class DataLoader2:
    """Delivers a chain's records or batches, each once an epoch across all ranks, and the same for any `num_workers`.

    With no `reading_service` it is distributed over `group` whenever a process group is initialised. `uneven` says
    what to do when the ranks' shares differ: `"balance"` (the default for batches) takes equal steps and loses
    nothing, `"drop"` leaves records out, `"pad"` repeats some, and `"keep"` (the default otherwise) takes unequal
    steps. `prefetch_bytes` bounds read-ahead. A rank or worker that is silent for `timeout` seconds is an error.
    """

    __class_getitem__: Any = classmethod(GenericAlias)  # torchdata's was generic

    def __init__(
        self,
        datapipe: IterDataPipe,
        datapipe_adapter_fn: Adapter | Iterable[Adapter] | None = None,
        reading_service: ReadingServiceInterface | None = None,
        *,
        num_workers: int = 0,
        seed: int = 0,
        group: Any = None,
        uneven: Literal["balance", "drop", "pad", "keep"] | None = None,
        device: torch.device | str | int | None = None,
        prefetch_bytes: int = 256 << 20,
        timeout: float | timedelta | None = None,
    ) -> None:
        if uneven is not None and uneven not in UNEVEN:
            raise ValueError(f"uneven is one of {UNEVEN}, not {uneven!r}")
        as_pipe(datapipe)
        self.datapipe = _adapted(datapipe, datapipe_adapter_fn)
        self.reading_service = reading_service
        self._services = flatten(reading_service)
        self.num_workers = whole("num_workers", self._asked("num_workers") or num_workers, 0)
        if num_workers not in (0, self.num_workers):
            raise ValueError(f"num_workers is {num_workers}, but the reading service asks for {self.num_workers}")
        timeout = timeout or self._asked("timeout") or DEFAULT_TIMEOUT
        self._timeout = timeout.total_seconds() if isinstance(timeout, timedelta) else float(timeout)
        self._group, self._uneven = group, uneven
        self._device = None if device is None or torch.device(device).type == "cpu" else torch.device(device)
        self._prefetch_bytes = whole("prefetch_bytes", prefetch_bytes)

        self._bookmark = Bookmark(index(seed))
        self._iterator: Callable[[], EpochIterator | None] = lambda: None
        self._meter, self._clock = Meter(), [0.0, 0.0]
        self._sorts = SortResults()
        self._pool: WorkerPool | None = None
        self._peers: Peers | None = None

    def __iter__(self) -> EpochIterator:
        """Free until the first `next()`, which starts the next epoch."""
        itself: list[Any] = []
        iterator = EpochIterator(self._run_epoch(itself))
        itself.append(weakref.ref(iterator))
        return iterator

    def __len__(self) -> int:
        """The steps that this rank takes in a whole epoch. A TypeError where only reading would tell."""
        (rank, ranks), plan = self._membership, self._plan
        with length_unknown_on_error(self.datapipe, ranks > 1):
            prepared = plan.described(ranks)
            deliveries = [Delivery.of(plan.stream(prepared, ranks, share)) for share in range(ranks)]
        lengths = [delivery.stream.traits.length for delivery in deliveries]
        rule = rule_for(plan, deliveries[rank], ranks, self._uneven)
        if None in lengths or (ranks > 1 and plan.own_data and rule.uneven != "keep"):
            raise TypeError(f"the length of {self.datapipe!r} is not known until it has been read")
        steps, limit = rule.count(np.array(lengths), rank), deliveries[rank].limit
        return steps if limit is None else min(steps, limit)

    def __bool__(self) -> bool:
        return True

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch that the next loop runs. A position that was loaded for that epoch is kept."""
        self._bookmark.set_epoch(epoch)

    def seed(self, seed: int) -> None:
        """Start again from epoch 0 of this seed, unless a state with this seed was just loaded."""
        self._bookmark.reseed(index(seed))

    batch_sampler = None  # Lightning reads it wherever it finds a `sampler`

    @property
    def sampler(self) -> Any:
        """Where trainers look for `set_epoch`."""
        return SimpleNamespace(set_epoch=self._announce_epoch)

    def _announce_epoch(self, epoch: int) -> None:
        self._bookmark.announce(epoch, self._iterator())

    def state_dict(self) -> dict[str, Any]:
        """Where the loop stands, counting delivered batches only. It never communicates.

        For a batched chain it is the same on all ranks, and resumes on any number of ranks and workers.
        """
        bookmark = self._bookmark
        return (bookmark.state() or State(bookmark.seed, bookmark.next_epoch, None, self._signature())).to_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next loop go on as the saved one would have. A state of other files or stages is refused."""
        state, signature, (rank, ranks) = State.from_dict(state_dict), self._signature(refresh=True), self._membership
        if not self._hooked:  # else the chain is known only once the hooks have run
            state.require_chain(signature)
            shape = Delivery.of(self._plan.stream(self._plan.open(Meter(), refresh=False), ranks, rank))
            state.require_resumable(self._plan, signature, shape, rank, ranks)
        self._end_epoch("load_state_dict()")
        self._bookmark.load(state)

    @classmethod
    def from_state(cls, state: Mapping[str, Any], reading_service: Any = None, *, datapipe: Any = None) -> Self:
        """A loader over `datapipe`, at a saved state."""
        if datapipe is None:
            raise TypeError("a state holds a position and never a pickled pipe; pass datapipe=")
        loader = cls(datapipe, reading_service=reading_service)
        loader.load_state_dict(state)
        return loader

    def stats(self) -> LoaderStats:
        """This rank's counts and timings for the current or latest epoch. It never communicates."""
        counts, seconds, spans = self._meter.snapshot()
        latest = self._bookmark.latest
        steps, _, delivered, padded = latest.progress() if latest else (0, (), 0, 0)
        started, ended = self._clock
        waited, elapsed = seconds.pop(WAITED, 0.0), started and (ended or perf_counter()) - started
        counted: Any = {name: counts[name] for name in ("filtered", "skipped", "dropped", "bytes_fetched")}
        times: Any = {"waited": waited, "elapsed": elapsed, "stage_seconds": seconds, "spans": spans}
        return LoaderStats(steps, delivered, padded=padded, workers=self.num_workers, **counted, **times)

    def explain(self) -> str:
        return as_pipe(self._pipe).explain(self._membership[1], self.num_workers)

    def shutdown(self) -> None:
        """Stop the workers and free all else. `state_dict()` still answers, and another loop starts them again."""
        self._end_epoch("shutdown()")
        for resource in self._pool, self._peers:
            if resource:
                resource.close()
        self._pool = self._peers = None
        self._sorts = SortResults()
        if vars(self).pop("_pipe", None) is not None:
            self._forget_chain()
            for service in reversed(self._services):
                service.finalize()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        self.shutdown()

    def _forget_chain(self) -> None:
        """With the workers, which hold copies of it."""
        vars(self).pop("_chain", None)
        vars(self).pop("_hooked", None)
        if self._pool:
            self._pool.close()

    def _asked(self, setting: str) -> Any:
        kinds = DistributedReadingService, InProcessReadingService, MultiProcessingReadingService
        built_in = (service for service in self._services if isinstance(service, kinds))
        return next(filter(None, (getattr(service, setting, None) for service in built_in)), None)

    @cached_property
    def _pipe(self) -> IterDataPipe:
        pipe = self.datapipe
        for service in self._services:
            pipe = service.initialize(pipe)
        return pipe

    @cached_property
    def _hooked(self) -> Hooked | None:
        hooks = [self._asked(f"worker_{hook}") or self._asked(hook) for hook in ("init_fn", "reset_fn")]
        return Hooked(self._pipe, *hooks) if any(hooks) else None

    @property
    def _setting(self) -> Setting:
        asked = any(isinstance(service, DistributedReadingService) for service in self._services)
        if asked and not is_initialised():
            raise RuntimeError("DistributedReadingService needs torch.distributed.init_process_group() first")
        distributed = asked or (is_initialised() and not self._services)
        return Setting(distributed, in_loader=True, seeds_agree=True, workers=self.num_workers, group=self._group)

    @property
    def _membership(self) -> tuple[int, int]:
        return membership(self._group) if self._setting.distributed else (0, 1)

    @cached_property
    def _chain(self) -> Pipe:
        return as_pipe(self._pipe)

    @property
    def _plan(self) -> Plan:
        return Plan(self._chain, self._setting)

    def _signature(self, *, refresh: bool = False) -> Signature:
        return Signature.of(self._plan, self._plan.open(Meter(), refresh=refresh), self._membership[1])

    def _end_epoch(self, reason: str) -> None:
        if iterator := self._iterator():
            iterator.invalidate(reason)
        self._iterator = lambda: None

    def _run_epoch(self, itself: list[Any]) -> Generator[Any]:
        self._end_epoch("a newer iterator of the same loader")
        self._iterator = itself[0]
        meter = self._meter = Meter()
        clock = self._clock = [perf_counter(), 0.0]
        bookmark = self._bookmark
        bookmark.expect(self._iterator())
        with ExitStack() as stack:
            stack.callback(lambda: clock.__setitem__(1, perf_counter()))
            with meter.timed(WAITED):
                peers = self._connect()
                stack.enter_context(peers.guard())
                plan, executor = self._start_workers(peers.rank, stack)
            seed, number = bookmark.seed, bookmark.next_epoch
            run = Run(seed, number, (), executor, meter, self._prefetch_bytes // 2, Ramp(RAMP_FACTOR))
            epoch = Epoch(plan, run, self._sorts, self._uneven, bookmark.resumed)
            stack.enter_context(epoch.open(peers))
            bookmark.enter(epoch)
            yield from chain.from_iterable(stack.enter_context(closing(epoch.item_runs(self._device))))

    def _connect(self) -> Peers:
        if not self._setting.distributed:
            return Peers.alone()
        self._peers = self._peers.renew() if self._peers else Peers.connect(self._group, self._timeout)
        return self._peers

    def _start_workers(self, rank: int, stack: ExitStack) -> tuple[Plan, Executor]:
        seeds = SeedGenerator(derive(self._bookmark.seed, self._bookmark.next_epoch), rank)
        reset = None
        for service in self._services:
            reset = service.initialize_iteration(seeds, reset) if reset else service.initialize_iteration(seeds)
            stack.callback(service.finalize_iteration)
        if reset:
            self._pipe = reset(self._pipe)
            self._forget_chain()
        plan, hooked, executor = self._plan, self._hooked, IN_PROCESS
        if self.num_workers and (hooked or plan.needs_workers):
            if not (self._pool and self._pool.is_open):
                shared = [*plan.worker_objects(), hooked]
                self._pool = WorkerPool(self.num_workers, shared, self._asked("multiprocessing_context"), self._timeout)
            executor = self._pool
            stack.callback(executor.clear)
        if hooked and hooked.start_epoch(executor, seeds):
            plan = Plan(Pipe(ReadOpaque(hooked)) if executor.workers else as_pipe(hooked.iterable), plan.setting)
        return plan, executor


def _adapted(datapipe: IterDataPipe, adapters: Adapter | Iterable[Adapter] | None) -> IterDataPipe:
    if adapters is None:
        return datapipe
    with suppress(TypeError):  # adapters work on a copy, so that loaders can share a pipe; a generator has none
        datapipe = copy.deepcopy(datapipe)
    for adapter in [adapters] if callable(adapters) else adapters:
        datapipe = adapter(datapipe)
    return datapipe
