"""What is noted of each batch in an untimed run, and how two contenders' notes are compared.

An observer gives arrays with one entry a record: `id`; `content`, a checksum (or floats, where decoders may round
differently); and `order`, where the work fixes the order of delivery.
"""

import zlib
from typing import Any

import numpy as np
import pyarrow as pa

Observation = dict[str, np.ndarray]

_PIXEL_TOLERANCE = 3.0  # of 255, in the mean of a 56 x 56 block; a crop placed one pixel apart stays within it


def _checksums(rows: np.ndarray) -> np.ndarray:
    """One number for each row of integers, which trailing zeros do not change."""
    return rows.astype(np.uint64) @ (
        np.arange(1, 2 * rows.shape[1], 2, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    )


def _ids(keys: list[str]) -> np.ndarray:
    return np.array([int(key.rpartition("/")[2]) for key in keys])


def payloads(batch: Any) -> Observation:
    column = pa.chunked_array(batch["payload"]).cast(pa.binary()).cast(pa.binary(84)).combine_chunks()
    words = np.frombuffer(column.buffers()[1], np.uint32).reshape(-1, 21)[column.offset :][: len(column)]
    return {"id": np.array(batch["id"]), "content": _checksums(words)}


def sorted_records(batch: Any) -> Observation:
    return payloads(batch) | {"order": np.array(batch["key"])}


def columns(batch: Any) -> Observation:
    names = batch.schema.names if hasattr(batch, "schema") else batch
    values = np.stack([np.asarray(batch[name]).astype(np.float64) for name in sorted(names)], axis=1)
    return {"id": np.asarray(batch["id"]), "content": _checksums(values.view(np.uint64) >> np.uint64(29))}


def padded_documents(batch: Any) -> Observation:
    tokens = np.asarray(batch["input_ids"])
    return {"id": np.asarray(batch["id"]), "content": _checksums(tokens), "order": np.asarray(batch["length"])}


def padding(batch: Any) -> Observation:
    """One entry a batch."""
    rows, longest = batch["input_ids"].shape
    return {"tokens": np.array([int(batch["length"].sum())]), "rows": np.array([rows]), "longest": np.array([longest])}


def labelled_samples(batch: list[dict[str, Any]]) -> Observation:
    described = (f"{sample['cls']!r} {sample['json']!r}".encode() + sample["bin"] for sample in batch)
    return {"id": _ids([sample["__key__"] for sample in batch]), "content": np.array(list(map(zlib.crc32, described)))}


def encoded_images(batch: list[dict[str, Any]]) -> Observation:
    content = [zlib.crc32(sample["jpg"] + sample["cls"]) for sample in batch]
    return {"id": _ids([sample["__key__"] for sample in batch]), "content": np.array(content)}


def pixels(batch: dict[str, Any]) -> Observation:
    blocks = np.asarray(batch["jpg"]).reshape(-1, 4, 56, 4, 56, 3).mean(axis=(2, 4)).reshape(-1, 48)
    return {"id": _ids(batch["__key__"]), "content": np.column_stack([blocks, 100 * np.asarray(batch["cls"])])}


def numbers(batch: Any) -> Observation:
    return {"id": np.sort(np.asarray(batch))}


def sequence(batch: Any) -> Observation:
    return {"order": np.asarray(batch)}


def difference(ours: Observation, theirs: Observation) -> str | None:
    """How two whole outputs differ, if they do."""
    counts = [len(next(iter(each.values()))) for each in (ours, theirs)]
    if counts[0] != counts[1]:
        return f"{counts[1]:,} records against {counts[0]:,}"
    if "order" in ours and not np.array_equal(ours["order"], theirs["order"]):
        return "another order"
    if "id" not in ours:
        return None
    our_rows, their_rows = np.argsort(ours["id"]), np.argsort(theirs["id"])
    if not np.array_equal(ours["id"][our_rows], theirs["id"][their_rows]):
        return "other records"
    if "content" not in ours:
        return None
    mine, other = ours["content"][our_rows], theirs["content"][their_rows]
    same = np.abs(mine - other).max() <= _PIXEL_TOLERANCE if mine.dtype.kind == "f" else np.array_equal(mine, other)
    return None if same else "other content"
