"""One task: a block taken through fused stages, in a worker or in the rank's process.

Users' functions see their input in *chunks*, with the global generators seeded at the start of each. Chunks depend
on record numbers alone, while a task is any whole number of chunks. So tasks can be sized by the clock, and neither
the number of workers nor a resume changes a random draw.
"""

import copy
import os
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from time import perf_counter
from typing import NamedTuple

from shardflow.block import Block, Columns, Objects, concat
from shardflow.meter import Meter, Span
from shardflow.seeds import nth, seed_globals
from shardflow.stages.base import RecordStage
from shardflow.streams.opened import Opened

MAX_CHUNK = 128
_CHUNKS_A_SIZE = 64
_PAUSE_BYTES = 32 << 20
_PAUSE_SECONDS = 0.25


class Chunking(NamedTuple):
    """Chunks are whole groups. They start at one, so that short slow streams spread over the workers, and double up
    to `most`, a power of two, so that long fast ones pay little for seeding."""

    group: int = 1
    most: int = 1

    def size_at(self, index: int) -> int:
        return self.group * min(self.most, 1 << (index // self.group // (2 * _CHUNKS_A_SIZE)).bit_length())

    def start_of(self, index: int) -> int:
        return index - index % self.size_at(index)


class Costs:
    """What each stage took and dropped."""

    def __init__(self, stages: int) -> None:
        self.seconds = [0.0] * stages
        self.lost: Counter[str] = Counter()
        self.start = perf_counter()
        self.place = os.getpid(), threading.get_ident()

    def hand_over(self) -> Costs:
        """The costs so far. These start again from nothing."""
        spent = copy.copy(self)
        spent.seconds = self.seconds.copy()
        self.seconds[:], self.lost = [0.0] * len(self.seconds), Counter()
        return spent

    def report(self, labels: Sequence[str], meter: Meter) -> None:
        start = self.start
        for label, seconds in zip(labels, self.seconds, strict=True):
            meter.add(Span(label, start, seconds, *self.place))
            start += seconds
        for name, count in self.lost.items():
            meter.count(name, count)


class Output(NamedTuple):
    block: Block
    segments: list[tuple[int, int, int]]
    """For each run of results: where its chunk starts in the task, the chunk's earlier results, and its length."""
    costs: Costs


def through(stages: Sequence[RecordStage], block: Block, costs: Costs, first: int = 0) -> Iterator[Block]:
    """The block's results from `stages[first:]`, with each stage timed from outside."""
    seconds = costs.seconds
    for number in range(first, len(stages)):
        stage, started = stages[number], perf_counter()
        if stage.multiplies:
            for result in stage.apply(block):
                seconds[number] += perf_counter() - started
                if len(result):
                    yield from through(stages, result, costs, number + 1)
                started = perf_counter()
            seconds[number] += perf_counter() - started
            return
        result = stage.apply_whole(block)
        seconds[number] += perf_counter() - started
        if not stage.one_to_one:
            kept = len(result)
            costs.lost["filtered" if stage.keeps_records else "skipped"] += len(block) - kept
            if not kept:
                return
        block = result
    yield block


def _opened(block: Block, stages: Sequence[RecordStage]) -> Block:
    """Columns become records once a task, not once a chunk. If the stages only filter, they can be closed again."""
    changing = next((i for i, stage in enumerate(stages) if not stage.keeps_records), None)
    readers = stages if changing is None else stages[: changing + 1]
    if not (isinstance(block, Columns) and readers and all(stage.reads_records for stage in readers)):
        return block
    return Opened.of(block) if changing is None else Objects(block.records(), block.positions)


def run_task(
    stages: Sequence[RecordStage], block: Block, index: int, chunking: Chunking, seed: int | None
) -> Iterator[tuple[Output, bool]]:
    """`block` starts at record `index` of the stages' input."""
    costs = Costs(len(stages))
    results: list[Block] = []
    segments: list[tuple[int, int, int]] = []

    def flush() -> Output:
        joined = concat(results).compact() if len(results) > 1 else concat(results)
        output = Output(joined.closed() if isinstance(joined, Opened) else joined, segments.copy(), costs.hand_over())
        results.clear()
        segments.clear()
        return output

    # Leading stages that cannot tell one chunk from another take the whole block at once.
    lead = next((i for i, stage in enumerate(stages) if stage.runs_user_code or not stage.one_to_one), len(stages))
    (block,) = through(stages[:lead], block, costs)
    started = perf_counter()
    block = _opened(block, stages[lead:])
    costs.seconds[min(lead, len(stages) - 1)] += perf_counter() - started
    offset, total, held = 0, len(block), 0
    streams = any(stage.multiplies and stage.runs_user_code for stage in stages)
    try:
        while offset < total:
            stop = total if lead == len(stages) else min(total, offset + chunking.size_at(index + offset))
            if seed is not None:
                seed_globals(nth(seed, index + offset))
            made = 0
            for result in through(stages, block.slice(offset, stop), costs, lead):
                results.append(result)
                segments.append((offset, made, size := len(result)))
                made += size
                held += result.nbytes if streams else 0
                if streams and (held > _PAUSE_BYTES or perf_counter() - costs.start > _PAUSE_SECONDS):
                    yield flush(), False
                    held, costs.start = 0, perf_counter()
            offset = stop
    except Exception:
        if results:  # what came before the faulty chunk is still delivered
            yield flush(), False
        raise
    yield flush(), True
