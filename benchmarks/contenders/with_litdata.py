"""LitData, with a worker for each core. It reads Parquet in place, and tars once they are converted."""

from collections.abc import Callable, Iterator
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
        cache = Cache(str(folder), chunk_bytes="16MB")
        for number, sample in enumerate(wds.WebDataset(job.files, shardshuffle=False)):
            cache[number] = {field: value for field, value in sample.items() if field == "__key__" or field[0] != "_"}
        cache.done()
        cache.merge()
    return folder


def _load(folder: Path, batch_size: int, collate: Callable[..., Any] | None, **options: Any) -> Iterator[Any]:
    dataset = litdata.StreamingDataset(str(folder), drop_last=False, **options)
    yield from litdata.StreamingDataLoader(dataset, batch_size=batch_size, num_workers=CORES, collate_fn=collate)


def decode_samples(job: Job) -> Iterator[Any]:
    return _load(_converted(job), 256, list, transform=work.decode_labels)


def decode_images(job: Job) -> Iterator[Any]:
    return _load(_converted(job), 64, work.stack_images, transform=work.decode_image)


def shuffle_clicks(job: Job) -> Iterator[Any]:
    folder = job.scratch / f"indexed-{len(job.files)}"
    if not folder.exists():
        folder.mkdir()
        for file in map(Path, job.files):
            (folder / file.name).symlink_to(file)
        litdata.index_parquet_dataset(str(folder))
    return _load(folder, 1024, None, item_loader=ParquetLoader(low_memory=False), shuffle=True)
