"""What a loader's epoch counted, and where its time went."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from os import PathLike
from pathlib import Path
from typing import Any

from shardflow.meter import Span

OTHER_RANKS = "other ranks"
_NEGLIGIBLE = 0.05


@dataclass(frozen=True, repr=False)
class LoaderStats(Mapping[str, Any]):
    """This rank's figures for the current or latest epoch, by attribute or by key. Printed, it names the bottleneck.

    The counts are of records, but for `steps`. `waited` is the seconds that the loop spent waiting for data, out of
    `elapsed`. `stage_seconds` adds up all threads and workers, so it can exceed both.
    """

    steps: int = 0
    delivered: int = 0
    filtered: int = 0
    skipped: int = 0
    dropped: int = 0
    padded: int = 0
    bytes_fetched: int = 0
    waited: float = 0.0
    elapsed: float = 0.0
    stage_seconds: Mapping[str, float] = field(default_factory=dict)
    workers: int = 0
    spans: Sequence[Span] = field(default=(), compare=False)

    def __iter__(self) -> Iterator[str]:
        return (each.name for each in fields(self) if each.name != "spans")

    def __len__(self) -> int:
        return len(fields(self)) - 1

    def __getitem__(self, name: str) -> Any:
        if name not in iter(self):
            raise KeyError(name)
        return getattr(self, name)

    @property
    def bottleneck(self) -> str | None:
        """The stage that took the most time."""
        return max(self.stage_seconds, key=self.stage_seconds.__getitem__, default=None)

    @property
    def advice(self) -> str:
        stage = self.bottleneck or ""
        if self.waited <= _NEGLIGIBLE * self.elapsed:
            return "the loop hardly waits for data, so a faster loader would not speed it up"
        if stage == OTHER_RANKS:
            return "another rank is slower; look at its stats"
        if stage == "fetch":
            return "try fewer columns or fields, cache=, or a larger prefetch_bytes"
        if stage.startswith("read_"):
            return "try fewer columns or fields; explain() shows how often the data is read"
        if "sort" in stage and "key" not in stage:
            return "try cache= to sort once, or a larger memory_limit if it spills"
        if stage.startswith("opaque"):
            return "put a sharding_filter() before its work, so that workers can share it"
        if stage.startswith(("shuffle", "collate", "pack")):
            return "try fewer columns or larger batches"
        more = "more workers" if self.workers else "num_workers"
        return f"try {more}" + (", or map_batches on columns" if stage.startswith(("map(", "filter(")) else "")

    def __repr__(self) -> str:
        counts = ", ".join(f"{self[name]:,} {name}" for name in ("filtered", "skipped", "dropped", "padded"))
        stages = sorted(self.stage_seconds.items(), key=lambda item: -item[1])
        lines = [
            f"{self.delivered:,} records delivered in {self.steps:,} steps; {counts}",
            f"{self.bytes_fetched / 1e6:,.1f} MB fetched; waited {self.waited:.2f} s of {self.elapsed:.2f} s",
            *(f"{seconds:9.3f} s  {stage}" for stage, seconds in stages),
            *([f"bottleneck: {self.bottleneck}; {self.advice}"] if stages else []),
        ]
        return "\n".join(lines)

    def export_chrome_trace(self, path: str | PathLike[str]) -> None:
        """Write the latest 20,000 timed spans for Perfetto or chrome://tracing."""
        events = [
            {"name": stage, "ph": "X", "ts": start * 1e6, "dur": seconds * 1e6, "pid": process, "tid": thread}
            for stage, start, seconds, process, thread in self.spans
        ]
        Path(path).write_text(json.dumps({"traceEvents": events}))
