"""Hugging Face datasets, in Arrow format throughout. Converting Parquet to its cache is part of the work."""

import tempfile
from collections.abc import Iterator
from typing import Any

import datasets
import torch
from torch.nn.utils.rnn import pad_sequence

from benchmarks.contenders import work
from benchmarks.job import Job

datasets.disable_progress_bars()


def _sorted(job: Job, key: str, rows: int, columns: list[str] | None = None) -> Iterator[Any]:
    with tempfile.TemporaryDirectory() as cache:
        dataset = datasets.Dataset.from_parquet(job.files, cache_dir=cache, columns=columns)
        yield from dataset.sort(key).with_format("arrow").iter(rows)


def sort_records(job: Job) -> Iterator[Any]:
    return _sorted(job, "key", 4096)


def sort_documents(job: Job) -> Iterator[Any]:
    for batch in _sorted(job, "length", 64, ["id", "length", "input_ids"]):
        documents = [torch.tensor(document) for document in batch["input_ids"].to_numpy()]
        yield work.tensors(batch.select(["id", "length"])) | {"input_ids": pad_sequence(documents, batch_first=True)}


def shuffle_clicks(job: Job) -> Iterator[Any]:
    dataset = datasets.Dataset.from_parquet(job.files, streaming=True).with_format("arrow")
    yield from map(work.tensors, dataset.shuffle(seed=job.seed, buffer_size=10_000).iter(1024))
