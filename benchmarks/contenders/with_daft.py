"""Daft, on its native runner."""

from collections.abc import Iterator
from typing import Any

import daft

from benchmarks.contenders import work
from benchmarks.job import Job

daft.set_runner_native()


def sort_records(job: Job) -> Iterator[Any]:
    yield from work.slices(daft.read_parquet(job.files).sort("key").to_arrow_iter(), 4096)


def read_clicks(job: Job) -> Iterator[Any]:
    yield from map(work.tensors, work.slices(daft.read_parquet(job.files).to_arrow_iter(), 1024))
