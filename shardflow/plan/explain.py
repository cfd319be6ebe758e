"""A plan as text: the stages in the order they really run, where they run, and how often the data is read."""

from collections.abc import Iterator

from shardflow.plan.delivery import Delivery
from shardflow.plan.node import Node, Site
from shardflow.plan.ops import Sort
from shardflow.plan.plan import Chain, Plan
from shardflow.plan.sources import ReadFiles
from shardflow.streams.batch import Batch, Steps
from shardflow.streams.combine import Cycle
from shardflow.streams.opaque import OpaqueScan
from shardflow.streams.scan import Scan, Selection
from shardflow.streams.sequence import SequenceScan
from shardflow.streams.shards import ShardScan
from shardflow.streams.sorted import SortedScan
from shardflow.streams.stream import Stream, Stride, WindowShuffle
from shardflow.streams.tokens import TokenBatch
from shardflow.streams.transform import Step, Transform

_NAMES = {"Slice": "header, or a run for each rank", "Numbered": "enumerate", "Apart": "prefetch"}
Line = tuple[str, str]


def outline(node: Chain) -> str:
    """The chain as it was written."""
    if len(node.inputs) == 1:
        return f"{outline(node.inputs[0])}.{node.op!r}"
    return repr(node.op) + (f"[{', '.join(map(outline, node.inputs))}]" if node.inputs else "")


def explain(plan: Plan, ranks: int) -> str:
    site = plan.site(plan.described(ranks), ranks, 0)
    walk = _Walk(plan, site)
    delivery = Delivery.of(site.build(plan.root))
    lines = list(walk.lines(delivery.stream, 1))
    if delivery.batch:
        lines.append((f"batch({delivery.batch.size})", "rank process"))
    lines += walk.stages(delivery.finishing)
    if delivery.limit is not None:
        lines.append((f"header({delivery.limit})", "rank process"))
    length = delivery.stream.traits.length
    size = "length unknown" if length is None else f"{length:,} for rank 0"
    lines.append((f"deliver, uneven={plan.default_uneven(delivery)!r}", size))
    width = min(60, max(len(what) for what, _ in lines))
    title = f"Plan for {ranks} rank(s) with {plan.setting.workers} worker(s) each"
    return "\n".join([title, *(f"  {what:<{width}}  {where}" for what, where in lines)])


class _Walk:
    def __init__(self, plan: Plan, site: Site) -> None:
        self._plan, self._site = plan, site
        self._sources = {id(source): key for key, source in site.prepared.files.items()}

    def _node(self, key: str) -> Node:
        return next(node for node in self._plan.nodes if node.key == key)

    def stages(self, steps: tuple[Step, ...], where: str | None = None) -> Iterator[Line]:
        workers = self._plan.setting.workers
        in_workers = workers and any(step.stage.in_workers for step in steps)
        for step in steps:
            yield step.label, where or (f"{workers} worker(s)" if in_workers else "rank process")

    def lines(self, stream: Stream, reads: int) -> Iterator[Line]:
        if isinstance(stream, SortedScan):
            node = self._node(stream.key)
            assert isinstance(node.op, Sort)
            yield from self.lines(node.op.unsorted(node, self._site, 0), 1)
            yield node.label, f"rank process, across {self._site.shares} rank(s)"
            yield from self._shuffle(stream.selection, "the rank's sorted share")
        elif isinstance(stream, Scan | ShardScan):
            node = self._node(self._sources[id(stream.source)])
            assert isinstance(node.op, ReadFiles)
            if isinstance(stream, Scan):
                reads *= stream.selection.positions.step
            reads *= self._site.shares if node.key in self._plan.own_data else 1
            yield node.label, "threads; the data is read " + ("once" if reads == 1 else f"{reads} times")
            yield from self._selection(stream.selection, "whole shards" if isinstance(stream, ShardScan) else "runs")
            if isinstance(stream, Scan) and stream.selection.positions.step > 1:
                yield "", "(a shuffle, a sort or contiguous=True would let each rank read only its share)"
        elif isinstance(stream, SequenceScan):
            yield f"IterableWrapper({type(stream.items).__name__})", "rank process"
            yield from self._selection(stream.selection, "runs")
        elif isinstance(stream, OpaqueScan):
            where = f"copied into {stream.copies} worker(s)" if stream.copies else "rank process, one item at a time"
            yield repr(stream.foreign), where
            if stream.hand:
                yield "sharding_filter", f"every instance runs it whole; {stream.hand.dealing.value}"
            yield from self.stages(stream.steps, where)
        else:
            reads *= stream.hand.instances if isinstance(stream, Stride) else 1
            reads *= (stream.count or 1) if isinstance(stream, Cycle) else 1
            branches = getattr(stream, "branches", None)
            for upstream in branches or [stream.upstream]:  # type: ignore[attr-defined]
                yield from (("| " * bool(branches) + what, where) for what, where in self.lines(upstream, reads))
            yield from self.stages(stream.steps) if isinstance(stream, Transform) else [(_name(stream), "rank process")]

    def _selection(self, selection: Selection, unit: str) -> Iterator[Line]:
        if len(selection.salt) > 1:
            by_record = selection.positions.step > 1 and unit == "runs"
            yield "sharding_filter", "in the source; " + ("record i to rank i % W" if by_record else f"deals {unit}")
        yield from self._shuffle(selection, "all the data")

    def _shuffle(self, selection: Selection, extent: str) -> Iterator[Line]:
        if selection.shuffle:
            yield "shuffle", f"in the source, over {extent}"


def _name(stream: Stream) -> str:
    match stream:
        case Stride():
            return "sharding_filter, record i to rank i % W"
        case WindowShuffle():
            return f"shuffle, in windows of {stream.window:,}"
        case Batch():
            return f"batch({stream.size})"
        case TokenBatch():
            return f"cut batches of {stream.max_tokens:,} tokens"
        case Steps():
            return "cut whole steps" + (", and shuffle them alike on all ranks" if stream.shuffle else "")
    return _NAMES.get(type(stream).__name__, type(stream).__name__.lower())
