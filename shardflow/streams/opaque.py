"""The stream over an opaque part, with the per-record stages right behind it."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from itertools import chain, islice
from time import perf_counter
from typing import Any

from shardflow import seeds
from shardflow.block import Objects, estimate_bytes
from shardflow.copies import NotPlain, pickled_copy, value_copy
from shardflow.opaque.draws import DrawingApart
from shardflow.opaque.foreign import Foreign, Host
from shardflow.sharding import MULTIPROCESSING
from shardflow.stages.base import RecordStage
from shardflow.streams.piece import Piece, Pieces, Reader
from shardflow.streams.stream import BLOCK_BYTES, Dealing, Hand, Run, Stream, Traits
from shardflow.streams.tasks import MAX_CHUNK, Costs, through
from shardflow.streams.transform import Step, after_stages
from shardflow.workers.jobs import IN_PROCESS, Handle, Job

_BLOCK_SECONDS = 0.02
_MAX_BLOCK_RECORDS = 4096


@dataclass(frozen=True)
class OpaqueScan(Stream):
    """It runs once in the rank's process, or in each of `workers` if it can be copied and sharded among them.

    It has no anchor but its start, so a resume replays it. `trust_length` is for `len()`: no record's fate may hang
    on what a foreign `__len__` claims.
    """

    foreign: Foreign
    key: str
    host: Host | None
    workers: int
    salt: tuple[int, ...]
    trust_length: bool
    hand: Hand | None = None
    deals_to_workers: bool = False
    steps: tuple[Step, ...] = ()

    @property
    def copies(self) -> int:
        """How many workers run it."""
        if not self.workers:
            return 0
        sharded = self.foreign.is_sharded_by(MULTIPROCESSING) or (self.deals_to_workers and bool(self.steps))
        return self.foreign.copies(self.workers, sharded)

    def _instance(self, worker: int) -> tuple[Host | None, Hand | None]:
        copies, hand = self.copies, self.hand
        if not copies:
            return self.host and self.host._replace(salt=self.salt), hand
        if self.deals_to_workers:
            instances, instance, _ = hand or (1, 0, None)
            hand = Hand(instances * copies, instance * copies + worker, Dealing.STRIDE)
        salt = self.salt if self.deals_to_workers or copies == 1 else (*self.salt, worker)
        return (self.host or Host())._replace(workers=(copies, worker), salt=salt), hand

    def describe(self) -> Traits:
        length = None
        if self.trust_length:
            with suppress(TypeError, NotImplementedError):
                length = sum(self._claimed_length(*self._instance(worker)) for worker in range(self.copies or 1))
        traits = Traits(length, batched=self.foreign.yields_batches(), salt=self.salt, varies=True)
        return after_stages(replace(traits, salt=traits.dealt(self.hand)) if self.hand else traits, self.steps)

    def _claimed_length(self, host: Host | None, hand: Hand | None) -> int:
        with self.foreign.hosted(host):
            places = range(len(self.foreign.iterable))  # type: ignore[arg-type]
        return len(hand.of(places) if hand else places)

    def can_take(self, hand: Hand) -> bool:
        return hand.dealing is not Dealing.STRIDE or all(step.stage.one_to_one for step in self.steps)

    def deal(self, hand: Hand) -> Stream:
        if self.hand or not self.can_take(hand):
            return super().deal(hand)
        return replace(self, hand=hand._replace(dealing=Dealing.STRIDE) if hand.dealing.is_free else hand)

    def produce(self, run: Run, anchor: Any) -> Pieces:
        executor = run.executor if self.copies else IN_PROCESS
        shared = [self.foreign, *(step.stage for step in self.steps)]
        labels = [repr(self.foreign), *(step.label for step in self.steps)]
        with ExitStack() as stack:
            readers = []
            for worker in range(self.copies or 1):
                host, hand = self._instance(worker)
                if host and self.copies:
                    host = host._replace(group=None)  # a process group stays in the rank's process
                alike, own = run.derive(self.key, self.salt), run.derive(self.key, self.traits.salt, worker)
                arguments = host, hand, run.derive(self.key), alike if hand else own, own, bool(self.copies)
                handle = executor.submit(Job(run_opaque, shared, arguments), worker)
                stack.callback(handle.cancel)
                readers.append(stack.enter_context(Reader(self._collect(handle, labels, run), None)))
            delivered = 0
            while readers := [reader for reader in readers if reader.fill(1)]:
                turns = min(reader.buffered for reader in readers)
                parts = [reader.take(turns).block.records() for reader in readers]
                records = parts[0] if len(parts) == 1 else list(chain.from_iterable(zip(*parts, strict=True)))
                yield Piece(Objects(records), replaying(delivered))
                delivered += len(records)

    def _collect(self, handle: Handle, labels: Sequence[str], run: Run) -> Pieces:
        is_last = False
        while not is_last:
            (records, costs), is_last = handle.next()
            handle.run_ahead(run.ahead_bytes // (self.copies or 1))
            costs.report(labels, run.meter)
            yield Piece(Objects(records), replaying(0))


def replaying(delivered: int) -> Any:
    """Cursors for a stream whose only anchor is its start."""
    return lambda n: (None, delivered + n)


def run_opaque(
    shared: Sequence[Any],
    host: Host | None,
    hand: Hand | None,
    shared_seed: int,
    source_seed: int,
    stage_seed: int,
    in_worker: bool,
) -> Iterator[tuple[tuple[list[Any], Costs], bool]]:
    foreign, *stages = shared
    costs = Costs(1 + len(stages))
    # All instances must draw the same stream to deal it right, so the stages may not draw from its generators.
    is_dealt = hand is not None and hand.instances > 1 and any(stage.runs_user_code for stage in stages)
    seeds.seed_globals(stage_seed if is_dealt else source_seed)
    foreign.widen_forks()
    can_run_ahead = foreign.can_run_ahead()
    records: list[Any] = []
    size = 1
    with foreign.hosted(host), foreign.seeded(shared_seed, source_seed):
        items: Iterable[Any] = _items(foreign, hand)
        if is_dealt and foreign.may_draw():
            items = DrawingApart(items, source_seed)
        try:
            for results in _results(_chunks(items) if can_run_ahead else ([item] for item in items), stages, costs):
                is_full = len(records) + len(results) >= size or perf_counter() - costs.start > _BLOCK_SECONDS
                if not (is_full or can_run_ahead):
                    try:  # the pipe may change what it yielded once it is asked for more
                        results = [*map(value_copy, results)]
                    except NotPlain, RecursionError:
                        results, is_full = pickled_copy(results) if in_worker else (results, True)
                records += results
                if is_full:
                    size = min(8 * size, _MAX_BLOCK_RECORDS, 1 + BLOCK_BYTES // estimate_bytes(records[-1]))
                    yield (records, _spent(costs)), False
                    records, costs.start = [], perf_counter()
        except Exception:
            if records:
                yield (records, _spent(costs)), False
            raise
    yield (records, _spent(costs)), True


def _spent(costs: Costs) -> Costs:
    costs.seconds[0] = perf_counter() - costs.start - sum(costs.seconds)
    return costs.hand_over()


def _items(foreign: Foreign, hand: Hand | None) -> Iterator[Any]:
    if hand is None:
        yield from foreign.iterate()
    elif hand.dealing is Dealing.STRIDE:
        yield from islice(foreign.iterate(), hand.instance, None, hand.instances)
    else:
        try:
            run = hand.of(range(len(foreign.iterable)))  # type: ignore[arg-type]
        except TypeError as error:
            raise ValueError(f"sharding_filter(contiguous=True) needs a length, which {foreign!r} lacks") from error
        yield from islice(foreign.iterate(), run.start, None if hand.instance == hand.instances - 1 else run.stop)


def _chunks(items: Iterable[Any]) -> Iterator[list[Any]]:
    """Their sizes decide the order of the stages' random draws, so they depend on the data alone, not on the clock."""
    items, size = iter(items), 1
    while True:
        chunk: list[Any] = []
        try:
            chunk.extend(islice(items, size))
        except Exception:
            yield from [chunk] if chunk else []
            raise
        if not chunk:
            return
        size = min(2 * size, MAX_CHUNK, 1 + BLOCK_BYTES // estimate_bytes(chunk[-1]))
        yield chunk


def _results(chunks: Iterator[list[Any]], stages: list[RecordStage], costs: Costs) -> Iterator[list[Any]]:
    if not stages:
        return chunks
    numbered: list[Any] = [None, *stages]  # as in `costs`, where the opaque part comes first
    return (block.records() for chunk in chunks for block in through(numbered, Objects(chunk), costs, 1))
