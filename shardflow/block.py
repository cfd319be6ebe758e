"""Blocks: the runs of records that every stage works on.

No result may depend on where one block ends and the next begins. That leaves sources and workers free to size
blocks for speed, and it is why the number of workers never shows in the output.
"""

import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import pairwise, repeat
from typing import Any, Self

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch.utils.data import DataChunk

from shardflow import arrow, wire
from shardflow.copies import IMMUTABLE
from shardflow.gather import begin_take, take_table

type Indices = NDArray[np.int64]


class Block(ABC):
    """An immutable run of records.

    `positions` holds each record's place in its source, or None where records have none. Records that a `flatmap`
    made from one record share its position.
    """

    positions: Indices | None

    @abstractmethod
    def __len__(self) -> int: ...

    @property
    @abstractmethod
    def nbytes(self) -> int:
        """A cheap estimate of the records' memory. It sizes buffers and never decides a result."""

    @abstractmethod
    def records(self) -> list[Any]:
        """The records as Python objects."""

    @abstractmethod
    def slice(self, start: int, stop: int) -> Self:
        """Records `start` to `stop`, for `0 <= start <= stop <= len(self)`."""

    @abstractmethod
    def take(self, indices: Indices) -> Self: ...

    @classmethod
    def join(cls, blocks: Sequence[Self]) -> Block:
        """Blocks of this kind as one. Callers use `concat`."""
        items: list[Any] = []
        for block in blocks:
            items += block.records()
        return Objects(items, joined_positions(blocks))

    def rows_in(self, nbytes: int) -> int:
        """About how many records like these take up `nbytes`; at least one."""
        return 1 + nbytes * len(self) // (self.nbytes + 1)

    def compact(self) -> Self:
        """The same records, in few and large buffers."""
        return self

    def permuted(self, order: Indices, size: int) -> Iterator[Self]:
        """`take` of every record, as blocks of `size`. Drop this block before iterating, to let them have its memory.

        Iterating may wait on the thread pool, so it must not be done in it.
        """
        return iter(self.compact().take(order).split(size))

    def split(self, size: int) -> list[Self]:
        return [self.slice(start, min(len(self), start + size)) for start in range(0, len(self), size)]

    def record_runs(self) -> Iterator[list[Any]]:
        """`records`, in the runs that are cheapest to make, use and drop one after another."""
        yield self.records()

    def placed(self, positions: Indices | None) -> Self:
        """The same records with other positions."""
        block = object.__new__(type(self))
        vars(block).update(vars(self), positions=positions)
        return block

    def moved(self, shift: int | None) -> Self:
        """The same records with their positions raised by `shift` or, for None, with none."""
        if shift == 0 or self.positions is None:
            return self
        return self.placed(None if shift is None else self.positions + shift)

    def positions_at(self, where: Any) -> Indices | None:
        return None if self.positions is None else self.positions[where]


