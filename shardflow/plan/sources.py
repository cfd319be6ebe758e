"""The operations that start a chain."""

import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from shardflow.opaque.foreign import Foreign
from shardflow.plan.node import Node, Op, Site
from shardflow.sources.base import Files
from shardflow.stages.base import RecordStage
from shardflow.stages.functions import GetItem
from shardflow.streams.opaque import OpaqueScan
from shardflow.streams.scan import Scan, Selection
from shardflow.streams.sequence import SequenceScan
from shardflow.streams.shards import ShardScan
from shardflow.streams.stream import Stream
from shardflow.streams.transform import Step, Transform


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

    @cached_property
    def stage(self) -> RecordStage | None:
        """A class of the user's may do any work to get a record, so that is a stage, for the workers."""
        is_built_in = type(self.items) in (list, tuple, range, str, bytes)
        return (
            None
            if is_built_in or isinstance(self.items, np.ndarray | torch.Tensor)
            else GetItem(self.items, self.deepcopy)
        )

    def build(self, node: Node, site: Site) -> Stream:
        places = range(len(self.items))
        scan = SequenceScan(places if self.stage else self.items, self.deepcopy, Selection.of(places, site.salt))
        return Transform(scan, (Step(self.stage, node.key, repr(self.stage)),)) if self.stage else scan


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
