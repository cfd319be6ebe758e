"""The first step of the sort: a rank's records, kept as sorted runs, and what the other ranks must know of them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from shardflow import arrow
from shardflow.block import Block
from shardflow.distributed.peers import Peers
from shardflow.gather import take_rows
from shardflow.sort.memory import MemoryPlan, weigh
from shardflow.sort.options import SortOptions
from shardflow.sort.rows import RowType, convert, to_rows
from shardflow.sort.sizes import bytes_between
from shardflow.sort.sorter import Stock
from shardflow.sort.store import Held, Shelf

_MIN_PART_BYTES = 3 << 20


@dataclass
class Census:
    types: list[RowType] = field(default_factory=list)
    rows: int = 0
    weight: int = 0
    record_bytes: int = 0
    key_bytes: int = 0
    may_repeat_positions: bool = False


class _Group(NamedTuple):
    """Batches of one type. Enough of them make a run; fewer are left as they are, since they may be all there is."""

    row_type: RowType
    batches: list[pa.RecordBatch]
    is_run: bool


class Intake:
    """Rows are sorted as they come, while they are in the processor's cache, and the reader can reuse its buffers."""

    def __init__(self, memory: MemoryPlan, peers: Peers, shelf: Shelf) -> None:
        self.census = Census()
        self._memory, self._peers, self._shelf = memory, peers, shelf
        self._held: list[tuple[RowType, list[Held], bool]] = []

    def read(self, blocks: Iterable[Block], options: SortOptions) -> None:
        batches = self._counted(to_rows(blocks, options, self._memory.max_batch_bytes))
        for row_type, ready, is_run in self._memory.map(self._sorted_if_run, self._groups(batches)):
            self._held.append((row_type, list(map(self._shelf.keep, ready)), is_run))
            ready.clear()

    def _counted(self, batches: Iterable[tuple[RowType, pa.RecordBatch]]) -> Iterator[tuple[RowType, pa.RecordBatch]]:
        census, ranges = self.census, []
        for row_type, batch in batches:
            self._peers.check()
            if row_type not in census.types:
                census.types.append(row_type)
            positions = batch.columns[-1].to_numpy()
            ranges.append((positions[0], positions[-1]))
            census.may_repeat_positions |= not np.all(positions[:-1] < positions[1:])
            census.rows += len(batch)
            census.weight += weigh(len(batch), batch.nbytes)
            whole = np.array([0, len(batch)])
            census.record_bytes += int(bytes_between(row_type.record_batch(batch).columns, whole)[0])
            census.key_bytes += row_type.key_batch(batch).nbytes
            yield census.types[census.types.index(row_type)], batch
            del batch, positions
        census.may_repeat_positions |= any(before[1] >= after[0] for before, after in pairwise(sorted(ranges)))

    def _groups(self, batches: Iterable[tuple[RowType, pa.RecordBatch]]) -> Iterator[_Group]:
        group, filled = None, 0
        for row_type, batch in batches:
            if group and group.row_type is not row_type:
                yield group
                group, filled = None, 0
            size = weigh(len(batch), batch.nbytes)
            if group and (room := self._memory.max_chunk_bytes - filled) < size:
                # Filled to the brim, since every run is cut into a piece for each bucket.
                fitting = len(batch) * max(0, room) // size
                group.batches.append(batch.slice(0, fitting))
                yield group._replace(is_run=True)
                batch = batch.slice(fitting)
                group, filled, size = None, 0, weigh(len(batch), batch.nbytes)
            group = group or _Group(row_type, [], False)
            group.batches.append(batch)
            filled += size
            del batch
            if filled >= self._memory.chunk_bytes(self.census.weight * self._peers.size):
                yield group._replace(is_run=True)
                group, filled = None, 0
        if group:
            yield group

    def _sorted_if_run(self, group: _Group) -> _Group:
        """The run in equal parts, one a rank. Where keys are well mixed, each can then go to its rank with no copy."""
        if group.is_run:
            whole = arrow.joined(group.batches)
            group.batches.clear()
            order, ranks = group.row_type.order(group.row_type.key_batch(whole)), self._peers.size
            parts = ranks if min(len(whole), whole.nbytes // _MIN_PART_BYTES) >= ranks else 1
            group.batches.extend(take_rows(whole, rows) for rows in np.array_split(order, parts))
        return group

    def hand_over(self, target: RowType) -> Stock:
        """All the rows, in the type that the ranks agreed on."""
        stock, number = Stock([], [], self._shelf), 0
        for source, parts, is_run in self._held:
            if source != target:
                for index in range(len(parts)):
                    batch = convert(parts.pop(index).load(), source, target, number)
                    parts.insert(index, self._shelf.keep(batch))
                    number += len(batch)
            if is_run:
                stock.runs.append(parts)
            else:
                stock.loose.extend(parts)
        self._held.clear()
        return stock
