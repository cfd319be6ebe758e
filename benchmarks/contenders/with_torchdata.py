"""torchdata 0.9, the last release with DataLoader2."""

from collections.abc import Iterator
from typing import Any

from torchdata.dataloader2 import DataLoader2, MultiProcessingReadingService
from torchdata.datapipes.iter import FileOpener, IterableWrapper

from benchmarks.contenders import work
from benchmarks.job import CORES, Job


def _load(pipe: Any, workers: int) -> Iterator[Any]:
    service = MultiProcessingReadingService(workers) if workers > 1 else None
    with DataLoader2(pipe, reading_service=service) as loader:
        yield from loader


def _read_member(member: tuple[str, Any]) -> tuple[str, bytes]:
    return member[0], member[1].read()


def _decode(sample: dict[str, Any]) -> dict[str, Any]:
    return work.decode_labels({field.lstrip("."): value for field, value in sample.items()})


def decode_samples(job: Job) -> Iterator[Any]:
    members = FileOpener(IterableWrapper(job.files).sharding_filter(), mode="b").load_from_tar().map(_read_member)
    yield from _load(members.webdataset().map(_decode).batch(256), min(CORES, len(job.files)))


def python_chain(job: Job) -> Iterator[Any]:
    pipe = IterableWrapper(work.integers(job)).shuffle().sharding_filter()
    yield from _load(pipe.map(work.triple).filter(work.is_even).batch(256), CORES)
