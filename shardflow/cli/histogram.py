"""An exact histogram, made in one pass and in bounded memory."""

import math
import threading
from collections import Counter
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

ROWS = 16
_MAX_VALUES = 10_000


class Histogram:
    """Counts each value while there are few, and otherwise ranges of numbers or of lengths. Safe across threads."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._values: Counter[Any] | None = Counter()
        self._bins = _Bins()
        self._type = pa.null()
        self._nulls = self._not_finite = 0
        self._lock = threading.Lock()

    def add(self, column: pa.Array) -> None:
        if pa.types.is_dictionary(column.type):
            column = column.cast(column.type.value_type)
        present = column.drop_null()
        with self._lock:
            self._nulls += len(column) - len(present)
            if not len(present):
                return
            self._type = present.type
            numbers = self._as_numbers(present)
            finite = np.isfinite(numbers)
            self._not_finite += len(numbers) - int(finite.sum())
            self._bins.add(numbers[finite])
            self._count_values(present if finite.all() else present.filter(finite))

    def result(self) -> dict[str, Any]:
        """`rows` hold a `count` and a `value`, or the range from `start` up to but not including `stop`."""
        rows: list[dict[str, Any]]
        if self._values is not None and len(self._values) <= ROWS:
            kind, rows = "values", [{"value": value, "count": count} for value, count in sorted(self._values.items())]
        elif self._values and _is_text(self._type) and max(self._values.values()) > 1:
            commonest = sorted(self._values.items(), key=lambda item: (-item[1], item[0]))[:ROWS]
            kind, rows = "commonest values", [{"value": value, "count": count} for value, count in commonest]
        else:
            kind = "lengths" if _has_length(self._type) else "ranges"
            rows = [{"start": self._edge(a), "stop": self._edge(b), "count": n} for a, b, n in self._bins.rows()]
        return {"column": self.name, "kind": kind, "rows": rows, "nulls": self._nulls, "not_finite": self._not_finite}

    def _count_values(self, column: pa.Array) -> None:
        is_text = _is_text(column.type)
        if self._values is None or (_has_length(column.type) and not is_text):
            self._values = None
            return
        counts = pc.value_counts(column.cast(pa.float32()) if column.type == pa.float16() else column)
        most = _MAX_VALUES if is_text else ROWS
        if len(counts) <= most:
            values = counts.field(0).cast(pa.string()) if _is_instant(column.type) else counts.field(0)
            for value, count in zip(values.to_pylist(), counts.field(1).to_pylist(), strict=True):
                self._values[value] += count
        if max(len(counts), len(self._values)) > most:
            self._values = None

    def _as_numbers(self, column: pa.Array) -> np.ndarray:
        kind = column.type
        if _has_length(kind):
            measure = (
                pc.utf8_length if _is_text(kind) else pc.list_value_length if kind.num_fields else pc.binary_length
            )
            column = measure(column)
        elif pa.types.is_temporal(kind):
            column = column.cast(_storage_of(kind))
        elif pa.types.is_floating(kind) or pa.types.is_decimal(kind):
            column = column.cast(pa.float64())
        elif not (pa.types.is_integer(kind) or pa.types.is_boolean(kind)):
            raise ValueError(f"{self.name!r} is of type {kind}; a histogram needs numbers, times, text, bytes or lists")
        return np.asarray(column)

    def _edge(self, number: float) -> Any:
        if _is_instant(self._type):
            return pa.scalar(number, _storage_of(self._type)).cast(self._type).cast(pa.string()).as_py()
        return number


class _Bins:
    """Bins of width `2**exponent`. Widening joins neighbours, so the counts stay exact with no second pass."""

    def __init__(self) -> None:
        self._counts: Counter[int] = Counter()
        self._exponent = -1000

    def add(self, numbers: np.ndarray) -> None:
        if not len(numbers):
            return
        low, high = numbers.min().item(), numbers.max().item()
        # Bins of floats are kept wide enough for their numbers and edges to be exact.
        self._widen(math.frexp(max(-low, high) or 2.0**-1000)[1] - 50 if isinstance(low, float) else 0)
        while (span := self._span_with(low, high)) >= ROWS:
            self._widen(self._exponent + max(1, (span // ROWS).bit_length() - 1))
        width = 2**self._exponent
        wide = numbers.astype(np.int64) if numbers.itemsize < 8 else numbers
        counts = np.bincount((wide // width - low // width).astype(np.int64))
        self._counts.update(dict(enumerate(counts.tolist(), int(low // width))))

    def _span_with(self, *numbers: float) -> int:
        bins = [*self._counts, *(int(number // 2**self._exponent) for number in numbers)]
        return max(bins) - min(bins)

    def rows(self) -> list[tuple[float, float, int]]:
        width, counts = 2**self._exponent, self._counts
        return [(n * width, (n + 1) * width, counts[n]) for n in range(min(counts), max(counts) + 1)] if counts else []

    def _widen(self, exponent: int) -> None:
        if exponent > self._exponent:
            joined: Counter[int] = Counter()
            for number, count in self._counts.items():
                joined[number >> (exponent - self._exponent)] += count
            self._counts, self._exponent = joined, exponent


def _is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string())


def _has_length(kind: pa.DataType) -> bool:
    lists = pa.ListType, pa.LargeListType, pa.FixedSizeListType
    is_bytes = kind in (pa.binary(), pa.large_binary()) or pa.types.is_fixed_size_binary(kind)
    return _is_text(kind) or is_bytes or (isinstance(kind, lists) and not pa.types.is_map(kind))


def _is_instant(kind: pa.DataType) -> bool:
    return bool(pa.types.is_timestamp(kind) or pa.types.is_date(kind))


def _storage_of(kind: pa.DataType) -> pa.DataType:
    return pa.int32() if kind.bit_width == 32 else pa.int64()
