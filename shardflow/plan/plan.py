"""A chain of pipes, checked and numbered."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Protocol

from shardflow.meter import Meter
from shardflow.plan.delivery import Delivery
from shardflow.plan.node import Node, Op, Prepared, Setting, Site
from shardflow.plan.ops import Apply, BatchByTokens, BatchOp, FullSync, Shard, Sort
from shardflow.plan.sources import ReadFiles, ReadOpaque, ReadSequence
from shardflow.sharding import DISTRIBUTED, Sharding, refuse_overlap
from shardflow.streams.stream import Stream


class Chain(Protocol):
    @property
    def op(self) -> Op: ...

    @property
    def inputs(self) -> Sequence[Chain]: ...


class Plan:
    """`nodes` lists inputs before what they feed. A pipe that is used twice is one node, and so draws alike."""

    def __init__(self, chain: Chain, setting: Setting) -> None:
        self.setting = setting
        self.nodes: list[Node] = []
        self._node_of: dict[int, Node] = {}
        self._seen: Counter[str] = Counter()
        self.root = self._add(chain)
        self.own_data: set[str] = set()
        """The sources that no filter deals to ranks: each rank brings its own."""
        self._check(self.root, [])

    def _add(self, chain: Chain) -> Node:
        if id(chain) not in self._node_of:
            inputs, op = tuple(map(self._add, chain.inputs)), chain.op
            if isinstance(op, Shard) and self.setting.distributed:
                sharding = op.sharding.without(DISTRIBUTED)
                op = replace(op, sharding=Sharding(sharding.only) if self.setting.replaces_sharding else sharding)
            elif isinstance(op, Shard) and self.setting.heeds_default:
                op = replace(op, sharding=replace(op.sharding, only=None))
            text = repr(op)
            self._seen.update([f"{op.name} ", text])
            label = text if self._seen[text] == 1 else f"{text} #{self._seen[text]}"
            self.nodes.append(Node(op, inputs, f"{op.name} {self._seen[f'{op.name} ']}", label))
            self._node_of[id(chain)] = self.nodes[-1]
        return self._node_of[id(chain)]

    def _check(self, node: Node, heeded: list[int | None]) -> None:
        op = node.op
        if isinstance(op, Shard):
            heeded = [*heeded, op.sharding.only]
        by_rank = None in heeded or DISTRIBUTED in heeded
        for inner in op.foreign.heeded() if isinstance(op, ReadOpaque) else [[]]:
            refuse_overlap(heeded + inner)
        if isinstance(op, Sort) and by_rank and self.setting.distributed:
            raise ValueError(
                "a sharding_filter behind global_sort() would deal each rank's share again; put it before the sort,"
                " where layout='interleaved' gives sorted record p to rank p % W"
            )
        if not (node.inputs or by_rank or (isinstance(op, ReadOpaque) and op.foreign.is_sharded_by(DISTRIBUTED))):
            self.own_data.add(node.key)
        for upstream in node.inputs:
            self._check(upstream, heeded)

    def require_sharded_files(self) -> None:
        for node in self.nodes:
            op = node.op
            is_files = isinstance(op, ReadFiles) or (isinstance(op, ReadOpaque) and op.foreign.lists_unsharded_files())
            if is_files and node.key in self.own_data:
                raise ValueError(
                    f"{node.label} has no sharding_filter() that deals it to ranks, so every rank would read every"
                    " record; add one, or load on this rank alone with reading_service=InProcessReadingService()"
                )

    def upstream_of(self, node: Node) -> list[Node]:
        """`node` and all that feeds it."""
        keys = {each.key for upstream in node.inputs for each in self.upstream_of(upstream)} | {node.key}
        return [each for each in self.nodes if each.key in keys]

    @property
    def is_opaque(self) -> bool:
        return any(isinstance(node.op, ReadOpaque) for node in self.nodes)

    @property
    def last_batching(self) -> Node | None:
        node = self.root
        while not isinstance(node.op, BatchOp | BatchByTokens) and len(node.inputs) == 1:
            node = node.inputs[0]
        return node if node.op.size() else None

    def default_uneven(self, delivery: Delivery) -> str:
        last = self.last_batching
        drops_last = delivery.batched and last is not None and isinstance(last.op, BatchOp) and last.op.drop_last
        if drops_last or any(isinstance(node.op, FullSync) for node in self.nodes):
            return "drop"
        return "balance" if delivery.batched else "keep"

    def worker_objects(self) -> list[Any]:
        """All that holds users' code, for the workers to have from their start."""
        found: list[Any] = []
        for op, *_ in self.nodes:
            if isinstance(op, ReadOpaque) and op.foreign.copies(1, sharded=True):
                found.append(op.foreign)
            elif isinstance(op, Apply | BatchByTokens | Sort | ReadSequence) and op.stage:
                found.append(op.stage)
        return found

    @property
    def needs_workers(self) -> bool:
        """Reading, shuffling, sorting and collating columns are faster on threads, with nothing sent anywhere."""
        return any(getattr(each, "in_workers", True) for each in self.worker_objects())

    def open(self, meter: Meter, *, refresh: bool) -> Prepared:
        readers = ((node.key, node.op.files) for node in self.nodes if isinstance(node.op, ReadFiles))
        return Prepared({key: files.open(meter, refresh=refresh) for key, files in readers})

    def site(self, prepared: Prepared, shares: int, share: int) -> Site:
        return Site(self.setting, prepared, shares, share)

    def stream(self, prepared: Prepared, shares: int, share: int) -> Stream:
        return self.site(prepared, shares, share).build(self.root)

    def described(self, shares: int) -> Prepared:
        """Enough to build every share's stream and ask for its length, but not to read it."""
        prepared = replace(self.open(Meter(), refresh=False), trust_lengths=True)
        for node in self.nodes:
            unseen = shares > 1 and any(each.key in self.own_data for each in self.upstream_of(node))
            if isinstance(node.op, Sort) and not unseen:
                site = self.site(prepared, shares, 0)
                lengths = [node.op.unsorted(node, site, share).traits.length for share in range(shares)]
                prepared.totals[node.key] = None if None in lengths else sum(length or 0 for length in lengths)
        return prepared
