"""The webdataset library, with a worker for each core and batches made in the workers."""

from collections.abc import Callable, Iterator
from typing import Any

import s3fs
import webdataset as wds
from torch.utils.data import DataLoader
from webdataset.tariterators import group_by_keys, tar_file_expander

from benchmarks.contenders import work
from benchmarks.job import CORES, Job


def _load(job: Job, decode: Callable[..., Any], batch_size: int, collate: Callable[..., Any]) -> Iterator[Any]:
    dataset = wds.WebDataset(job.files, shardshuffle=False, empty_check=False).map(decode).batched(batch_size, collate)
    yield from DataLoader(dataset, batch_size=None, num_workers=CORES, collate_fn=lambda batch: batch)


def decode_samples(job: Job) -> Iterator[Any]:
    return _load(job, work.decode_labels, 256, list)


def decode_images(job: Job) -> Iterator[Any]:
    return _load(job, work.decode_image, 64, work.stack_images)


def read_store(job: Job) -> Iterator[Any]:
    filesystem = s3fs.S3FileSystem(**job.storage_options or {}, use_listings_cache=False)
    streams = ({"url": url, "stream": filesystem.open(url)} for url in job.files)
    yield from wds.batched(64, list)(group_by_keys(tar_file_expander(streams)))
