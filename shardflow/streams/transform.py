"""Fused per-record stages, run as tasks ahead of the consumer and put back in order."""

from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import accumulate, islice
from typing import Any, NamedTuple

from shardflow.block import Indices
from shardflow.stages.base import RecordStage
from shardflow.streams.piece import Cursor, Piece, Pieces
from shardflow.streams.stream import BLOCK_BYTES, Dealing, Hand, Run, Shuffle, Stream, Traits, WindowShuffle
from shardflow.streams.tasks import MAX_CHUNK, Chunking, Output, run_task
from shardflow.workers.jobs import IN_PROCESS, Handle, Job

_TASK_SECONDS = 0.04
_LIGHT_TASK_BYTES = 48 << 20  # for stages whose cost is mostly by the call, such as collating columns
_PYTHON_TASK_BYTES = 512 << 10  # more records than this outgrow an arena of Python's, and each new one faults
_TASKS_A_WORKER = 24
_MAX_TASKS = 192
_TASKS_IN_THREADS = 1  # beside the one that is asked for


class Step(NamedTuple):
    """A stage at its place in a plan: `key` seeds it, and `label` names it in timings."""

    stage: RecordStage
    key: str
    label: str


class _Task(NamedTuple):
    handle: Handle
    after: Callable[[int], Cursor]
    first: int
    size: int
    nbytes: int
    is_under_way: bool


