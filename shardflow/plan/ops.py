"""The operations that continue a chain. Each turns its inputs' streams into its own."""

from dataclasses import dataclass, replace
from typing import Any

from shardflow.plan.node import Node, Op, Site
from shardflow.sharding import DISTRIBUTED, MULTIPROCESSING, SHARDING_PRIORITIES, Sharding
from shardflow.sort import SortOptions
from shardflow.stages.base import RecordStage
from shardflow.stages.functions import function_name
from shardflow.streams.batch import Batch, Steps
from shardflow.streams.combine import Concat, Cycle, Zip
from shardflow.streams.mix import Mix
from shardflow.streams.numbered import Numbered
from shardflow.streams.opaque import OpaqueScan
from shardflow.streams.pack import Pack
from shardflow.streams.piece import Pieces
from shardflow.streams.scan import Selection
from shardflow.streams.sorted import SortedScan, Unsorted, sorted_places
from shardflow.streams.stream import Dealing, Hand, Run, Shuffle, Stream, Traits
from shardflow.streams.tokens import Measure, TokenBatch
from shardflow.streams.transform import Step, Transform


def then(stream: Stream, step: Step) -> Stream:
    """The stream with one more per-record stage, fused with those before it."""
    # An opaque part's batches stay lists until the loader has had the chance to cut them.
    if isinstance(stream, OpaqueScan) and step.stage.group_size == 1 and not stream.traits.batched:
        return replace(stream, steps=(*stream.steps, step))
    return stream.then(step) if isinstance(stream, Transform) else Transform(stream, (step,))


@dataclass(frozen=True, repr=False)
class Apply(Op):
    stage: RecordStage
    ignores_order = True

    @property
    def name(self) -> str:
        return self.stage.name

    def identity(self) -> str:
        return self.stage.identity()

    def __repr__(self) -> str:
        return repr(self.stage)

    def build(self, node: Node, site: Site) -> Stream:
        return then(site.inputs_of(node)[0], Step(self.stage, node.key, node.label))


@dataclass(frozen=True, repr=False)
class Shard(Op):
    sharding: Sharding
    contiguous: bool
    name = "sharding_filter"

    def identity(self) -> str:
        only, (instances, instance) = self.sharding.only, self.sharding.place()
        arguments = [
            *([] if only is None else [{int(group): group.name for group in SHARDING_PRIORITIES}.get(only, str(only))]),
            *(["contiguous=True"] if self.contiguous else []),
            *([f"instance {instance} of {instances}"] if instances > 1 else []),
        ]
        return f"{self.name}({', '.join(arguments)})"

    def build(self, node: Node, site: Site) -> Stream:
        sharding = self.sharding
        if site.setting.distributed:
            sharding = sharding.apply(site.shares, site.share, DISTRIBUTED)
        instances, instance = sharding.place()
        stream = replace(site, dealt_later=site.dealt_later or instances > 1).build(node.inputs[0])
        hand = Hand(instances, instance, self._dealing(stream, site))
        if isinstance(stream, OpaqueScan) and stream.can_take(hand) and not self.contiguous:
            stream = replace(stream, deals_to_workers=stream.deals_to_workers or sharding.heeds(MULTIPROCESSING))
        return stream.deal(hand) if instances > 1 else stream

    def _dealing(self, stream: Stream, site: Site) -> Dealing:
        if self.contiguous:
            return Dealing.CONTIGUOUS
        if site.follows == "sort" and site.setting.distributed:
            return Dealing.UNITS
        return Dealing.ANY if site.follows or stream.traits.scattered else Dealing.STRIDE


@dataclass(frozen=True, repr=False)
class ShuffleOp(Op):
    buffer_size: int | None
    seed: int | None
    enabled: bool = True
    name = "shuffle"

    def identity(self) -> str:
        arguments = {"buffer_size": self.buffer_size, "seed": self.seed, "enabled": None if self.enabled else False}
        return _call(self.name, arguments)

    def build(self, node: Node, site: Site) -> Stream:
        if not self.enabled:
            return site.build(node.inputs[0])
        stream = replace(site, follows=site.follows or "shuffle").build(node.inputs[0])
        if site.follows == "sort" and stream.traits.extent is not None:  # ties go by source position all the same
            return stream
        # A loader checks that the ranks give the same seed; elsewhere each instance may have its own.
        across = site.setting.seeds_agree and (self.seed is None or site.setting.distributed or site.setting.in_loader)
        return stream.shuffled(Shuffle(node.key, self.buffer_size, self.seed, across))


