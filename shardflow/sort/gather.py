"""Gathering rows, which is most of what the sort spends its time on."""

import pyarrow as pa
import pyarrow.compute as pc

from shardflow.block import Indices


def take_rows(batch: pa.RecordBatch, indices: Indices) -> pa.RecordBatch:
    return pc.take(batch, indices, boundscheck=False)