class Transformer:
    """Draws input with `draw(index, wanted)`, which gives whole chunks, or nothing if there is none for now."""

    def __init__(
        self,
        steps: Sequence[Step],
        run: Run,
        salt: Sequence[int],
        chunking: Chunking,
        draw: Callable[[int, int], Piece],
        index: int,
    ) -> None:
        self._stages = [step.stage for step in steps]
        self._labels = [step.label for step in steps]
        self._run, self._chunking, self._draw, self._index = run, chunking, draw, index
        random = next((step for step in steps if step.stage.runs_user_code), None)
        self._seed = run.derive(random.key, salt) if random else None
        self._one_to_one = all(stage.one_to_one for stage in self._stages)
        is_costly = any(stage.in_workers for stage in self._stages)
        self._executor = run.executor if is_costly else IN_PROCESS
        self._task_bytes = BLOCK_BYTES if is_costly else _LIGHT_TASK_BYTES
        if not self._executor.workers and self._stages[0].reads_records:
            self._task_bytes = _PYTHON_TASK_BYTES
        self._tasks: deque[_Task] = deque()
        self._input_error: Exception | None = None
        self._wanted = 1
        self._result_bytes = 0  # for each record of input
        self._head_seconds, self._head_bytes = 0.0, 0

    def next(self) -> Piece | None:
        """The next results, possibly none. Their cursors are `((input cursor, input index), skip)`."""
        self._submit()
        if not self._tasks:
            if self._input_error:
                raise self._input_error
            return None
        workers = self._executor.workers
        for task in islice(self._tasks, workers):
            task.handle.run_ahead(self._run.ahead_bytes // workers)
        task = self._tasks[0]
        output, is_last = task.handle.next()
        output.costs.report(self._labels, self._run.meter)
        self._head_seconds += sum(output.costs.seconds)
        self._head_bytes += output.block.nbytes
        if is_last:
            self._learn_from(self._tasks.popleft())
        return Piece(output.block, self._cursors(task, output))

    def _submit(self) -> None:
        """Keep every worker busy, and beyond that deepen the queue slowly, since drawing input may block."""
        workers, tasks = self._executor.workers, self._tasks
        depth = min(_MAX_TASKS, workers * _TASKS_A_WORKER, len(tasks) + 2)
        while not self._input_error and self._has_room(depth):
            try:
                block, after = self._draw(self._index, self._wanted)
            except Exception as error:
                self._input_error = error
                return
            if not (size := len(block)):
                return
            nbytes = max(block.nbytes, size * self._result_bytes) if workers else 0
            executor = self._executor if any(stage.pays_to_send(block) for stage in self._stages) else IN_PROCESS
            begun = self._stages[0].begin(block) if executor is IN_PROCESS else None
            arguments = begun or block, self._index, self._chunking, self._seed
            handle = executor.submit(Job(run_task, self._stages, arguments, self._seed is not None))
            tasks.append(_Task(handle, after, self._index, size, nbytes, executor is not IN_PROCESS or bool(begun)))
            self._index += size

    def _has_room(self, depth: int) -> bool:
        tasks = self._tasks
        if tasks and not tasks[-1].is_under_way:  # it runs when it is asked for, so more would only hold memory
            return False
        if len(tasks) <= (self._executor.workers or _TASKS_IN_THREADS):
            return True
        return len(tasks) < depth and sum(task.nbytes for task in tasks) < self._run.ahead_bytes

    def _learn_from(self, task: _Task) -> None:
        self._result_bytes = self._head_bytes // task.size
        record_bytes = max(self._result_bytes, task.nbytes // task.size) + 1
        if task.is_under_way and not self._executor.workers:
            # The threads share each task, so none waits on a long one, and every task costs this thread some time.
            most, growth = self._run.ahead_bytes // 4 // record_bytes, 4
        else:
            by_time = int(_TASK_SECONDS * task.size / (self._head_seconds + 1e-9))
            most, growth = min(by_time, self._task_bytes // record_bytes), 16
        self._wanted = max(1, min(most, max(self._wanted, growth * task.size)))
        self._head_seconds, self._head_bytes = 0.0, 0

    def _cursors(self, task: _Task, output: Output) -> Callable[[int], Cursor]:
        segments, after, first = output.segments, task.after, task.first
        starts_anywhere = self._one_to_one and (self._seed is None or self._chunking == Chunking())
        starts: list[int] = []

        def cursor(n: int) -> Cursor:
            if not starts:
                starts.extend(accumulate((size for _, _, size in segments), initial=0))
            number = bisect_left(starts, n) - 1
            offset, earlier, _ = segments[number]
            skip = earlier + n - starts[number]
            if starts_anywhere:
                offset, skip = offset + skip, 0
            return (after(offset), first + offset), skip

        return cursor

    def close(self) -> None:
        while self._tasks:
            self._tasks.pop().handle.cancel()


@dataclass(frozen=True)
class Transform(Stream):
    upstream: Stream
    steps: tuple[Step, ...]

    @property
    def one_to_one(self) -> bool:
        return all(step.stage.one_to_one for step in self.steps)

    @property
    def chunking(self) -> Chunking:
        before = self.upstream.traits
        group = max(step.stage.group_size for step in self.steps)
        fitting = min(MAX_CHUNK, BLOCK_BYTES // 2 // (before.record_bytes or 1)) // group
        return Chunking(group, 1 if before.batched or not fitting else 1 << fitting.bit_length() - 1)

    def describe(self) -> Traits:
        return after_stages(self.upstream.traits, self.steps)

    def then(self, step: Step) -> Stream:
        """Fuse one more stage, unless it needs groups that the earlier ones would break up."""
        if step.stage.group_size > 1 and not self.one_to_one:
            return Transform(self, (step,))
        return replace(self, steps=(*self.steps, step))

    def locate(self, run: Run, count: int) -> tuple[Any, int]:
        start = self.chunking.start_of(count)
        return (start, start), count - start

    def produce(self, run: Run, anchor: Any) -> Pieces:
        cursor, index = anchor or (None, 0)
        chunking = self.chunking
        with self.upstream.reader(run, cursor) as reader:

            def draw(index: int, wanted: int) -> Piece:
                chunk = chunking.start_of(index) + chunking.size_at(index) - index
                available = min(wanted, reader.fill(chunk))
                return reader.take(max(chunk, chunking.start_of(index + available) - index))

            with closing(Transformer(self.steps, run, self.traits.salt, chunking, draw, index)) as transformer:
                while piece := transformer.next():
                    yield piece
                    del piece

    def head(self, count: int) -> Stream:
        return replace(self, upstream=self.upstream.head(count)) if self.one_to_one else super().head(count)

    def deal(self, hand: Hand) -> Stream:
        if self.one_to_one or hand.dealing is not Dealing.STRIDE:
            return replace(self, upstream=self.upstream.deal(hand))
        return super().deal(hand)

    def shuffled(self, shuffle: Shuffle) -> Stream:
        """Records are shuffled before the stages, while they are still encoded."""
        if not any(step.stage.multiplies for step in self.steps):
            return replace(self, upstream=self.upstream.shuffled(shuffle))
        if self.upstream.traits.extent is None:  # no source to reorder, so a second window would add nothing
            return super().shuffled(shuffle)
        return WindowShuffle(
            replace(self, upstream=self.upstream.shuffled(replace(shuffle, buffer_size=None))), shuffle
        )

    def sorted_shares(self) -> tuple[int, int] | None:
        return self.upstream.sorted_shares() if self.one_to_one else None

    def reordered(self, starts: Indices, stops: Indices) -> Stream:
        return replace(self, upstream=self.upstream.reordered(starts, stops))


def after_stages(traits: Traits, steps: Sequence[Step]) -> Traits:
    for stage, _, _ in steps:
        if not stage.one_to_one:
            traits = traits.counting(None, batched=traits.batched and not stage.multiplies)
        if not stage.keeps_records:
            traits = replace(traits, schema=None, members=None)
        traits = replace(traits, varies=traits.varies or stage.runs_user_code)
    return traits
