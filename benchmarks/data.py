"""The synthetic data sets, written once for each seed and scale."""

import io
import json
import shutil
import tarfile
import zlib
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

SHARDS = 8
RECORD_BYTES = 100
_ROW_GROUP_BYTES = 16 << 20

Random = np.random.Generator
Samples = list[dict[str, bytes]]


def _records(random: Random, ids: np.ndarray) -> pa.Table:
    """A uniform 64-bit key, an id and 84 random bytes."""
    offsets = np.arange(len(ids) + 1, dtype=np.int32) * 84
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(random.bytes(84 * len(ids)))]
    keys = np.frombuffer(random.bytes(8 * len(ids)), np.int64)
    return pa.table({"key": keys, "id": ids, "payload": pa.Array.from_buffers(pa.binary(), len(ids), buffers)})


def _keys(random: Random, ids: np.ndarray) -> pa.Table:
    """Records with a column for each kind of key that slows sorts down."""
    table = _records(random, ids)
    uniform, dice = table["key"].to_numpy(), random.random(len(ids))
    awkward = {
        "equal": np.zeros_like(ids),
        "skewed": np.where(dice < 0.9, 7, uniform),
        "presorted": ids,
        "null": pa.array(uniform, mask=dice < 0.5),
        "string": pa.array(uniform >> 12).cast(pa.string()),
    }
    return pa.table(dict(zip(table.column_names, table.columns, strict=True)) | awkward)


def _clicks(random: Random, ids: np.ndarray) -> pa.Table:
    """A click log: a rare label, 13 log-normal features and 26 Zipf-distributed categories."""
    table = {"id": ids, "label": random.binomial(1, 0.03, len(ids)).astype(np.int32)}
    for number in range(13):
        table[f"dense{number}"] = np.exp(random.standard_normal(len(ids), np.float32))
    for number in range(26):
        table[f"cat{number}"] = (random.zipf(1.2, len(ids)) % (100 * 10 ** (number % 5))).astype(np.int32)
    return pa.table(table)


def _tokens(random: Random, ids: np.ndarray) -> pa.Table:
    """Documents of 8 to 4096 tokens, 300 on average."""
    lengths = np.clip(random.lognormal(5.3, 0.9, len(ids)), 8, 4096).astype(np.int32)
    vocabulary = (random.zipf(1.15, lengths.sum()) % 50_000).astype(np.int32)
    documents = pa.ListArray.from_arrays(np.cumulative_sum(lengths, dtype=np.int32, include_initial=True), vocabulary)
    sources = pa.array(["web", "code", "books", "wiki"]).take(random.choice(4, len(ids), p=[0.7, 0.2, 0.07, 0.03]))
    return pa.table({"id": ids, "length": lengths, "source": sources, "input_ids": documents})


def _small(random: Random, ids: np.ndarray) -> Samples:
    """2 to 4 kB of bytes, a class and a little JSON."""
    drawn = zip(ids.tolist(), random.integers(2000, 4000, len(ids)), random.random(len(ids)), strict=True)
    return [
        {"bin": random.bytes(size), "cls": b"%d" % (id % 1000), "json": json.dumps({"id": id, "score": score}).encode()}
        for id, size, score in drawn
    ]


def _images(random: Random, ids: np.ndarray) -> Samples:
    """Grainy colour gradients as JPEGs of about 500 x 375 and 100 kB, a quarter of them upright."""
    samples = []
    for id in ids.tolist():
        short = int(random.integers(330, 420))
        width, height = (500, short) if id % 4 else (short, 500)
        colours = Image.frombytes("RGB", (12, 12), random.bytes(432)).resize((width, height), Image.Resampling.BICUBIC)
        grainy = np.asarray(colours) + random.integers(-22, 23, (height, width, 1), np.int16)
        Image.fromarray(np.clip(grainy, 0, 255).astype(np.uint8)).save(encoded := io.BytesIO(), "JPEG", quality=92)
        samples.append({"jpg": encoded.getvalue(), "cls": b"%d" % (id % 1000)})
    return samples


@dataclass(frozen=True)
class _Recipe:
    make: Callable[[Random, np.ndarray], pa.Table | Samples]
    records: int
    shards: int = SHARDS


_RECIPES = {
    "records": _Recipe(_records, 10_000_000),
    "records-tenth": _Recipe(_records, 1_000_000),
    "keys": _Recipe(_keys, 4_000_000),
    "clicks": _Recipe(_clicks, 4_000_000),
    "tokens": _Recipe(_tokens, 400_000),
    "small": _Recipe(_small, 100_000),
    "images": _Recipe(_images, 4_000),
    "many-shards": _Recipe(_records, 500_000, shards=1000),
}


def _write_shard(name: str, folder: Path, seed: int, rows: int, shard: int) -> None:
    ids = np.arange(shard * rows, (shard + 1) * rows)
    content = _RECIPES[name].make(np.random.default_rng([seed, zlib.crc32(name.encode()), shard]), ids)
    if isinstance(content, pa.Table):
        group_rows = max(1, rows * _ROW_GROUP_BYTES // content.nbytes)
        pq.write_table(content, folder / f"{shard:04}.parquet", row_group_size=group_rows)
        return
    with tarfile.open(folder / f"{shard:04}.tar", "w", format=tarfile.USTAR_FORMAT) as archive:
        for id, sample in zip(ids, content, strict=True):
            for field, value in sample.items():
                header = tarfile.TarInfo(f"{id:09}.{field}")
                header.size = len(value)
                archive.addfile(header, io.BytesIO(value))


def shards_of(name: str, root: Path, seed: int, scale: float) -> list[Path]:
    """The files of a data set, which is written under `root` if it is not there yet."""
    folder, recipe = root / f"seed{seed}-scale{scale:g}" / name, _RECIPES[name]
    if not folder.exists():
        unfinished = folder.with_suffix(".unfinished")
        shutil.rmtree(unfinished, ignore_errors=True)
        unfinished.mkdir(parents=True)
        rows = max(1, round(recipe.records * scale) // recipe.shards)
        with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
            list(pool.map(partial(_write_shard, name, unfinished, seed, rows), range(recipe.shards)))
        unfinished.rename(folder)
    return sorted(folder.iterdir())
