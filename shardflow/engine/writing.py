"""Running a chain into a sink."""

from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing

import pyarrow as pa

from shardflow.block import Block
from shardflow.distributed.peers import DEFAULT_TIMEOUT, Peers, is_initialised
from shardflow.engine.epoch import Epoch
from shardflow.engine.prepare import SortResults
from shardflow.engine.standalone import connect
from shardflow.plan.node import Setting
from shardflow.plan.plan import Chain, Plan
from shardflow.plan.sources import ReadFiles, ReadOpaque
from shardflow.sources.base import Files
from shardflow.streams.stream import Run
from shardflow.workers.jobs import IN_PROCESS
from shardflow.workers.pool import WorkerPool

Sink = Callable[[Iterator[Block], Peers, list[Files], pa.Schema | None], list[str]]
"""It gets the records, the ranks, the files that are being read, and the records' schema if that is known."""


def write(chain: Chain, workers: int, sink: Sink) -> list[str]:
    """The sink draws the blocks, so it can refuse its destination before any sorting is done."""
    plan = Plan(chain, Setting(is_initialised(), in_loader=True, seeds_agree=True, workers=workers))
    with ExitStack() as stack:
        executor = IN_PROCESS
        if workers and plan.needs_workers:
            executor = stack.enter_context(closing(WorkerPool(workers, plan.worker_objects(), None, DEFAULT_TIMEOUT)))
        peers = stack.enter_context(closing(connect(plan)))
        stack.enter_context(peers.guard())

        def blocks() -> Generator[Block]:
            epoch = Epoch(plan, Run(executor=executor), SortResults(), "keep")
            with epoch.open(peers):
                yield from (piece.block for piece in epoch.pieces())

        traits = plan.stream(plan.described(1), 1, 0).traits
        if traits.batched:
            raise ValueError("a writer takes records, not batches; remove batch() or add unbatch()")
        return sink(stack.enter_context(closing(blocks())), peers, _files_read(plan), traits.schema)


def _files_read(plan: Plan) -> list[Files]:
    ops = [node.op for node in plan.nodes]
    inside = [getattr(pipe, "op", None) for op in ops if isinstance(op, ReadOpaque) for pipe in op.foreign.pipes()]
    return [op.files for op in (*ops, *inside) if isinstance(op, ReadFiles)]
