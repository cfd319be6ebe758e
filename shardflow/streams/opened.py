"""Columns that are opened into records for filters to look at, and closed again."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from shardflow.block import Block, Columns, Indices


class Opened(Block):
    """Some `rows` of `columns`, in rising order. `items` are the records of all its rows, made once."""

    def __init__(self, columns: Columns, items: list[Any], rows: Indices) -> None:
        self._columns, self._items, self._rows = columns, items, rows

    @classmethod
    def of(cls, columns: Columns) -> Self:
        return cls(columns, columns.records(), np.arange(len(columns)))

    def closed(self) -> Columns:
        return self._columns.take(self._rows)

    @property
    def positions(self) -> Indices | None:  # type: ignore[override]
        return self._columns.positions_at(self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def nbytes(self) -> int:
        return self._columns.nbytes

    def records(self) -> list[Any]:
        rows = self._rows
        if len(rows) and rows[-1] - rows[0] < len(rows):
            return self._items[rows[0] : rows[-1] + 1]
        return list(map(self._items.__getitem__, rows.tolist()))

    def slice(self, start: int, stop: int) -> Self:
        return type(self)(self._columns, self._items, self._rows[start:stop])

    def take(self, indices: Indices) -> Self:
        return type(self)(self._columns, self._items, self._rows[indices])

    @classmethod
    def join(cls, blocks: Sequence[Self]) -> Block:
        return cls(blocks[0]._columns, blocks[0]._items, np.concatenate([block._rows for block in blocks]))
