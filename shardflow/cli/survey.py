"""Reading a data set shard by shard, to learn what it holds and which shards are damaged."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import pyarrow as pa

import shardflow as sf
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
    """With `quick`, a Parquet file's pages are not read. Samples of tars are also added to `histogram`."""

    format: Format
    storage_options: Mapping[str, Any] | None
    quick: bool
    histogram: Histogram | None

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
            if self.quick and source.counted:
                shard.records = int(source.bounds[-1])
                return shard
            units = (range(*unit) for unit in pairwise(source.bounds.tolist()))
            for block in source.read(units, ReadOptions(ahead_bytes=_AHEAD_BYTES)):
                shard.records += len(block)
                if self.format is Format.WEBDATASET:
                    self._note(shard, block.records())
        except sf.CorruptDataError as error:
            shard.damage = str(error)
        return shard

    def _note(self, shard: Shard, samples: Sequence[Mapping[str, Any]]) -> None:
        for sample in samples:
            for name, value in sample.items():
                if isinstance(value, bytes):
                    shard.field_samples[name] += 1
                    shard.field_bytes[name] += len(value)
        if self.histogram:
            self.histogram.add(pa.array([sample_value(sample, self.histogram.name) for sample in samples]))
