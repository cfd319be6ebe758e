"""Keys that are Python objects: as a typed column where one orders them as `sorted` does, else compared by Python."""

from datetime import date, datetime, timedelta
from decimal import Decimal
from itertools import pairwise
from operator import ne
from types import NoneType
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from shardflow.block import Indices

_COLUMN_TYPES: dict[frozenset[type], list[pa.DataType]] = {
    frozenset(kinds): candidates
    for kinds, candidates in [
        ((), [pa.null()]),
        ((bool,), [pa.bool_()]),
        ((int,), [pa.int64(), pa.uint64()]),
        ((float,), [pa.float64()]),
        ((int, float), [pa.float64()]),  # Arrow refuses an integer that a float would round
        ((str,), [pa.large_string()]),
        ((bytes,), [pa.large_binary()]),
        ((date,), [pa.date32()]),
        ((datetime,), [pa.timestamp("us")]),
        ((timedelta,), [pa.duration("us")]),
    ]
}
_ALWAYS_PRESENT = frozenset({bool, int, str, bytes, date, datetime, timedelta})
_PLAIN = _ALWAYS_PRESENT | {float, NoneType}


def plain_keys(keys: list[Any]) -> list[Any]:
    """The keys with Python's own numbers in place of tensors and NumPy scalars."""
    return keys if set(map(type, keys)) <= _PLAIN else list(map(_plain, keys))


def _plain(key: Any) -> Any:
    if isinstance(key, tuple | list):
        items = key if set(map(type, key)) <= _PLAIN else map(_plain, key)
        return tuple(items) if isinstance(key, tuple) else list(items)
    if isinstance(key, torch.Tensor | np.ndarray | np.generic):
        if isinstance(key, np.datetime64 | np.timedelta64):  # their `item` is an int if they are finer than datetime
            return key
        if any(size != 1 for size in key.shape):
            raise TypeError(
                f"global_sort cannot order by a key of shape {tuple(key.shape)}; "
                "return one number from `key`, or `tuple(values.tolist())`"
            )
        return key.item()
    return key


def typed_column(keys: list[Any]) -> pa.Array | None:
    """Plain keys as a column with the same order, or None if there is none. Tuples become a struct."""
    kinds = frozenset(map(type, keys))
    if kinds == {tuple} and len(set(map(len, keys))) == 1 and keys[0]:
        fields = [typed_column([key[index] for key in keys]) for index in range(len(keys[0]))]
        if any(field is None for field in fields):
            return None
        return pa.StructArray.from_arrays(fields, list(map(str, range(len(fields)))))
    if datetime in kinds and any(getattr(key, "tzinfo", None) for key in keys):
        return None
    for kind in _COLUMN_TYPES.get(kinds - {NoneType}, []):
        try:
            return pa.array(keys, kind)
        except OverflowError, UnicodeEncodeError, pa.ArrowInvalid:
            continue
    return None


def dense_ranks(keys: list[Any], descending: bool) -> Indices:
    """Integers that ascend in the keys' order and are equal where the keys are."""
    comparable = keys if set(map(type, keys)) <= _ALWAYS_PRESENT else [_comparable(key, descending) for key in keys]
    try:
        order = sorted(range(len(keys)), key=comparable.__getitem__, reverse=descending)
    except TypeError as error:
        raise TypeError(
            f"global_sort cannot compare its keys: {error}; give `key` a column or function whose values all have "
            "one type that can be ordered"
        ) from error
    ordered = [comparable[index] for index in order]
    steps = map(ne, ordered, ordered[1:], strict=False)
    if comparable is not keys:  # a class may define `<` alone, and then `!=` tells equal keys apart
        steps = (after < before if descending else before < after for before, after in pairwise(ordered))  # type: ignore[assignment]
    ranks = np.zeros(len(keys), np.int64)
    ranks[order[1:]] = np.fromiter(steps, bool, len(keys) - 1).cumsum()
    return ranks


def _comparable(key: Any, descending: bool) -> tuple[Any, ...]:
    """A form of the key in which NaN, then None, come last, at any depth."""
    last = -1 if descending else 1
    if key is None:
        return (2 * last,)
    if isinstance(key, tuple | list):
        return 0, type(key)(_comparable(item, descending) for item in key)
    if isinstance(key, Decimal):
        return (last,) if key.is_nan() else (0, key)
    if isinstance(key, float | np.floating | np.datetime64 | np.timedelta64) and key != key:
        return (last,)
    return 0, key
