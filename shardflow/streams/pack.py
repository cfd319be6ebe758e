"""Documents laid end to end in rows of a fixed length."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardflow import arrow
from shardflow.block import Block, Columns, Indices, offsets_of
from shardflow.errors import add_context
from shardflow.streams.piece import Piece, Pieces
from shardflow.streams.stream import Hand, Run, Shuffle, Stream, Traits, WindowShuffle

_BLOCK_TOKENS = 1 << 18


class _Documents(NamedTuple):
    """Where each document starts among the tokens held. The cursor before document i is `afters[i](indices[i])`."""

    starts: Indices
    indices: Indices
    afters: list[Callable[[int], Any]]

    def extended(self, starts: Indices, indices: Indices, after: Callable[[int], Any]) -> _Documents:
        afters = self.afters + [after] * len(starts)
        return _Documents(np.append(self.starts, starts), np.append(self.indices, indices), afters)

    def past(self, end: int) -> _Documents:
        """Those still needed once the tokens before `end` are dropped."""
        kept = self._last_before(end)
        return _Documents(self.starts[kept:] - end, self.indices[kept:], self.afters[kept:])

    def anchor(self, end: int) -> tuple[Any, int]:
        last = self._last_before(end)
        return self.afters[last](int(self.indices[last])), end - int(self.starts[last])

    def _last_before(self, end: int) -> int:
        return max(0, int(self.starts.searchsorted(end - 1, "right")) - 1)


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
        tokens: np.ndarray | None = None  # those not yet in a row
        held = _Documents(np.zeros(0, np.int64), np.zeros(0, np.int64), [])
        with self.upstream.reader(run, cursor) as reader:
            while True:
                if count := reader.fill(1):
                    block, after = reader.take(count)
                    with run.meter.timed("pack"):
                        values, lengths = self._tokens(block)
                    filled = np.flatnonzero(lengths)
                    if not len(filled):
                        continue
                    base = -skip if tokens is None else len(tokens)
                    held = held.extended(offsets_of(lengths)[filled] + base, filled, after)
                    tokens, skip = values[skip:] if tokens is None else np.concatenate([tokens, values]), 0
                if tokens is None:
                    return
                ready = len(tokens) - len(tokens) % self.length if count else len(tokens)
                step = max(1, _BLOCK_TOKENS // self.length) * self.length
                for first in range(0, ready, step):
                    with run.meter.timed("pack"):
                        rows = self._rows(tokens[first : min(ready, first + step)], held.starts - first)
                    yield Piece(rows, partial(self._cursor, held, first, ready))
                if not count:
                    return
                tokens, held = tokens[ready:], held.past(ready)

    def _cursor(self, held: _Documents, first: int, stop: int, rows: int) -> Any:
        return held.anchor(min(stop, first + rows * self.length)), 0

    def _tokens(self, block: Block) -> tuple[np.ndarray, Indices]:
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
