"""Writing small Parquet data sets, and reading sources without a pipe."""

from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shardflow.meter import Meter
from shardflow.sources.base import ReadOptions
from shardflow.sources.parquet import ParquetFiles


def write(path, columns, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, **options)
    return path


def write_shards(folder, files, rows, *, width=8, **options):
    """Files of `rows` rows, with a running `id` and a `payload` of `width` random bytes."""
    for number in range(files):
        data = np.random.default_rng(number).bytes(rows * width)
        payload = [data[row * width : (row + 1) * width] for row in range(rows)]
        ids = np.arange(number * rows, (number + 1) * rows)
        write(folder / f"part-{number:03}.parquet", {"id": ids, "payload": payload}, **options)
    return folder


def units(source):
    return [range(start, stop) for start, stop in pairwise(source.bounds.tolist())]


def blocks_of(files, meter=None, **options):
    meter = meter or Meter()
    source = files.open(meter, refresh=True)
    return source.read(units(source), ReadOptions(meter, **options))


def records_of(files, meter=None):
    return [record for block in blocks_of(files, meter) for record in block.records()]


def read(paths, **arguments):
    return records_of(ParquetFiles(paths, **arguments))


def ids(records):
    return [record["id"] for record in records]
