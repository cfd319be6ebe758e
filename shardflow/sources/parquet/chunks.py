"""Where a row group's columns lie in the file, and how large they will be once decoded."""

from collections.abc import Sequence
from typing import NamedTuple

import pyarrow.parquet as pq

from shardflow.storage import ByteRange

_WIDTHS = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4}
_PLAIN_WIDTH = 8
# Writers drop or shorten the statistics of values past some length, which is never under this.
_LONG_VALUE = 64


class Chunk(NamedTuple):
    """One leaf column of one row group."""

    leaf: int
    extent: ByteRange
    decoded_bytes: int

    most_bytes: int
    """A dictionary's long values may repeat any number of times, which the footer does not show."""


def chunks_of(group: pq.RowGroupMetaData, schema: pq.ParquetSchema, leaves: Sequence[int]) -> list[Chunk]:
    chunks = []
    for leaf in leaves:
        column = group.column(leaf)
        start, dictionary = column.data_page_offset, column.dictionary_page_offset
        if dictionary and 0 < dictionary < start:
            start = dictionary
        kind, values, unpacked = column.physical_type, column.num_values, column.total_uncompressed_size
        decoded = most = max(unpacked, values * _WIDTHS.get(kind, _PLAIN_WIDTH))
        if kind == "FIXED_LEN_BYTE_ARRAY":
            decoded = most = max(decoded, values * schema.column(leaf).length)
        elif kind == "BYTE_ARRAY" == schema.column(leaf).physical_type:
            statistics = column.statistics
            known = statistics is not None and statistics.has_min_max
            length = max(len(statistics.min_raw), len(statistics.max_raw)) if known else unpacked
            if length < _LONG_VALUE:
                decoded = most = max(decoded, values * (length + 4))
            elif dictionary or "DELTA_BYTE_ARRAY" in column.encodings:
                most = values * (length if known and unpacked >= values * length else unpacked)
        chunks.append(Chunk(leaf, (start, start + column.total_compressed_size), decoded, max(most, decoded)))
    return chunks
