"""SPDL's threaded pipeline, with its own tar reader."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import spdl.io
from spdl.pipeline import PipelineBuilder

from benchmarks.contenders import work
from benchmarks.job import CORES, Job


def _samples(files: list[str]) -> Iterator[work.Sample]:
    for path in files:
        with open(path, "rb") as file:
            for key, members in itertools.groupby(
                spdl.io.iter_tarfile(file), lambda member: member[0].partition(".")[0]
            ):
                yield {"__key__": key} | {name.partition(".")[2]: bytes(data) for name, data in members}


def _load(job: Job, batch_size: int, decode: Callable[[list[work.Sample]], Any]) -> Iterator[Any]:
    """Whole batches pass between the stages, since a hand-over for each sample costs more than decoding a small one."""
    samples = _samples(job.files)
    batches = map(list, itertools.batched(samples, batch_size, strict=False))
    builder = PipelineBuilder().add_source(batches).pipe(decode, concurrency=CORES).add_sink(8)
    with (pipeline := builder.build(num_threads=CORES + 1)).auto_stop():
        yield from pipeline


def decode_samples(job: Job) -> Iterator[Any]:
    return _load(job, 256, lambda samples: list(map(work.decode_labels, samples)))


def decode_images(job: Job) -> Iterator[Any]:
    return _load(job, 64, lambda samples: work.stack_images(list(map(work.decode_image, samples))))
