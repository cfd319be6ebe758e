"""What makes a chain of stages a datapipe: its links, its length and schema, and iterating it with no loader."""

from collections.abc import Iterator
from contextlib import closing
from html import escape
from itertools import chain
from operator import index
from typing import Any, Self

import pyarrow as pa
from torch.utils.data import IterDataPipe

from shardflow import seeds
from shardflow.engine import standalone
from shardflow.engine.prepare import SortResults
from shardflow.errors import length_unknown_on_error, whole
from shardflow.opaque.foreign import Guest
from shardflow.plan import ops
from shardflow.plan.explain import explain, outline
from shardflow.plan.node import Op, Setting
from shardflow.plan.plan import Plan
from shardflow.plan.sources import ReadFiles, ReadOpaque
from shardflow.streams.stream import Run, Traits


class _Iteration:
    # torch's metaclass wraps an `__iter__` in a pipe's own class body, at 1.4 µs an item and with the constructor's
    # arguments, secrets included, in its error text.
    def __iter__(self: Any) -> Iterator[Any]:
        return self._iterate()


class PipeBase(_Iteration, Guest, IterDataPipe):
    def __init__(self, op: Op, *inputs: Self) -> None:
        self.op = op
        self.inputs = inputs
        self.foreign = op.foreign if isinstance(op, ReadOpaque) else None
        # torch finds a pipe's inputs among its attributes.
        self.wrapped = self.foreign.iterable if self.foreign and self.foreign.is_pipe else None
        self._seed: int | None = None
        self._epoch = 0
        self._sorts = SortResults()

    def explain(self, world_size: int = 1, num_workers: int = 0) -> str:
        """The plan as text: where each stage runs, and how many times the data is read."""
        setting = Setting(
            world_size > 1, in_loader=True, seeds_agree=True, workers=whole("num_workers", num_workers, 0)
        )
        return explain(Plan(self, setting), whole("world_size", world_size))

    @property
    def schema(self) -> pa.Schema | None:
        """The records' Arrow schema, or None once Python has made them."""
        return self._traits().schema

    def set_seed(self, seed: int) -> Self:
        """Seed the next plain iteration, as torch's DataLoader does. DataLoader2 uses its own seed."""
        self._seed, self._epoch = index(seed), 0
        return self

    def __len__(self) -> int:
        with length_unknown_on_error(self, standalone.plan_for(self, self.host).setting.distributed):
            length = self._traits().length
        if length is None:
            raise TypeError(f"the length of {self!r} is not known until it has been read")
        return length

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return outline(self)

    __str__ = __repr__

    def _repr_html_(self) -> str:
        return f"<pre>{escape(self.explain())}</pre>"

    def upstream_pipes(self) -> list[Any]:
        return [*self.inputs] if self.wrapped is None else [self.wrapped]

    @property
    def sorts(self) -> bool:
        return isinstance(self.op, ops.Sort)

    @property
    def batches(self) -> bool | None:
        multiplies = isinstance(self.op, ops.Apply) and self.op.stage.multiplies
        return True if self.op.size() else False if multiplies else None

    @property
    def reads_files(self) -> bool:
        return isinstance(self.op, ReadFiles)

    def _chain(self) -> list[Self]:
        return list({id(pipe): pipe for upstream in self.inputs for pipe in upstream._chain()}.values()) + [self]  # noqa: RUF005

    def _traits(self) -> Traits:
        plan = standalone.plan_for(self, self.host)
        rank, ranks = standalone.ranks_of(plan)
        return plan.stream(plan.described(ranks), ranks, rank).traits

    def _iterate(self) -> Iterator[Any]:
        if isinstance(self.op, ReadOpaque):
            yield from self.op.foreign.iterate()
            return
        seeded = [pipe for pipe in self._chain() if pipe._seed is not None]
        # A given seed stands in for the epoch too: workers that torch starts anew have no count of their own.
        epoch = seeds.derive([(pipe._seed, pipe._epoch) for pipe in seeded]) if seeded else self._epoch
        for pipe in seeded or [self]:
            pipe._epoch += 1
        plan = standalone.plan_for(self, self.host)
        with closing(standalone.record_runs(plan, Run(epoch=epoch), self._sorts)) as runs:
            yield from chain.from_iterable(runs)
