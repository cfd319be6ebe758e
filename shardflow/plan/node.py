"""The parts of a plan: operations, the nodes that chain them, and the site at which a node is built."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from shardflow.block import Indices
from shardflow.opaque.foreign import Host
from shardflow.sort import Sorted
from shardflow.sources.base import FileSource
from shardflow.streams.stream import Stream


@dataclass(frozen=True)
class Setting:
    """How a chain is run."""

    distributed: bool = False
    """The plan applies the DISTRIBUTED level, one instance a share."""
    replaces_sharding: bool = False
    """That level stands in for whatever sharding the user applied."""
    in_loader: bool = False
    heeds_default: bool = False
    """Every filter heeds DEFAULT, the only group that torch's DataLoader applies."""
    seeds_agree: bool = False
    """Every instance is given the same seed and epoch."""
    workers: int = 0
    group: Any = None
    salt: tuple[int, ...] = ()
    """Sets this process apart from others that run the same chain."""


@dataclass
class Prepared:
    """What an epoch has opened and worked out, by node key. Where a sort is missing, a plan is only described."""

    files: dict[str, FileSource] = field(default_factory=dict)
    sorts: dict[str, Sorted] = field(default_factory=dict)
    cuts: dict[tuple[str, int], Indices] = field(default_factory=dict)
    totals: dict[str, int | None] = field(default_factory=dict)
    trust_lengths: bool = False


class Node(NamedTuple):
    """`key` seeds the node. `label` names it in plans and timings."""

    op: Op
    inputs: tuple[Node, ...]
    key: str
    label: str


@dataclass(frozen=True)
class Site:
    """The share being built, and what lies between the node and the end of the chain."""

    setting: Setting
    prepared: Prepared
    shares: int = 1
    share: int = 0
    follows: Literal["shuffle", "sort"] | None = None
    """What comes next and will hide the order in which records arrive."""
    dealt_later: bool = False

    @property
    def salt(self) -> tuple[int, ...]:
        """For a source: records that will be dealt must first come alike in all instances."""
        return () if self.dealt_later else (*self.setting.salt, *([self.share] if self.shares > 1 else []))

    @property
    def host(self) -> Host | None:
        setting = self.setting
        if not (setting.in_loader or setting.distributed):
            return None
        ranks = (self.shares, self.share) if setting.distributed else None
        return Host(ranks, None, setting.group, setting.replaces_sharding)

    def build(self, node: Node) -> Stream:
        return node.op.build(node, self)

    def inputs_of(self, node: Node) -> tuple[Stream, ...]:
        site = self if node.op.ignores_order else replace(self, follows=None)
        return tuple(map(site.build, node.inputs))


class Op(ABC):
    """What a pipe does to its inputs. Immutable."""

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    def ignores_order(self) -> bool:
        """In whatever order and shares its input comes, the same records come out."""
        return False

    @abstractmethod
    def build(self, node: Node, site: Site) -> Stream: ...

    def identity(self) -> str:
        """What a checkpoint requires to be unchanged."""
        return self.name

    def size(self) -> int | None:
        """A batch size or budget. It is kept out of `identity`, since it may change at a resume."""
        return None

    def __repr__(self) -> str:
        return self.identity()

    def __deepcopy__(self, memo: dict[int, Any]) -> Op:
        return self
