"""The saved state: where an epoch stands, and enough about its chain and data to refuse any other."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import zip_longest
from pathlib import PurePath
from typing import Any

from shardflow.engine.lane import Mark
from shardflow.errors import StateError
from shardflow.plan.delivery import Delivery
from shardflow.plan.node import Prepared
from shardflow.plan.plan import Plan
from shardflow.plan.sources import ReadFiles, ReadSequence
from shardflow.seeds import digest
from shardflow.streams.tokens import TokenBatch

VERSION = 1
_FILE_GROUPS = 16
_SAMPLED_ITEMS = 1024


@dataclass(frozen=True)
class Position:
    """A point inside an epoch that was cut into `shares`. If it is one `rank`'s own, `marks` holds only that share's.
    `workers` is set where an opaque part makes the order depend on them."""

    step: int
    shares: int
    marks: Sequence[Mark]
    rank: int | None = None
    workers: int | None = None


@dataclass(frozen=True)
class Signature:
    """`data` describes each source in a few lines of text."""

    stages: list[str]
    sizes: dict[str, int]
    data: dict[str, list[str]]

    @classmethod
    def of(cls, plan: Plan, prepared: Prepared, ranks: int) -> Signature:
        data = {}
        for op, _, key, _ in plan.nodes:
            if isinstance(op, ReadFiles):
                data[key] = _describe_files(prepared.files[key].fingerprint)
            elif isinstance(op, ReadSequence) and not (ranks > 1 and key in plan.own_data):
                data[key] = _describe_items(range(len(op.items)) if op.stage else op.items)
        sizes = {node.key: size for node in plan.nodes if (size := node.op.size())}
        return cls([node.op.identity() for node in plan.nodes], sizes, data)


def _describe_files(files: Sequence[tuple[str, str]]) -> list[str]:
    size = max(1, -(-len(files) // _FILE_GROUPS))
    groups = [files[start : start + size] for start in range(0, len(files), size)]
    names = (group[0][0] + (f" and {len(group) - 1} more" if len(group) > 1 else "") for group in groups)
    return [f"{len(files)} file(s)", *(f"{name} ({digest(group)})" for name, group in zip(names, groups, strict=True))]


def _describe_items(items: Any) -> list[str]:
    """Only text and numbers look the same in every process. They cover the usual fault, an unsorted list of files."""
    sample = (items[index] for index in range(0, len(items), len(items) // _SAMPLED_ITEMS + 1))
    plain = [repr(item)[:256] if isinstance(item, str | bytes | int | PurePath) else None for item in sample]
    return [f"a sequence of {len(items)} records ({digest(plain)})"]


def first_difference(ours: Sequence[str], theirs: Sequence[str]) -> tuple[str, str] | None:
    return next(((a, b) for a, b in zip_longest(ours, theirs, fillvalue="nothing") if a != b), None)


@dataclass(frozen=True)
class State:
    """With no `position`, the start of the epoch."""

    seed: int
    epoch: int
    position: Position | None
    signature: Signature

    def to_dict(self) -> dict[str, Any]:
        body = asdict(self)
        return {"version": VERSION, "state": json.dumps({**body, "check": digest(body)}, separators=(",", ":"))}

    @classmethod
    def from_dict(cls, saved: Any) -> State:
        if not (isinstance(saved, Mapping) and isinstance(saved.get("version"), int) and "state" in saved):
            found = f"keys {list(saved)}" if isinstance(saved, Mapping) else f"a {type(saved).__name__}"
            raise StateError(f"a loader's state is a dict with 'version' and 'state', but this has {found}")
        if saved["version"] != VERSION:
            raise StateError(
                f"the state has format version {saved['version']}, and this shardflow reads version {VERSION};"
                " if it is newer, upgrade shardflow"
            )
        try:
            body = json.loads(saved["state"])
            if body.pop("check") != digest(body):
                raise ValueError("its checksum does not match")
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise StateError(f"the state is damaged: {error}") from error
        if position := body["position"]:
            position = Position(**{**position, "marks": [Mark(*mark) for mark in position["marks"]]})
        return cls(body["seed"], body["epoch"], position, Signature(**body["signature"]))

    def require_chain(self, now: Signature) -> None:
        saved = self.signature
        if difference := first_difference(saved.stages, now.stages):
            raise StateError(
                "the state was saved with other stages: it has {} where this chain has {}".format(*difference)
                + f" (saved: {', '.join(saved.stages)}; now: {', '.join(now.stages)})"
            )
        for key in saved.data.keys() & now.data.keys():
            if difference := first_difference(saved.data[key], now.data[key]):
                raise StateError(
                    "the state was saved with other data: it has {} where this chain has {}".format(*difference)
                    + _first_changed_file(saved.data[key], now.data[key])
                )

    def require_resumable(self, plan: Plan, now: Signature, delivery: Delivery, rank: int, ranks: int) -> None:
        position = self.position
        if position is None:
            return
        if position.rank is not None and (position.rank, position.shares) != (rank, ranks):
            raise StateError(
                f"the state belongs to rank {position.rank} of {position.shares}, and this is rank {rank} of {ranks};"
                " ranks that take unequal steps each save and load their own"
            )
        if (plan.is_opaque or plan.own_data) and position.shares != ranks:
            raise StateError(
                f"the state was saved on {position.shares} rank(s), and there are {ranks}; a chain with an opaque part,"
                " or whose ranks bring their own data, resumes only on as many"
            )
        if position.workers not in (None, plan.setting.workers):
            raise StateError(
                f"the state was saved with {position.workers} worker(s), and there are {plan.setting.workers};"
                " a chain with an opaque part resumes only with as many"
            )
        # The cursors count records, not batches, only where the loader cuts the batches itself.
        by_record = delivery.batch or isinstance(delivery.stream, TokenBatch)
        free = plan.last_batching if by_record and not any(mark.inner for mark in position.marks) else None
        for key, size in self.signature.sizes.items():
            if size != now.sizes[key] and not (free and free.key == key):
                raise StateError(
                    f"the state was saved with {key.split()[0]}({size}), and this chain has {now.sizes[key]}; inside an"
                    " epoch only the last batch size can change, and not if its batches are sorted steps or reordered"
                )


def _first_changed_file(saved: list[str], now: list[str]) -> str:
    """Where the count of files differs, the first line alone would not name one."""
    difference = first_difference(saved[1:], now[1:])
    return ", and {} where it has {}".format(*difference) if difference and saved[0] != now[0] else ""
