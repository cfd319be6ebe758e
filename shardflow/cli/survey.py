"""Reading a data set shard by shard, to learn what it holds and which shards are damaged."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import pyarrow as pa

import shardflow as sf
from shardflow.block import Block, Columns
from shardflow.cli.datasets import Format
from shardflow.cli.fields import sample_value
from shardflow.cli.histogram import Histogram
from shardflow.meter import Meter
from shardflow.sources.base import ReadOptions
from shardflow.threads import map_ahead

_SHARDS_AT_ONCE = 4
_AHEAD_BYTES = 32 << 20


@dataclass
class Shard:
    url: str
    size: int = 0
    records: int = 0
    """In a damaged shard, those before the damage."""

    damage: str | None = None
    field_samples: Counter[str] = field(default_factory=Counter)
    field_bytes: Counter[str] = field(default_factory=Counter)


@dataclass(frozen=True)
class Survey:
    """With `quick`, it reads only what the counts and the histogram need, and may miss damage elsewhere."""

    format: Format
    storage_options: Mapping[str, Any] | None
    histogram: Histogram | None
    quick: bool

    def run(self, paths: Sequence[str], progress: Callable[[int, int], None]) -> list[Shard]:
        urls = self.format.files(paths, self.storage_options).urls()
        shards: list[Shard] = []
        with ThreadPoolExecutor(_SHARDS_AT_ONCE) as pool:
            for shard in map_ahead(self._read, urls, max_tasks=2 * _SHARDS_AT_ONCE, pool=pool):
                shards.append(shard)
                progress(len(shards), len(urls))
        return shards

    def _read(self, url: str) -> Shard:
        files = self.format.files([url], self.storage_options)
        shard = Shard(url, files.storage.stat(url).size)
        try:
            source = files.open(Meter())
            spans = [range(*unit) for unit in pairwise(source.bounds.tolist())]
            wanted = [self.histogram.name] if self.histogram else []
            if self.quick and source.counted and not wanted:
                shard.records = int(source.bounds[-1])
                return shard
            blocks: Any = source.read(spans, ReadOptions(Meter(), _AHEAD_BYTES, wanted if self.quick else None))
            with closing(blocks):
                for block in blocks:
                    self._note(shard, block)
        except sf.CorruptDataError as error:
            shard.damage = str(error)
        return shard

    def _note(self, shard: Shard, block: Block) -> None:
        shard.records += len(block)
        if isinstance(block, Columns):
            if self.histogram:
                self.histogram.add(_column(block.table, self.histogram.name))
            return
        samples = block.records()
        for sample in samples:
            for name, value in sample.items():
                if isinstance(value, bytes):
                    shard.field_samples[name] += 1
                    shard.field_bytes[name] += len(value)
        if self.histogram:
            self.histogram.add(pa.chunked_array([[sample_value(sample, self.histogram.name) for sample in samples]]))


def _column(table: pa.Table, name: str) -> pa.ChunkedArray:
    """A file that lacks the column has nulls in it, as it does for a reader."""
    return table[name] if name in table.column_names else pa.chunked_array([pa.nulls(len(table))])
