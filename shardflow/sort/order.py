"""The one ordering that samples, splits and merges: a stable sort of rows by several columns.

Each column is read as a series of integer digits, most significant first. As many bits as fit are packed into one word
above the row's number, and NumPy's vectorised sort orders the words. Only rows that still tie go on to the next bits.
"""

from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from shardflow.block import Indices
from shardflow.sort.digits import Digit, KeyColumn, Rows, digits_of

Words = NDArray[np.uint64]

# Reading another digit is not worth fewer bits than this.
_MIN_FREE_BITS = 6


def sort_order(columns: Sequence[KeyColumn]) -> Indices:
    """The rows' numbers in key order. Rows that tie keep their order; NaN, then null, come last."""
    count = len(columns[0].values)
    order = None
    bits = _Bits(chain.from_iterable(map(digits_of, columns)))
    rows: Rows = slice(None)  # those that still tie, in their present order
    places: Rows = slice(None)  # where they stand in `order`
    groups = None  # which of them tie with each other
    while count > 1:
        index_bits = (count - 1).bit_length()
        words = bits.pack(rows, groups, 64 - index_bits)
        if words is None:
            break
        words <<= index_bits
        words |= np.arange(count, dtype=np.uint64)
        words.sort()
        moved = (words & ((1 << index_bits) - 1)).view(np.int64)
        if order is None or isinstance(rows, slice):
            order = ordered = moved
        else:
            order[places] = ordered = rows[moved]
        if bits.spent:
            break
        words >>= index_bits
        tied = _ties(words)
        count = len(tied)
        rows, places = ordered[tied], tied if isinstance(places, slice) else places[tied]
        groups = _number_groups(words[tied])
        bits.keep(moved[tied])
    return np.arange(count) if order is None else order


class _Bits:
    """The digits as one stream of bits a row, less the bits in which all the rows agree."""

    def __init__(self, digits: Iterator[Digit]) -> None:
        self._digits = digits
        self._rest: np.ndarray = np.empty(0, np.uint64)
        self._width = 0
        self.spent = False

    def pack(self, rows: Rows, groups: Words | None, free: int) -> Words | None:
        """`groups` followed by the next bits, `free` bits in all; None if no bits are left."""
        words: np.ndarray | None = groups
        if groups is not None:
            free -= int(groups[-1]).bit_length()
        at_start = free
        while free >= _MIN_FREE_BITS and (self._width or self._load(rows)):
            used = min(free, self._width)
            free -= used
            self._width -= used
            top = self._rest >> self._width if self._width else self._rest
            if words is None:
                words = top
            else:
                words <<= used
                words |= top
        return words if free < at_start else None

    def keep(self, indices: Indices) -> None:
        if self._width:
            self._rest = self._rest[indices] & ((1 << self._width) - 1)

    def _load(self, rows: Rows) -> bool:
        for read, descending in self._digits:
            values = read(rows)
            low, high = values.min(), values.max()
            if low != high:
                # Signed differences may wrap, and are right when read as unsigned.
                self._rest = (high - values if descending else values - low).view(np.uint64)
                self._width = (int(high) - int(low)).bit_length()
                return True
        self.spent = True
        return False


def _ties(words: Words) -> Indices:
    same = words[1:] == words[:-1]
    tied = np.zeros(len(words), bool)
    tied[1:] = same
    tied[:-1] |= same
    return np.flatnonzero(tied)


def _number_groups(words: Words) -> Words:
    groups = np.zeros(len(words), np.uint64)
    np.cumsum(words[1:] != words[:-1], out=groups[1:])
    return groups
