"""Ray Data, on a cluster of one host that is started before the clock."""

from collections.abc import Iterator
from typing import Any

import fsspec.implementations.http  # noqa: F401 (Ray imports it from several threads at once, which can fail)
import psutil
import ray
import ray.data

from benchmarks.contenders import work
from benchmarks.job import CORES, Job

ray.init(
    address="local",
    _node_ip_address="127.0.0.1",
    num_cpus=CORES,
    num_gpus=0,
    include_dashboard=False,
    object_store_memory=psutil.virtual_memory().total // 3,
)
ray.data.DataContext.get_current().enable_progress_bars = False


def sort_records(job: Job) -> Iterator[Any]:
    dataset = ray.data.read_parquet(job.files).sort("key")
    yield from dataset.iter_batches(batch_size=4096, batch_format="pyarrow")


def shuffle_clicks(job: Job) -> Iterator[Any]:
    dataset = ray.data.read_parquet(job.files, shuffle="files")
    batches = dataset.iter_batches(batch_size=1024, batch_format="pyarrow", local_shuffle_buffer_size=100_000)
    yield from map(work.tensors, batches)