@dataclass(frozen=True, repr=False)
class Sort(Op):
    options: SortOptions
    stage: RecordStage | None
    name = "global_sort"

    def identity(self) -> str:
        return self.options.identity().replace("<function>", function_name(self.options.key))

    def unsorted(self, node: Node, site: Site, share: int) -> Stream:
        """What one share puts into the sort."""
        return replace(site, share=share, follows="sort", dealt_later=False).build(node.inputs[0])

    def build(self, node: Node, site: Site) -> Stream:
        before = self.unsorted(node, site, site.share).traits
        result = site.prepared.sorts.get(node.key)
        total = result.total if result else site.prepared.totals.get(node.key)
        places = sorted_places(total or 0, site.shares, site.share, self.options.layout)
        is_here = result and site.share in result.shares  # after a resize, a rank may have no share
        source = result.source(site.share) if result and is_here else Unsorted(None if total is None else len(places))
        selection = Selection.of(range(len(places)), site.salt)
        return SortedScan(source, selection, node.key, before, total or 0, site.shares, places)


@dataclass(frozen=True, repr=False)
class BatchOp(Op):
    batch_size: int
    drop_last: bool
    wrapper: type
    name = "batch"

    def identity(self) -> str:
        return _call(self.name, {"drop_last": self.drop_last or None})

    def size(self) -> int:
        return self.batch_size

    def __repr__(self) -> str:
        return f"batch({self.batch_size}{', drop_last=True' * self.drop_last})"

    def build(self, node: Node, site: Site) -> Stream:
        return Batch(site.inputs_of(node)[0], self.batch_size, self.drop_last, self.wrapper)


@dataclass(frozen=True, repr=False)
class BatchByTokens(Op):
    stage: Measure
    name = "batch_by_tokens"

    def identity(self) -> str:
        return self.stage.identity()

    def size(self) -> int:
        return self.stage.max_tokens

    def __repr__(self) -> str:
        return repr(self.stage).replace("(", f"({self.size()}, length=", 1)

    def build(self, node: Node, site: Site) -> Stream:
        (stream,) = site.inputs_of(node)
        if isinstance(node.inputs[0].op, Sort):
            return Steps(stream, site.prepared.cuts.get((node.key, site.share)))
        return TokenBatch(Transform(stream, (Step(self.stage, node.key, node.label),)), self.size())


@dataclass(frozen=True, repr=False)
class PackOp(Op):
    length: int
    column: str
    eos: int | None
    pad: int
    name = "pack"

    def identity(self) -> str:
        return _call(self.name, {"length": self.length, "column": self.column, "eos": self.eos})

    def build(self, node: Node, site: Site) -> Stream:
        return Pack(site.inputs_of(node)[0], self.length, self.column, self.eos, self.pad)


@dataclass(frozen=True, repr=False)
class Header(Op):
    limit: int
    name = "header"

    def identity(self) -> str:
        return f"header({self.limit})"

    def build(self, node: Node, site: Site) -> Stream:
        return site.inputs_of(node)[0].head(self.limit)


@dataclass(frozen=True, repr=False)
class CycleOp(Op):
    count: int | None
    name = "cycle"
    ignores_order = True

    def identity(self) -> str:
        return f"cycle({self.count})"

    def build(self, node: Node, site: Site) -> Stream:
        return Cycle(site.inputs_of(node)[0], self.count)


@dataclass(frozen=True, repr=False)
class Enumerate(Op):
    first: int
    name = "enumerate"

    def build(self, node: Node, site: Site) -> Stream:
        return Numbered(site.inputs_of(node)[0], self.first)


class ConcatOp(Op):
    name = "concat"
    ignores_order = True

    def build(self, node: Node, site: Site) -> Stream:
        return Concat(site.inputs_of(node))


class ZipOp(Op):
    name = "zip"

    def build(self, node: Node, site: Site) -> Stream:
        return Zip(site.inputs_of(node))


@dataclass(frozen=True, repr=False)
class MixOp(Op):
    weights: tuple[float, ...]
    stop: str
    seed: int | None = None
    name = "mix"

    @property
    def ignores_order(self) -> bool:
        return self.stop == "all"

    def identity(self) -> str:
        return _call(self.name, {"weights": [round(w, 9) for w in self.weights], "stop": self.stop, "seed": self.seed})

    def build(self, node: Node, site: Site) -> Stream:
        return Mix(site.inputs_of(node), self.weights, self.stop, Shuffle(node.key, seed=self.seed))


class FullSync(Op):
    """Asks the loader to drop what some ranks have beyond the others."""

    name = "fullsync"
    ignores_order = True

    def build(self, node: Node, site: Site) -> Stream:
        return site.inputs_of(node)[0]


class Prefetch(Op):
    """Lets an opaque part run ahead of the stages behind it, which can then go to the workers."""

    name = "prefetch"
    ignores_order = True

    def build(self, node: Node, site: Site) -> Stream:
        (stream,) = site.inputs_of(node)
        return Apart(stream) if isinstance(stream, OpaqueScan) and not stream.copies else stream


@dataclass(frozen=True)
class Apart(Stream):
    upstream: Stream

    def describe(self) -> Traits:
        return self.upstream.traits

    def produce(self, run: Run, anchor: Any) -> Pieces:
        return self.upstream.produce(run, anchor)


def _call(name: str, arguments: dict[str, Any]) -> str:
    return f"{name}({', '.join(f'{key}={value!r}' for key, value in arguments.items() if value is not None)})"
