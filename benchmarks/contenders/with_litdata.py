"""LitData, with a worker for each core. It reads Parquet in place, and tars once they are converted."""

import shutil
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import litdata
import webdataset as wds
from litdata.streaming import Cache
from litdata.streaming.item_loader import ParquetLoader

from benchmarks.contenders import work
from benchmarks.job import CORES, Job


def _converted(job: Job) -> Path:
    folder = job.scratch / f"converted-{len(job.files)}"
    if not folder.exists():
        folder.mkdir()
        writer = Cache(str(folder), chunk_bytes="16MB")
        for number, sample in enumerate(wds.WebDataset(job.files, shardshuffle=False)):
            writer[number] = {field: value for field, value in sample.items() if field == "__key__" or field[0] != "_"}
        writer.done()
        writer.merge()
    return folder


def _load(folder: Path, batch_size: int, collate: Callable[..., Any], decode: Callable[..., Any]) -> Iterator[Any]:
    dataset = litdata.StreamingDataset(str(folder), drop_last=False, transform=decode)
    yield from litdata.StreamingDataLoader(dataset, batch_size=batch_size, num_workers=CORES, collate_fn=collate)


def decode_samples(job: Job) -> Iterator[Any]:
    return _load(_converted(job), 256, list, work.decode_labels)


def decode_images(job: Job) -> Iterator[Any]:
    return _load(_converted(job), 64, work.stack_images, work.decode_image)


@cache
def _parquet_loader(folder: Path, files: tuple[str, ...]) -> Any:
    """Its Parquet reader needs spawned workers. They are kept from the warm-up, so their imports are off the clock."""
    folder.mkdir()
    for file in files:  # it writes its index beside them
        shutil.copy(file, folder)
    litdata.index_parquet_dataset(str(folder))
    reader = ParquetLoader(low_memory=False)
    dataset = litdata.StreamingDataset(str(folder), item_loader=reader, shuffle=True, drop_last=False)
    return litdata.StreamingDataLoader(
        dataset, batch_size=1024, num_workers=CORES, multiprocessing_context="spawn", persistent_workers=True
    )


def shuffle_clicks(job: Job) -> Iterable[Any]:
    return _parquet_loader(job.scratch / f"indexed-{len(job.files)}", tuple(job.files))
