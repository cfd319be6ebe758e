"""shardflow, through its public names and with its default settings. Each run makes a new pipe and a new loader."""

import itertools
import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq
import s3fs  # noqa: F401 (fsspec would import it on the clock)
import torch.distributed as dist

import shardflow as sf
from benchmarks.contenders import work
from benchmarks.data import RECORD_BYTES
from benchmarks.job import Job


def _load(job: Job, pipe: sf.Pipe, state: Any = None, steps: int | None = None) -> Iterator[Any]:
    with sf.DataLoader2(pipe, num_workers=job.options.get("workers", 0), seed=job.seed) as loader:
        if state:
            loader.load_state_dict(state)
        yield from itertools.islice(loader, steps)


def _parquet(job: Job) -> sf.Pipe:
    pipe = sf.read_parquet(job.files, columns=job.options.get("columns"), storage_options=job.storage_options)
    return pipe.sharding_filter()


def sort_records(job: Job, memory_limit: int | None = None) -> Iterator[Any]:
    pipe = _parquet(job).global_sort(job.options.get("key", "key"), memory_limit=memory_limit)
    yield from _load(job, pipe.batch(4096).collate(format="arrow"))


def sort_spilling(job: Job) -> Iterator[Any]:
    records = sum(pq.read_metadata(file).num_rows for file in job.files)
    return sort_records(job, records * RECORD_BYTES // 10 // dist.get_world_size())


def sort_tensor(job: Job) -> Iterator[Any]:
    return map(sf.sample_sort, [work.piece_to_sort(job, dist.get_rank())])


def shuffle_clicks(job: Job) -> Iterator[Any]:
    yield from _load(job, _parquet(job).shuffle().batch(1024).collate())


def shuffle_copies(job: Job) -> Iterator[Any]:
    for number, file in enumerate(job.files * job.options["copies"]):
        (job.scratch / f"{number}.parquet").symlink_to(file)
    return _load(job, sf.read_parquet(job.scratch / "*.parquet").shuffle().batch(1024).collate())


def read_clicks(job: Job) -> Iterator[Any]:
    yield from _load(job, _parquet(job).batch(4096).collate(format="arrow"))


def sort_documents(job: Job) -> Iterator[Any]:
    pipe = sf.read_parquet(job.files, columns=["id", "length", "input_ids"])
    yield from _load(job, pipe.global_sort("length").batch(64).collate(pad=0))


def batch_by_tokens(job: Job) -> Iterator[Any]:
    pipe = _parquet(job).global_sort("length", layout="interleaved")
    yield from _load(job, pipe.batch_by_tokens(16_384, length="length").shuffle().collate(pad=0))


def decode_samples(job: Job) -> Iterator[Any]:
    yield from _load(job, sf.read_webdataset(job.files).decode().batch(256))


def decode_images(job: Job) -> Iterator[Any]:
    yield from _load(job, sf.read_webdataset(job.files).decode("numpy", size=224).batch(64).collate())


def read_images(job: Job) -> Iterator[Any]:
    yield from _load(job, sf.read_webdataset(job.files, storage_options=job.storage_options).batch(64))


def python_chain(job: Job) -> Iterator[Any]:
    pipe = sf.IterableWrapper(work.integers(job)).shuffle().sharding_filter()
    yield from _load(job, pipe.map(work.triple).filter(work.is_even).batch(256))


def reduce_scalars(job: Job) -> Iterator[Any]:
    values = work.scalars(dist.get_rank())
    return (sf.all_reduce(values, "sum") for _ in range(work.REDUCTIONS))


def first_batch(job: Job) -> Iterator[Any]:
    """The first batch of a new loader that is given the state saved at the share `at` of an epoch."""

    def pipe() -> sf.Pipe:
        source = _parquet(job)
        ordered = (
            source.global_sort("dense0", cache=job.scratch / "sorted") if job.options["sort"] else source.shuffle()
        )
        return ordered.batch(1024).collate()

    saved = job.scratch / "state.json"
    if not saved.exists():
        with sf.DataLoader2(pipe(), seed=job.seed) as loader:
            for _ in itertools.islice(loader, max(1, int(len(loader) * job.options["at"]))):
                pass
            saved.write_text(json.dumps(loader.state_dict() if job.options["at"] else None))
    return _load(job, pipe(), json.loads(saved.read_text()), steps=1)


def first_batch_by_index(job: Job) -> Iterator[Any]:
    """The index is made by another process, so that this one starts with no connection and nothing remembered."""
    folder, index = job.files[0].rpartition("/")[0], f"{job.files[0].rpartition('/')[0]}.index"
    options = Path(job.scratch, "storage.json")
    options.write_text(json.dumps(job.storage_options))
    command = [sys.executable, "-m", "shardflow", "index", folder, "--output", index, "--storage-options", str(options)]
    subprocess.run(command, check=True)
    pipe = sf.read_parquet(index=index, storage_options=job.storage_options)
    pipe = pipe.shuffle() if job.options["shuffle"] else pipe
    return _load(job, pipe.batch(1024).collate(format="arrow"), steps=1)
