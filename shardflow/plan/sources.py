"""The operations that start a chain."""

import copy
from dataclasses import dataclass
from typing import Any

from shardflow.foreign import Foreign
from shardflow.plan.node import Node, Op, Site
from shardflow.sources.base import Files
from shardflow.streams.opaque import OpaqueScan
from shardflow.streams.scan import Scan, Selection
from shardflow.streams.sequence import SequenceScan
from shardflow.streams.shards import ShardScan
from shardflow.streams.stream import Stream


@dataclass(frozen=True, repr=False)
class ReadFiles(Op):
    files: Files

    @property
    def name(self) -> str:
        return self.files.name

    def identity(self) -> str:
        return f"{self.name}({self.files.options})"

    def __repr__(self) -> str:
        return repr(self.files)

    def build(self, node: Node, site: Site) -> Stream:
        source = site.prepared.files[node.key]
        return Scan.of(source, site.salt) if source.counted else ShardScan.of(source, site.salt)


@dataclass(frozen=True, repr=False, eq=False)
class ReadSequence(Op):
    items: Any
    deepcopy: bool
    name = "IterableWrapper"

    def __repr__(self) -> str:
        return f"{self.name}({type(self.items).__name__} of {len(self.items):,})"

    def build(self, node: Node, site: Site) -> Stream:
        return SequenceScan(self.items, self.deepcopy, Selection.of(range(len(self.items)), site.salt))


@dataclass(frozen=True, repr=False)
class ReadOpaque(Op):
    foreign: Foreign
    name = "opaque"

    def identity(self) -> str:
        return repr(self.foreign)

    def __deepcopy__(self, memo: dict[int, Any]) -> Op:
        return ReadOpaque(copy.deepcopy(self.foreign, memo))

    def build(self, node: Node, site: Site) -> Stream:
        trust_length = site.prepared.trust_lengths
        return OpaqueScan(self.foreign, node.key, site.host, site.setting.workers, site.salt, trust_length)
