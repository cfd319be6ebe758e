"""Every stage and awkward input, through each interface, beside the least that the work needs.

    python -m benchmarks.paths [WORD ...]

The reference is a plain hand-written loop for the same result, with no sharding, resume or checks. Times are the best
of five runs in one process, with the start and shutdown of workers included. After the first, footers are known.
torch's DataLoader spends microseconds on each item of any pipe, so in its column the reference runs inside it too.
"""

import copy
import gzip
import multiprocessing
import random
import sys
import tempfile
import time
from collections import deque
from functools import partial
from itertools import batched, chain
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch
import webdataset

import shardflow as sf
from benchmarks.data import shards_of

DATA = Path(__file__).parents[1] / ".tools/bench-data"
INTERFACES = {
    "plain loop": lambda dp: dp,
    "DataLoader2": sf.DataLoader2,
    "2 workers": lambda dp: sf.DataLoader2(dp, num_workers=2),
    "torch's DataLoader": lambda dp: torch.utils.data.DataLoader(dp, batch_size=32, collate_fn=unchanged),
}


class Calling:
    def __init__(self, make):
        self.make = make

    def __iter__(self):
        return iter(self.make())


class BarePipe(Calling, torch.utils.data.IterDataPipe):
    """The lightest pipe there can be: torch does not wrap an `__iter__` that is inherited."""


def unchanged(item):
    return item


def add_field(row):
    return {**row, "odd": row["id"] & 1}


def is_even(row):
    return row["id"] % 2 == 0


def twice(row):
    return row, row


def by_key(row):
    return row["key"]


def double_ids(batch):
    return pa.record_batch({"id": pc.multiply(batch["id"], 2)})


def busy(x):
    return x + sum(range(100_000))


def in_batches(items, size):
    return map(list, batched(items, size, strict=False))


def arrow_batches(files, size=8192):
    return chain.from_iterable(pq.ParquetFile(file).iter_batches(size) for file in files)


def rows_of(files):
    return chain.from_iterable(batch.to_pylist() for batch in arrow_batches(files))


def add_fields(batch):
    return list(map(add_field, batch.to_pylist()))


def in_pool(function, files):
    """With the cost that any worker brings: a fork, and each record's way there and back."""
    with multiprocessing.get_context("fork").Pool(2) as pool:
        yield from pool.imap(function, arrow_batches(files))


def tensors_of(files, size):
    for batch in arrow_batches(files, size):
        yield {name: torch.tensor(column.to_numpy()) for name, column in zip(batch.column_names, batch, strict=True)}


