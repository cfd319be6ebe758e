"""The `collate` stage. Work that can fail is done for a whole block, and the rest as its batches are delivered."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import chain, pairwise, starmap
from typing import Any

import numpy as np
import pyarrow as pa

from shardflow import arrow
from shardflow.block import Batches, Block, Columns, Indices, Objects, estimate_bytes, offsets_of
from shardflow.collector import collector_paused
from shardflow.stages.base import RecordStage
from shardflow.stages.collate.columns import ColumnCollator, Cuts, as_dicts, with_masks
from shardflow.stages.collate.unmade import Maker, Unmade
from shardflow.stages.collate.values import ValueCollator

FORMATS = ("torch", "numpy", "arrow")

_DTYPES = {pa.from_numpy_dtype(dtype).id: dtype for dtype in map(np.dtype, "bBhHiIqQefd")}
# Fewer new objects than this set off no garbage collection, and reuse memory that is still in the CPU's cache.
_OBJECTS_AT_ONCE = 500
_MIN_BATCHES_AT_ONCE = 12


class Collate(RecordStage):
    name = "collate"
    in_workers = False

    def __init__(self, pad: Any = None, fill_null: Any = None, format: str = "torch") -> None:
        if format not in FORMATS:
            raise ValueError(f"collate(): format is one of {FORMATS}, not {format!r}")
        if format == "arrow" and pad is not None:
            raise ValueError("collate(): Arrow batches keep their lists; pad goes with format='torch' or 'numpy'")
        self._columns = ColumnCollator(pad, fill_null, format)

    def apply(self, block: Block) -> Iterator[Block]:
        yield self.apply_whole(block)

    @collector_paused()
    def apply_whole(self, block: Block) -> Block:
        if not (isinstance(block, Batches) and isinstance(block.members, Columns)):
            return Objects(list(map(self._python_batch, block.records())), block.positions)
        table = block.members.table
        if self._columns.format == "arrow":
            maker = partial(_arrow_batches, self._filled(table), block.offsets.tolist())
            return Unmade([maker], len(block), block.nbytes, block.positions)
        self._columns.check_names(table.column_names)
        makers, sizes = zip(*starmap(self._makers, _stretches(block.members, block.offsets)), strict=True)
        return Unmade(list(chain.from_iterable(makers)), len(block), sum(sizes), block.positions)

    def _filled(self, table: pa.Table) -> pa.Table:
        self._columns.check_names(names := table.column_names)
        if self._columns.fill_null is None:
            return table
        return pa.table(list(map(self._columns.filled, names, table.columns, strict=True)), names)

    def _makers(self, table: pa.Table, offsets: list[int], in_place: bool) -> tuple[list[Maker], int]:
        """With the batches' size in bytes."""
        cuts, uncut, split = Cuts(offsets), _plain_numbers(table, in_place), self._columns.split
        sources = with_masks(
            {
                name: (uncut[name], None) if name in uncut else self._columns.column(name, column, cuts)
                for name, column in zip(table.column_names, table.columns, strict=True)
            }
        )
        names = list(sources)

        def make(first: int, last: int) -> list[Any]:
            rows, some = slice(offsets[first], offsets[last]), Cuts(offsets[first : last + 1])
            values = [split(uncut[name][rows], some) if name in uncut else sources[name][first:last] for name in names]
            return as_dicts(names, values, last - first)

        count, step = len(cuts.sizes), max(_MIN_BATCHES_AT_ONCE, _OBJECTS_AT_ONCE // (len(uncut) + 1))
        makers: list[Maker] = [partial(make, first, min(count, first + step)) for first in range(0, count, step)]
        return makers, sum(map(estimate_bytes, sources.values()))

    def _python_batch(self, records: Any) -> Any:
        if not isinstance(records, list | tuple):
            raise TypeError(f"collate() takes batches but got a {type(records).__name__}; put batch() before it")
        if self._columns.format == "arrow":
            return arrow.one_batch(self._filled(arrow.from_records(records)))
        if isinstance(records[0], Mapping):
            self._columns.check_names(records[0])
        return ValueCollator(self._columns).unnamed("record", list(records))


def _arrow_batches(table: pa.Table, offsets: list[int]) -> list[pa.RecordBatch]:
    """Slicing a chunk costs half of slicing the table, which is left to the batches that span two chunks."""
    chunks = table.to_batches()
    firsts = offsets_of(list(map(len, chunks))).tolist()

    def batch(start: int, stop: int) -> pa.RecordBatch:
        chunk = bisect_right(firsts, start) - 1
        if stop > firsts[chunk + 1]:
            return arrow.one_batch(table.slice(start, stop - start))
        return chunks[chunk].slice(start - firsts[chunk], stop - start)

    return list(starmap(batch, pairwise(offsets)))


def _plain_numbers(table: pa.Table, in_place: bool) -> dict[str, Any]:
    """The columns that need no converting, as writable arrays. One copy serves all, and lets go of the GIL once."""
    plain = [number for number, each in enumerate(table.columns) if each.type.id in _DTYPES and not each.null_count]
    if not plain:
        return {}
    chunks = table.select(plain).to_batches()
    numbers = arrow.joined(chunks) if in_place else pa.concat_batches(chunks)
    return {
        name: np.frombuffer(array.buffers()[1], _DTYPES[array.type.id])[array.offset : array.offset + len(array)]
        for name, array in zip(numbers.schema.names, numbers.columns, strict=True)
    }


def _stretches(members: Columns, offsets: Indices) -> Iterator[tuple[pa.Table, list[int], bool]]:
    """Whole batches, their offsets, and whether their numbers may become tensors where they lie.

    Those that are the block's own may, so the batches that span two chunks, and need a copy, are kept apart.
    """
    table = members.table
    if not (members.are_own and table.num_columns and table.num_rows) or table[0].num_chunks > 2:
        yield table, offsets.tolist(), False
        return
    ends = offsets_of(list(map(len, table[0].chunks)))
    edges = np.union1d(offsets.searchsorted(ends), offsets.searchsorted(ends, "right") - 1)
    for first, last in pairwise(edges.tolist()):
        start = offsets[first]
        yield table.slice(start, offsets[last] - start), (offsets[first : last + 1] - start).tolist(), True
