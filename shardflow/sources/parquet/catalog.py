"""A data set's files, each with what its footer or the index says of it."""

from collections.abc import Sequence
from typing import NamedTuple

import pyarrow as pa

from shardflow.sources.index import Index
from shardflow.sources.parquet.footers import Summary
from shardflow.storage import StoredFile

_DETAILS = pa.schema({
    "schema": pa.dictionary(pa.int32(), pa.large_binary()),
    "group_rows": pa.large_list(pa.int64()),
    "unpacked_bytes": pa.int64(),
    "tail_bytes": pa.int64(),
    "digest": pa.string(),
    "partition": pa.string(),
})  # fmt: skip


class Entry(NamedTuple):
    file: StoredFile

    summary: Summary | None
    """None for a corrupt file that is to be skipped."""

    constants: dict[str, pa.Scalar]
    """Its partition columns."""


def to_index(files: Sequence[StoredFile], summaries: Sequence[Summary], partitions: Sequence[str]) -> Index:
    columns = [*zip(*summaries, strict=True), partitions]
    return Index(files, pa.table(dict(zip(_DETAILS.names, columns, strict=True)), _DETAILS))


def from_index(index: Index) -> tuple[list[Summary], list[str]]:
    """The files' summaries and partition paths."""
    encoded = index.details["schema"].combine_chunks()
    schemas = map(encoded.dictionary.to_pylist().__getitem__, encoded.indices.to_pylist())
    *fields, partitions = (index.details[name].to_pylist() for name in _DETAILS.names[1:])
    return list(map(Summary, schemas, *fields, strict=True)), partitions
