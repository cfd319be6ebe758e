"""The parts of the work that are the user's own code, and so the same for every contender."""

import io
import json
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from PIL import Image

from benchmarks.job import Job

Sample = dict[str, Any]
REDUCTIONS = 100


def integers(job: Job) -> range:
    return range(round(10**6 * job.scale))


def triple(number: int) -> int:
    return 3 * number


def is_even(number: int) -> bool:
    return number % 2 == 0


def piece_to_sort(job: Job, rank: int) -> torch.Tensor:
    return torch.randn(round(10**7 * job.scale), generator=torch.Generator().manual_seed(2 * job.seed + rank))


def scalars(rank: int) -> list[float]:
    return [index + rank / 4 for index in range(32)]


def tensors(batch: pa.RecordBatch | pa.Table) -> dict[str, torch.Tensor]:
    """Writable tensors, as a training step may need."""
    return {
        name: torch.from_numpy(np.array(column)) for name, column in zip(batch.schema.names, batch.columns, strict=True)
    }


def slices(tables: Iterable[Any], rows: int) -> Iterator[Any]:
    for table in tables:
        for start in range(0, len(table), rows):
            yield table.slice(start, rows)


def decode_labels(sample: Sample) -> Sample:
    return {
        "__key__": sample["__key__"],
        "bin": sample["bin"],
        "cls": int(sample["cls"]),
        "json": json.loads(sample["json"]),
    }


def decode_image(sample: Sample) -> Sample:
    image = Image.open(io.BytesIO(sample["jpg"]))
    side = min(image.size)
    left, top = (image.width - side) // 2, (image.height - side) // 2
    square = image.resize((224, 224), Image.Resampling.BILINEAR, box=(left, top, left + side, top + side))
    return {"__key__": sample["__key__"], "cls": int(sample["cls"]), "jpg": np.asarray(square)}


def stack_images(samples: list[Sample]) -> Sample:
    return {
        "__key__": [sample["__key__"] for sample in samples],
        "cls": torch.tensor([sample["cls"] for sample in samples]),
        "jpg": torch.from_numpy(np.stack([sample["jpg"] for sample in samples])),
    }
