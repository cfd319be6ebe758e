"""Copies of Python records, so that a stage which changes one in place cannot change its source."""

import copy
from typing import Any

import numpy as np
import torch

_IMMUTABLE = frozenset({int, float, bool, complex, str, bytes, type(None)})


class NotPlain(Exception):
    """The record holds something other than numbers, text, arrays and built-in containers."""


def plain_copy(record: Any) -> Any:
    """A deep copy, many times faster than `copy.deepcopy`, of plain data only."""
    kind = type(record)
    if kind in _IMMUTABLE:
        return record
    if kind is dict:
        if _IMMUTABLE.issuperset(map(type, record.values())):
            return record.copy()
        return {name: plain_copy(value) for name, value in record.items()}
    if kind is list or kind is tuple:
        return kind(record if _IMMUTABLE.issuperset(map(type, record)) else map(plain_copy, record))
    if kind is np.ndarray and not record.dtype.hasobject:
        return record.copy()
    if kind is torch.Tensor:
        return record.clone()
    if isinstance(record, np.number | np.bool_ | np.character):
        return record
    raise NotPlain


def copies(records: list[Any]) -> list[Any]:
    """Records that cannot be copied, such as open files, are passed as they are."""
    return records if _IMMUTABLE.issuperset(map(type, records)) else list(map(_copy, records))


def _copy(record: Any) -> Any:
    try:
        return plain_copy(record)
    except (NotPlain, RecursionError):
        try:
            return copy.deepcopy(record)
        except TypeError:
            return record