class Objects(Block):
    """Records that Python has touched."""

    def __init__(self, items: list[Any], positions: Indices | None = None) -> None:
        self.items = items
        self.positions = positions

    def __len__(self) -> int:
        return len(self.items)

    @property
    def nbytes(self) -> int:
        sample = self.items[:: len(self.items) // 4 + 1]
        return sum(map(estimate_bytes, sample)) * len(self.items) // max(1, len(sample))

    def records(self) -> list[Any]:
        return self.items

    def slice(self, start: int, stop: int) -> Self:
        return type(self)(self.items[start:stop], self.positions_at(slice(start, stop)))

    def take(self, indices: Indices) -> Self:
        items = self.items
        return type(self)([items[index] for index in indices.tolist()], self.positions_at(indices))


class Columns(Block):
    """Dict records held as Arrow columns. Those that `are_own` share no row with another block, so whoever consumes
    them may write to their numbers."""

    def __init__(self, table: pa.Table, positions: Indices | None = None, *, are_own: bool = False) -> None:
        self.table = table
        self.positions = positions
        self.are_own = are_own

    def __len__(self) -> int:
        return int(self.table.num_rows)

    @property
    def nbytes(self) -> int:
        return arrow.table_bytes(self.table)

    def records(self) -> list[Any]:
        return arrow.to_records(self.table)

    def slice(self, start: int, stop: int) -> Self:
        table = self.table.slice(start, stop - start)
        return type(self)(table, self.positions_at(slice(start, stop)), are_own=self.are_own)

    def take(self, indices: Indices) -> Self:
        return type(self)(take_table(self.table, indices), self.positions_at(indices))

    @classmethod
    def join(cls, blocks: Sequence[Self]) -> Block:
        schema = blocks[0].table.schema
        if not (len(schema) and all(block.table.schema.equals(schema) for block in blocks)):
            return super().join(blocks)
        table = pa.concat_tables([block.table for block in blocks])
        return cls(table, joined_positions(blocks), are_own=all(block.are_own for block in blocks))

    def compact(self) -> Self:
        return type(self)(self.table.combine_chunks(), self.positions)

    def permuted(self, order: Indices, size: int) -> Iterator[Self]:
        # A whole column at a time stays in the cache; some rows of every column at a time would not.
        kind, width = type(self), self.table.num_columns
        placed = self.table if self.positions is None else self.table.append_column("", pa.array(self.positions))
        taken = begin_take(placed, order, size)

        def parts() -> Iterator[Self]:
            table = taken()
            if table.num_columns == width:
                yield from kind(table, are_own=True).split(size)
                return
            for number, part in enumerate(kind(table.remove_column(width), are_own=True).split(size)):
                yield part.placed(table[width].slice(number * size, size).to_numpy())

        return parts()

    def __reduce__(self) -> tuple[Any, ...]:
        # Arrow's own pickle of a slice carries the whole parent.
        return _columns_from_ipc, (arrow.to_ipc(self.table), self.positions)


def _columns_from_ipc(buffer: Any, positions: Indices | None) -> Columns:
    return Columns(arrow.from_ipc(buffer), positions)


class Batches(Block):
    """Records that are batches: batch i is `members[offsets[i]:offsets[i + 1]]`, and the offsets span all members."""

    def __init__(
        self, members: Block, offsets: Indices, wrapper: type = DataChunk, positions: Indices | None = None
    ) -> None:
        self.members = members
        self.offsets = offsets
        self.wrapper = wrapper
        self.positions = positions

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def sizes(self) -> Indices:
        return np.diff(self.offsets)

    @property
    def nbytes(self) -> int:
        return self.members.nbytes

    def records(self) -> list[Any]:
        members = self.members.records()
        return [self.wrapper(members[start:stop]) for start, stop in pairwise(self.offsets.tolist())]

    def slice(self, start: int, stop: int) -> Self:
        offsets = self.offsets[start : stop + 1]
        members = self.members.slice(int(offsets[0]), int(offsets[-1]))
        return type(self)(members, offsets - offsets[0], self.wrapper, self.positions_at(slice(start, stop)))

    def take(self, indices: Indices) -> Self:
        sizes = self.sizes[indices]
        members = self.members.take(expand_runs(self.offsets[indices], sizes))
        return type(self)(members, offsets_of(sizes), self.wrapper, self.positions_at(indices))

    @classmethod
    def join(cls, blocks: Sequence[Self]) -> Block:
        sizes = np.concatenate([block.sizes for block in blocks])
        members = concat([block.members for block in blocks])
        return cls(members, offsets_of(sizes), blocks[0].wrapper, joined_positions(blocks))

    def compact(self) -> Self:
        return type(self)(self.members.compact(), self.offsets, self.wrapper, self.positions)


def concat(blocks: Sequence[Block]) -> Block:
    """The blocks' records in one block: of their kind if they have one kind, else as Python objects."""
    filled = [block for block in blocks if len(block)]
    if len(filled) <= 1:
        return (filled or blocks or [Objects([])])[0]
    kinds = {type(block) for block in filled}
    return (kinds.pop() if len(kinds) == 1 else Block).join(filled)


def joined_positions(blocks: Sequence[Block]) -> Indices | None:
    parts = [block.positions for block in blocks if block.positions is not None]
    if len(parts) < len(blocks):
        return None
    return np.concatenate(parts, out=wire.allocate_array((sum(map(len, parts)),), np.dtype(np.int64)))


def offsets_of(sizes: Sequence[int] | NDArray[np.integer]) -> Indices:
    """`[2, 3]` gives `[0, 2, 5]`."""
    offsets = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, out=offsets[1:])
    return offsets


def expand_runs(starts: NDArray[np.integer], sizes: NDArray[np.integer]) -> Indices:
    """Starts `[7, 0]` and sizes `[2, 3]` give `[7, 8, 0, 1, 2]`."""
    offsets = offsets_of(sizes)
    return np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], sizes)


def estimate_bytes(value: Any, depth: int = 4) -> int:
    """Roughly the memory that a Python record holds. Long lists are sampled."""
    if type(value) in IMMUTABLE:
        return sys.getsizeof(value)
    if depth and isinstance(value, dict):
        return sys.getsizeof(value) + sum(map(estimate_bytes, value.values(), repeat(depth - 1)))
    if depth and isinstance(value, list | tuple) and value:
        sample = value[:: len(value) // 8 + 1]
        return sys.getsizeof(value) + sum(map(estimate_bytes, sample, repeat(depth - 1))) * len(value) // len(sample)
    if isinstance(value, torch.Tensor) and value.is_sparse:
        return 100 + value._nnz() * (value.itemsize + 8 * value.ndim)  # `nbytes` raises for a sparse tensor
    if isinstance(nbytes := getattr(value, "nbytes", None), int):
        return 100 + nbytes
    if hasattr(value, "getbands"):  # a Pillow image
        return int(value.width * value.height * 4)
    if depth and hasattr(value, "__dict__"):
        return estimate_bytes(vars(value), depth - 1)
    return sys.getsizeof(value)
