"""The collective work that comes before an epoch's first batch: sorting, and cutting sorted shares into steps."""

import hashlib
import pickle
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

import numpy as np

from shardflow.block import Block, Indices
from shardflow.distributed.peers import Peers
from shardflow.engine.schedule import spread_cuts
from shardflow.plan.node import Node, Prepared
from shardflow.plan.ops import BatchByTokens, Sort
from shardflow.plan.plan import Plan
from shardflow.plan.sources import ReadFiles, ReadOpaque, ReadSequence
from shardflow.seeds import digest
from shardflow.sort import Sorted, sort_records
from shardflow.storage import RAMP_FACTOR, Ramp
from shardflow.streams.batch import with_more_cuts
from shardflow.streams.sorted import SortedScan
from shardflow.streams.stream import Run, Stream
from shardflow.streams.tokens import greedy_offsets, lengths_of
from shardflow.streams.transform import Step, Transform

_SHARE_BITS = 40


class SortResults:
    """The sorts that later epochs may reuse, each with what must be unchanged. A copy starts empty."""

    def __init__(self) -> None:
        self.kept: dict[str, tuple[str, Sorted]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()


class Preparation:
    def __init__(self, plan: Plan, prepared: Prepared, shares: int, peers: Peers, run: Run) -> None:
        self._plan, self._prepared, self._shares, self._peers, self._run = plan, prepared, shares, peers, run
        self._own = range(peers.rank, shares, peers.size)

    def carry_out(self, results: SortResults, cleanup: ExitStack) -> None:
        for node in self._plan.nodes:
            if isinstance(node.op, Sort):
                result = self._prepared.sorts[node.key] = self._sort(node, node.op, results)
                if node.key not in results.kept:
                    cleanup.callback(result.close)
            elif isinstance(node.op, BatchByTokens) and isinstance(node.inputs[0].op, Sort):
                self._cut(node, node.op, node.inputs[0].op.options.layout)

    def _sort(self, node: Node, op: Sort, results: SortResults) -> Sorted:
        site, options = self._plan.site(self._prepared, self._shares, 0), op.options
        sample = op.unsorted(node, site, self._own[0] if self._own else 0).traits
        if sample.endless:
            raise ValueError("global_sort() cannot sort an endless cycle(); put the cycle behind the sort")
        identity = validity = None
        if options.cache is True:
            validity = digest(self._shares)
        elif options.cache_folder or not (options.cache is False or sample.varies or options.runs_user_code):
            # Ranks may see different copies of the files, or bring different records.
            identity = digest(list(dict.fromkeys(self._peers.gather(self._input_identity(node, sample.extent)))))
            validity = digest(identity, self._shares)
        if all(self._peers.gather(node.key in results.kept and results.kept[node.key][0] == validity)):
            return results.kept[node.key][1]
        results.kept.pop(node.key, None)
        with closing(self._blocks(node, op)) as blocks:
            meter = self._run.meter
            result = sort_records(blocks, options, self._peers, shares=self._shares, meter=meter, identity=identity)
        if validity:
            results.kept[node.key] = validity, result
        return result

    def _brings_own(self, node: Node) -> bool:
        return self._shares > 1 and any(each.key in self._plan.own_data for each in self._plan.upstream_of(node))

    def _input_identity(self, node: Node, extent: int | None) -> str:
        parts: list[Any] = [self._shares if extent is None or self._brings_own(node) else None]
        for op, _, key, label in self._plan.upstream_of(node):
            parts += [op.identity(), op.size()]
            if isinstance(op, ReadFiles):
                parts += [self._prepared.files[key].fingerprint, self._prepared.files[key].revision]
            elif isinstance(op, ReadSequence):
                parts.append(hashlib.blake2b(pickle.dumps(op.items)).hexdigest())
            elif isinstance(op, ReadOpaque):
                raise ValueError(f"global_sort(cache=folder) cannot tell whether {label} has changed; use cache=True")
        return digest(parts)

    def _blocks(self, node: Node, op: Sort) -> Any:
        ahead_bytes = op.options.ahead_bytes(self._run.ahead_bytes)
        run = replace(self._run, ahead_bytes=ahead_bytes, ramp=Ramp(RAMP_FACTOR, is_busy=True))
        for share in self._own:
            stream = op.unsorted(node, self._plan.site(self._prepared, self._shares, share), share)
            if op.stage:
                step = Step(op.stage, node.key, f"key of {node.label}")
                stream = stream.then(step) if isinstance(stream, Transform) else Transform(stream, (step,))
            by_rank = stream.traits.extent is None or self._brings_own(node)
            start = share << _SHARE_BITS
            for block in _blocks_of(stream, run):
                yield block.placed(np.arange(start, start := start + len(block))) if by_rank else block
                del block

    def _cut(self, node: Node, op: BatchByTokens, layout: str) -> None:
        lengths = {share: self._lengths(node, op, share) for share in self._own}
        total, shares = self._prepared.sorts[node.inputs[0].key].total, self._shares
        if layout == "interleaved":  # row i of every share is in one step, which must fit its longest record
            longest = np.zeros(-(-total // shares), np.int64)
            for each in lengths.values():
                np.maximum(longest[: len(each)], each, out=longest[: len(each)])
            steps = greedy_offsets(self._peers.maximum(longest), op.size())
            offsets = {share: np.unique(np.minimum(steps, len(each))) for share, each in lengths.items()}
            counts = np.full(shares, len(steps) - 1)
        else:
            offsets = {share: greedy_offsets(each, op.size()) for share, each in lengths.items()}
            known = np.zeros((2, shares), np.int64)
            for share, each in offsets.items():
                known[:, share] = len(each) - 1, each[-1]
            counts, records = self._peers.sum(known)
            # The last batches may be single records, so the cuts that even out the steps are made where there is room.
            counts = counts + spread_cuts(records - counts, -int(counts.sum()) % shares)
        for share, each in offsets.items():
            self._prepared.cuts[node.key, share] = with_more_cuts(each, int(min(counts[share], each[-1])))

    def _lengths(self, node: Node, op: BatchByTokens, share: int) -> Indices:
        scan = self._plan.site(self._prepared, self._shares, share).build(node.inputs[0])
        assert isinstance(scan, SortedScan)
        stream = Transform(scan.only(op.stage.column), (Step(op.stage, node.key, node.label),))
        return np.concatenate([np.zeros(0, np.int64), *map(lengths_of, _blocks_of(stream, self._run))])


def _blocks_of(stream: Stream, run: Run) -> Iterator[Block]:
    with closing(stream.pieces(run)) as pieces:
        for piece in pieces:
            yield piece.block
            del piece
