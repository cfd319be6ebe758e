"""The loops that people write by hand on pyarrow."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import s3fs
import torch
from torch.nn.utils.rnn import pad_sequence

from benchmarks.contenders import work
from benchmarks.job import Job


def sort_records(job: Job) -> Iterator[Any]:
    yield from pq.read_table(job.files).sort_by("key").to_batches(4096)


def _shuffled_row_groups(job: Job) -> Iterator[tuple[pa.Table, np.ndarray]]:
    """Row groups in a random order, each with a random order for its rows."""
    random = np.random.default_rng(job.seed)
    groups = [(file, group) for file in map(pq.ParquetFile, job.files) for group in range(file.num_row_groups)]
    for position in random.permutation(len(groups)):
        file, group = groups[position]
        table = file.read_row_group(group)
        yield table, random.permutation(len(table))


def shuffle_clicks(job: Job) -> Iterator[Any]:
    for table, order in _shuffled_row_groups(job):
        yield from map(work.tensors, table.take(order).to_batches(1024))


def shuffle_clicks_as_arrays(job: Job) -> Iterator[Any]:
    """Converts a row group at a time, and hands out views of it."""
    for table, order in _shuffled_row_groups(job):
        columns = [torch.from_numpy(column.to_numpy().take(order)).split(1024) for column in table.columns]
        names = table.column_names
        for batch in zip(*columns, strict=True):
            yield dict(zip(names, batch, strict=True))


def sort_documents(job: Job) -> Iterator[Any]:
    table = pq.read_table(job.files, columns=["id", "length", "input_ids"]).sort_by("length")
    for batch in table.to_batches(64):
        documents = [torch.tensor(document) for document in batch["input_ids"].to_numpy(zero_copy_only=False)]
        yield work.tensors(batch.select(["id", "length"])) | {"input_ids": pad_sequence(documents, batch_first=True)}


def scan_store(job: Job) -> Iterator[Any]:
    filesystem = s3fs.S3FileSystem(**job.storage_options or {}, use_listings_cache=False)
    dataset = ds.dataset([url.removeprefix("s3://") for url in job.files], filesystem=filesystem, format="parquet")
    yield from dataset.to_batches(batch_size=4096, fragment_readahead=len(job.files))


def read_store(job: Job) -> Iterator[Any]:
    filesystem = s3fs.S3FileSystem(**job.storage_options or {}, use_listings_cache=False)
    for url in job.files:
        with filesystem.open(url) as file:
            yield from pq.ParquetFile(file).iter_batches(4096)
