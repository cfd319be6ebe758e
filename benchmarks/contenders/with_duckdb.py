"""DuckDB, in memory."""

from collections.abc import Iterator
from typing import Any

import duckdb

from benchmarks.job import CORES, Job


def sort_records(job: Job) -> Iterator[Any]:
    with duckdb.connect(config={"threads": CORES, "autoinstall_known_extensions": False}) as connection:
        yield from connection.read_parquet(job.files).order("key").to_arrow_reader(4096)
