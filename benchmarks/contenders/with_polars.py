"""Polars, handing over its own Arrow layout so that nothing is converted."""

from collections.abc import Iterator
from typing import Any

import polars as pl

from benchmarks.job import Job


def sort_records(job: Job) -> Iterator[Any]:
    frame = pl.scan_parquet(job.files).sort("key").collect()
    yield from frame.to_arrow(compat_level=pl.CompatLevel.newest()).to_batches(4096)
