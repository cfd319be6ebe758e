"""Batches cut to a budget of padded tokens."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow.compute as pc

from shardflow import arrow
from shardflow.block import Block, Columns, Indices, Objects, concat
from shardflow.stages.functions import FunctionStage, describe_record
from shardflow.streams.batch import batches_of, cut
from shardflow.streams.piece import Piece, Pieces
from shardflow.streams.stream import Hand, Run, Stream, Traits


class Measured(Block):
    """Records with their lengths beside them."""

    def __init__(self, inner: Block, lengths: Indices) -> None:
        self.inner = inner
        self.lengths = lengths
        self.positions = None

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def nbytes(self) -> int:
        return self.inner.nbytes

    def records(self) -> list[Any]:
        return self.inner.records()

    def slice(self, start: int, stop: int) -> Self:
        return type(self)(self.inner.slice(start, stop), self.lengths[start:stop])

    def take(self, indices: Indices) -> Self:
        return type(self)(self.inner.take(indices), self.lengths[indices])

    @classmethod
    def join(cls, blocks: Sequence[Self]) -> Block:
        return cls(concat([block.inner for block in blocks]), np.concatenate([block.lengths for block in blocks]))


class Measure(FunctionStage):
    """Finds each record's length: a function's result, a column's number, or the size of what the column holds."""

    name = "batch_by_tokens"

    def __init__(self, length: str | Callable[[Any], int], max_tokens: int) -> None:
        self.column = length if isinstance(length, str) else None
        super().__init__(self._from_column if isinstance(length, str) else length)
        self.runs_user_code = self.in_workers = self.column is None
        self.max_tokens = max_tokens

    def identity(self) -> str:
        return super().identity() if self.column is None else f"{self.name}({self.column!r})"

    def _from_column(self, record: Any) -> Any:
        value = record[self.column]
        is_scalar = not hasattr(value, "__len__") or getattr(value, "shape", None) == ()
        return value if is_scalar else len(value)

    def apply(self, block: Block) -> Iterator[Block]:
        lengths = self._from_arrow(block)
        if lengths is None:
            values = self.call_on_each(self.function, block.records(), block)
            lengths = np.array(self.call_on_each(_whole_number, values, block), np.int64)
        for index in np.flatnonzero((lengths > self.max_tokens) | (lengths < 0))[:1].tolist():
            raise ValueError(
                f"batch_by_tokens(max_tokens={self.max_tokens}): {describe_record(block, index)} has length"
                f" {lengths[index]}, which is outside the budget; raise max_tokens, or filter or truncate such records"
            )
        yield Measured(block, lengths)

    def _from_arrow(self, block: Block) -> Indices | None:
        if not (isinstance(block, Columns) and self.column in block.table.column_names):
            return None
        column = block.table[self.column]
        values = (pc.list_value_length(column) if arrow.is_list(column.type) else column).to_numpy()
        return values.astype(np.int64) if values.dtype.kind in "iu" else None


def _whole_number(length: Any) -> int:
    if length is None or length != int(length):
        raise ValueError(f"a length is a whole number, not {length!r}")
    return int(length)


def greedy_offsets(lengths: Indices, max_tokens: int) -> Indices:
    """Each batch takes records for as long as rows x longest row fits. A record of length 0 counts as 1."""
    lengths = np.maximum(lengths, 1)
    offsets, start, total = [0], 0, len(lengths)
    rows = np.arange(1, min(total, max_tokens) + 1)
    while start < total:
        longest = np.maximum.accumulate(lengths[start : start + max_tokens // int(lengths[start])])
        start += int((longest * rows[: len(longest)]).searchsorted(max_tokens, "right"))
        offsets.append(start)
    return np.array(offsets, np.int64)


def lengths_of(block: Block) -> Indices:
    return block.lengths if isinstance(block, Measured) else np.zeros(0, np.int64)


@dataclass(frozen=True)
class TokenBatch(Stream):
    """`upstream` ends in a `Measure`."""

    upstream: Stream
    max_tokens: int

    def describe(self) -> Traits:
        return replace(batches_of(self.upstream.traits, None, 1), record_bytes=16 * self.max_tokens)

    def produce(self, run: Run, anchor: Any) -> Pieces:
        with self.upstream.reader(run, anchor) as reader:
            wanted = 1
            while reader.fill(wanted):
                offsets = greedy_offsets(np.concatenate(list(map(lengths_of, reader.peek()))), self.max_tokens)
                if not reader.ended:  # the last batch may yet grow
                    offsets = offsets[:-1]
                if len(offsets) > 1:
                    block, after = reader.take(int(offsets[-1]))
                    yield cut(Piece(block.inner if isinstance(block, Measured) else Objects([]), after), offsets)
                wanted = reader.buffered * 5 // 4 + 1

    def deal(self, hand: Hand) -> Stream:
        return replace(self, upstream=self.upstream.deal(hand)) if hand.dealing.is_free else super().deal(hand)
