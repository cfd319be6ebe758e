"""The words in which a benchmark is described, and its results are kept."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from benchmarks.checks import Observation
from benchmarks.data import SHARDS


@dataclass(frozen=True)
class Entry:
    """One contender in one row."""

    name: str
    contender: str  # "module.function" in benchmarks.contenders
    options: dict[str, Any] = field(default_factory=dict)
    ranks: int = 1
    data: str | None = None  # in place of the row's
    environment: Literal["ours", "peers", "torchdata-0.9"] = "ours"
    slow: bool = False  # warmed up and checked on one shard, then timed once, while no other contender is alive
    shards: int = SHARDS  # a slow entry's time on this many is scaled up
    compared: bool = True
    needs_namespace: bool = False
    note: str = ""

    @property
    def is_ours(self) -> bool:
        return self.contender.startswith("with_shardflow.")


@dataclass(frozen=True)
class Run:
    seconds: float
    first_batch: float
    bytes_fetched: int = 0
    round_trips: int = 0


@dataclass
class Result:
    entry: Entry
    files: list[Path] = field(default_factory=list)
    runs: list[Run] = field(default_factory=list)
    shards: int = SHARDS
    idle_bytes: int = 0
    peak_bytes: int = 0
    observed: list[Observation] = field(default_factory=list)  # for each rank
    skipped: str = ""
    fault: str = ""

    def median(self, figure: str) -> float:
        return statistics.median(getattr(run, figure) for run in self.runs)

    @property
    def seconds(self) -> float:
        return self.median("seconds") * SHARDS / self.shards


Results = dict[str, Result]


@dataclass(frozen=True)
class Target:
    """A figure that must be at least `must`, or with `ceiling` at most. It is left out if an entry it needs is."""

    label: str
    figure: Callable[[Results], float]
    must: float
    aim: float | None = None
    ceiling: bool = False
    unit: str = "\N{MULTIPLICATION SIGN}"


@dataclass(frozen=True)
class Row:
    code: str
    title: str
    data: str | None
    observer: str | None  # a function in benchmarks.checks
    entries: list[Entry]
    targets: list[Target]
    remote: bool = False
    timed: bool = True  # otherwise its one run, which is checked and has its memory sampled, tells all