def packed(files):
    for file in files:
        tokens = pc.list_flatten(pq.read_table(file)["input_ids"]).to_numpy()
        rows = tokens[: len(tokens) // 32768 * 32768].reshape(-1, 16, 2048)
        yield from ((torch.tensor(batch), torch.arange(32768), torch.ones(32768, dtype=torch.int64)) for batch in rows)


def shuffled(items):
    items = list(items)
    random.shuffle(items)
    return items


def samples_of(files):
    return webdataset.WebDataset(list(map(str, files)), shardshuffle=False)


def write(folder, name, tables, **options):
    (folder / name).mkdir()
    for number, table in enumerate(tables):
        pq.write_table(table, folder / name / f"{number:05}.parquet", **options)
    return sorted((folder / name).iterdir())


def cases(folder):
    """For each name, a function that gives the pipe and the reference."""
    rng = np.random.default_rng(0)
    records = shards_of("records", DATA, 0, 0.03)
    tokens, small = (shards_of(name, DATA, 0, 0.1) for name in ("tokens", "small"))
    rows = sf.read_parquet(records).sharding_filter()
    doubled = rows.map_batches(double_ids, 8192, format="arrow").batch(8192).collate(format="arrow")
    objects = [{"id": i, "key": key} for i, key in enumerate(rng.random(100_000).tolist())]

    def tensors(files, size):
        return sf.read_parquet(files).batch(size).collate(), lambda: tensors_of(files, size)

    def arrow(files, size):
        return sf.read_parquet(files).batch(size).collate(format="arrow"), lambda: arrow_batches(files, size)

    def compressed():
        files = [folder / f"{file.name}.gz" for file in small]
        for source, file in zip(small, files, strict=True):
            file.write_bytes(gzip.compress(source.read_bytes(), 1))
        return sf.read_webdataset(files), lambda: (gzip.decompress(file.read_bytes()) for file in files)

    def hundred():
        files = write(folder, "hundred", [pa.table({"id": range(100), "key": rng.random(100)})])
        dp = sf.read_parquet(files).sharding_filter().global_sort("key").batch(10).collate(format="arrow")
        return dp, lambda: pq.read_table(files[0]).sort_by("key").to_batches(10)

    return {
        "300 k Parquet records, one at a time": lambda: (rows, lambda: rows_of(records)),
        "map": lambda: (rows.map(add_field), lambda: map(add_field, rows_of(records))),
        "filter": lambda: (rows.filter(is_even), lambda: filter(is_even, rows_of(records))),
        "flatmap": lambda: (rows.flatmap(twice), lambda: chain.from_iterable(map(twice, rows_of(records)))),
        "map_batches": lambda: (doubled, lambda: map(double_ids, arrow_batches(records))),
        "map, against a pool of 2": lambda: (
            rows.map(add_field),
            lambda: chain.from_iterable(in_pool(add_fields, records)),
        ),
        "map_batches, against a pool of 2": lambda: (doubled, lambda: in_pool(double_ids, records)),
        "shuffle": lambda: (rows.shuffle(), lambda: shuffled(rows_of(records))),
        "batch, unbatch": lambda: (rows.batch(32).unbatch(), lambda: chain(*in_batches(rows_of(records), 32))),
        "map, batch, collate": lambda: (
            rows.map(add_field).batch(256).collate(),
            lambda: map(torch.utils.data.default_collate, in_batches(map(add_field, rows_of(records)), 256)),
        ),
        "mix, cycle": lambda: (
            sf.mix([sf.read_parquet(records[:4]), sf.read_parquet(records[4:6]).cycle(2)], [1, 1]),
            lambda: chain.from_iterable(zip(rows_of(records[:4]), rows_of(records[4:6] * 2), strict=True)),
        ),
        "pack": lambda: (sf.read_parquet(tokens).pack(2048, "input_ids").batch(16).collate(), lambda: packed(tokens)),
        "sort by a function": lambda: (rows.global_sort(by_key), lambda: sorted(rows_of(records), key=by_key)),
        "sort of Python objects": lambda: (
            sf.IterableWrapper(objects).global_sort(by_key),
            lambda: sorted(map(dict, objects), key=by_key),
        ),
        "sort of tar samples": lambda: (
            sf.read_webdataset(small).global_sort("cls", cache=False),
            lambda: sorted(samples_of(small), key=lambda sample: sample["cls"]),
        ),
        "100 records, sorted": hundred,
        "10,000 tiny files": lambda: tensors(
            write(folder, "tiny", (pa.table({"id": range(i, i + 10)}) for i in range(0, 100_000, 10))), 1000
        ),
        "one row group of 400 MB": lambda: tensors(
            write(folder, "huge", [pa.table(list(rng.random((5, 10**7))), list("abcde"))], row_group_size=10**7), 8192
        ),
        "1,000 columns": lambda: tensors(
            write(folder, "wide", [pa.table({f"c{i}": rng.random(30_000) for i in range(1000)})], row_group_size=5000),
            1000,
        ),
        "megabyte values": lambda: arrow(
            write(folder, "large", [pa.table({"x": [rng.bytes(1 << 20) for _ in range(400)]})], row_group_size=20), 8
        ),
        "gzipped tars": compressed,
        "a slow map": lambda: (sf.IterableWrapper(range(2400)).map(busy), lambda: map(busy, range(2400))),
    }


def best_times(makers):
    """The runs take turns, so that a busy moment of the machine does not fall on one of them alone."""

    def seconds(make):
        start = time.perf_counter()
        deque(make(), maxlen=0)
        return time.perf_counter() - start

    return np.min([list(map(seconds, makers)) for _ in range(5)], axis=0)


def speed_up():
    """The seconds spent in a slow map on 2 workers, for each on the clock. Cores that slow each other do not show."""

    def seconds(x):
        start = time.perf_counter()
        busy(x)
        return time.perf_counter() - start

    start = time.perf_counter()
    with sf.DataLoader2(sf.IterableWrapper(range(2400)).map(seconds), num_workers=2) as loader:
        return sum(loader) / (time.perf_counter() - start)


def trainer_slowdown(files, workers):
    """How much longer a step of many small torch calls takes while a loader reads, shuffles and maps beside it."""

    def step():
        start, x = time.perf_counter(), torch.ones(8)
        for _ in range(2000):
            x = x * 1.0
        return time.perf_counter() - start

    dp = sf.read_parquet(files).shuffle()
    dp = dp.map_batches(unchanged, 4096, format="arrow") if workers else dp
    alone = np.mean([step() for _ in range(200)])
    return np.mean([step() for _ in sf.DataLoader2(dp.batch(8192).collate(), num_workers=workers)]) / alone


def main() -> None:
    def is_wanted(name):
        return not sys.argv[1:] or any(word in name for word in sys.argv[1:])

    print(f"| Work | Reference | {' | '.join(INTERFACES)} |\n{'|---' * (2 + len(INTERFACES))}|")
    with tempfile.TemporaryDirectory() as folder:
        for name, build in cases(Path(folder)).items():
            if is_wanted(name):
                dp, reference = build()
                # A copy, so that no run reuses a sort.
                ours = [lambda run=run, dp=dp: run(copy.deepcopy(dp)) for run in INTERFACES.values()]
                bare = partial(INTERFACES["torch's DataLoader"], BarePipe(reference))
                least, *times, in_torch = best_times([reference, *ours, bare])
                ratios = [*(each / least for each in times[:-1]), times[-1] / in_torch]
                cells = " | ".join(f"{ratio:.2f}\N{MULTIPLICATION SIGN}" for ratio in ratios)
                print(f"| {name} | {least * 1000:,.1f} ms | {cells} |", flush=True)
    if is_wanted("a slow map"):
        print(f"Two workers spend {speed_up():.2f} s in a slow map for each second on the clock.")
    for workers in (0, 1) if is_wanted("trainer") else ():
        slowdown = trainer_slowdown(shards_of("clicks", DATA, 0, 0.5), workers)
        print(f"A training step beside a busy loader with {workers} worker(s) takes {slowdown:.2f} times as long.")


if __name__ == "__main__":
    main()
