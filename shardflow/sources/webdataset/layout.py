"""What an index stores about one shard."""

import hashlib
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardflow import arrow
from shardflow.block import Indices, expand_runs, offsets_of
from shardflow.sources.webdataset.chunk import BLOCK
from shardflow.sources.webdataset.grouping import Groups, is_wanted

_UNIT_BYTES = 1 << 20

DETAILS = pa.schema(
    {
        "compressed": pa.bool_(),
        "tar_bytes": pa.int64(),
        "digest": pa.string(),
        "unit_sizes": pa.large_list(pa.int64()),
        "layout": pa.large_binary(),
    }
)
"""A shard's row in the index. `layout` stays packed, at about two bytes a file, until the shard is read."""


def describe_shard(shard: Iterable[Groups], compressed: bool) -> dict[str, Any]:
    """The shard's row of `DETAILS`."""
    tables, sizes, digest = [], [], hashlib.sha256()
    for groups in shard:
        tables.append(groups.files.select(["field", "start", "end", "checksum"]))
        sizes.append(np.diff(groups.offsets))
        digest.update(b"".join(key + b"\0" for key in groups.keys.to_pylist()))
    if not tables:
        return {"compressed": compressed, "tar_bytes": 0, "digest": "", "unit_sizes": [], "layout": b""}
    files, firsts = pa.concat_tables(tables).combine_chunks(), offsets_of(np.concatenate(sizes))[:-1]
    starts, ends, checksums = (files[name].to_numpy() for name in ("start", "end", "checksum"))
    digest.update(checksums.astype("<i8").tobytes())
    layout = pa.table(
        {
            "field": files["field"],
            "begins_sample": np.isin(np.arange(len(files)), firsts),
            "blocks_before": (starts - np.append(0, ends[:-1])) // BLOCK,
            "blocks": ((ends - starts) // BLOCK).astype(np.uint32),
            "checksum": checksums.astype(np.uint32),
        }
    )
    packed = pa.BufferOutputStream()
    with pa.ipc.new_stream(packed, layout.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as writer:
        writer.write_table(layout)
    units = [len(firsts)] if compressed else np.unique_counts(starts[firsts] // _UNIT_BYTES).counts
    return {
        "compressed": compressed,
        "tar_bytes": int(ends[-1]),
        "digest": digest.hexdigest()[:16],
        "unit_sizes": units,
        "layout": packed.getvalue().to_pybytes(),
    }


@dataclass(frozen=True)
class Layout:
    """Where samples lie in a tar: sample i is the files from `offsets[i]` up to `offsets[i + 1]`."""

    offsets: Indices
    starts: Indices
    ends: Indices
    checksums: NDArray[np.uint32]
    """Of each file's header. They show when a shard is not the one that was indexed."""

    @classmethod
    def unpack(cls, packed: pa.Buffer, fields: Collection[str] | None) -> Self:
        """With only the files of `fields`. A sample that has none of them keeps one file, for the sake of its key."""
        table = arrow.from_ipc(packed)
        before, blocks, checksums = (table[name].to_numpy() for name in ("blocks_before", "blocks", "checksum"))
        ends = np.cumsum(before + blocks) * BLOCK
        starts = ends - blocks.astype(np.int64) * BLOCK
        offsets = np.append(np.flatnonzero(table["begins_sample"].to_numpy()), len(table))
        if fields is None:
            return cls(offsets, starts, ends, checksums)
        kept = is_wanted(table, fields)
        kept[offsets[:-1]] |= ~np.logical_or.reduceat(kept, offsets[:-1])
        return cls(offsets_of(kept.view(np.int8))[offsets], starts[kept], ends[kept], checksums[kept])

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def take(self, samples: Indices) -> Self:
        sizes = self.offsets[samples + 1] - self.offsets[samples]
        rows = expand_runs(self.offsets[samples], sizes)
        return type(self)(offsets_of(sizes), self.starts[rows], self.ends[rows], self.checksums[rows])

    def ranges(self) -> list[tuple[int, int]]:
        """The files' bytes, with neighbours joined."""
        cuts = np.flatnonzero(self.starts[1:] != self.ends[:-1])
        starts, ends = self.starts[np.append(0, cuts + 1)], self.ends[np.append(cuts, -1)]
        return list(zip(starts.tolist(), ends.tolist(), strict=True))
