"""Documents laid end to end in rows of a fixed length."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardflow import arrow
from shardflow.block import Block, Columns, Indices, offsets_of
from shardflow.errors import add_context
from shardflow.streams.piece import Piece, Pieces
from shardflow.streams.stream import Hand, Run, Shuffle, Stream, Traits, WindowShuffle

_BLOCK_TOKENS = 1 << 18


@dataclass(frozen=True)
class Pack(Stream):
    """Its anchor is the cursor before a document and the number of that document's tokens already delivered."""

    upstream: Stream
    length: int
    column: str
    eos: int | None
    pad: int

    def describe(self) -> Traits:
        changes: Any = {"extent": None, "schema": None, "batched": False, "record_bytes": 24 * self.length}
        return self.upstream.traits.counting(None, **changes)

    def deal(self, hand: Hand) -> Stream:
        return replace(self, upstream=self.upstream.deal(hand)) if hand.dealing.is_free else super().deal(hand)

    def shuffled(self, shuffle: Shuffle) -> Stream:
        if self.upstream.traits.record_bytes is None:
            return super().shuffled(shuffle)
        # A window of rows reaches only so far: stored documents are reordered as a whole first.
        return WindowShuffle(
            replace(self, upstream=self.upstream.shuffled(replace(shuffle, buffer_size=None))), shuffle
        )

    def produce(self, run: Run, anchor: Any) -> Pieces:
        cursor, skip = anchor or (None, 0)
        # The tokens not yet in a row; where in them each document starts, and the cursor before it.
        tokens: np.ndarray | None = None
        starts = np.zeros(0, np.int64)
        befores: list[tuple[Any, int]] = []
        with self.upstream.reader(run, cursor) as reader:
            while True:
                if count := reader.fill(1):
                    block, after = reader.take(count)
                    with run.meter.timed("pack"):
                        values, lengths = self._documents(block)
                    filled = np.flatnonzero(lengths)
                    if not len(filled):
                        continue
                    held = 0 if tokens is None else len(tokens)
                    starts = np.concatenate([starts, offsets_of(lengths)[filled] + held - skip])
                    befores += [(after, index) for index in filled.tolist()]
                    tokens, skip = values[skip:] if tokens is None else np.concatenate([tokens, values]), 0
                if tokens is None:
                    return
                ready = len(tokens) - len(tokens) % self.length if count else len(tokens)
                step = max(1, _BLOCK_TOKENS // self.length) * self.length
                for first in range(0, ready, step):
                    with run.meter.timed("pack"):
                        rows = self._rows(tokens[first : min(ready, first + step)], starts - first)
                    yield Piece(rows, _cursors(starts, befores, first, ready, self.length))
                if not count:
                    return
                kept = max(0, int(starts.searchsorted(ready - 1, "right")) - 1)
                tokens, starts, befores = tokens[ready:], starts[kept:] - ready, befores[kept:]

    def _documents(self, block: Block) -> tuple[np.ndarray, Indices]:
        try:
            if isinstance(block, Columns):
                column = block.table[self.column]
            else:
                documents = (record[self.column] for record in block.records())
                column = pa.chunked_array(
                    [[np.asarray(each) if hasattr(each, "numpy") else each for each in documents]]
                )
        except (KeyError, TypeError, pa.ArrowInvalid) as error:
            add_context(error, f"pack() takes dict records with a list of tokens in column {self.column!r}")
            raise
        if not arrow.is_list(column.type) or column.null_count or (flat := pc.list_flatten(column)).null_count:
            raise ValueError(f"pack(): column {self.column!r} must hold lists of tokens, with no nulls")
        values = flat.cast(pa.int64()).to_numpy() if pa.types.is_null(flat.type) else flat.to_numpy()
        lengths = pc.list_value_length(column).to_numpy().astype(np.int64)
        if self.eos is None:
            return values, lengths
        return np.insert(values, lengths.cumsum(), values.dtype.type(self.eos)), lengths + 1

    def _rows(self, tokens: np.ndarray, starts: Indices) -> Block:
        total = -(-len(tokens) // self.length) * self.length
        edges = np.union1d(np.arange(0, total, self.length), starts[(starts > 0) & (starts < len(tokens))])
        sizes = np.diff(edges, append=total)
        position_ids = np.arange(total)
        position_ids -= np.repeat(edges, sizes)
        segment_ids = np.repeat(np.arange(1, len(edges) + 1) - edges.searchsorted(edges - edges % self.length), sizes)
        position_ids[len(tokens) :] = segment_ids[len(tokens) :] = 0
        padded = np.concatenate([tokens, np.full(total - len(tokens), tokens.dtype.type(self.pad))])
        columns = {self.column: padded, "position_ids": position_ids, "segment_ids": segment_ids}
        return Columns(
            pa.table({name: pa.FixedSizeListArray.from_arrays(flat, self.length) for name, flat in columns.items()})
        )


def _cursors(starts: Indices, befores: Sequence[tuple[Any, int]], first: int, stop: int, length: int) -> Any:
    def cursor(rows: int) -> Any:
        end = min(stop, first + rows * length)
        document = int(starts.searchsorted(end - 1, "right")) - 1
        after, index = befores[document]
        return (after(index), end - int(starts[document])), 0

    return cursor
