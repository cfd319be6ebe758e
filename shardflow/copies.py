"""Copies of Python records, so that a stage which changes one in place cannot change its source."""

import copy
import pickle
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataChunk

from shardflow.collector import collector_paused

IMMUTABLE = frozenset({int, float, bool, complex, str, bytes, type(None)})


class NotPlain(Exception):
    """The record holds something other than numbers, text, arrays and built-in containers."""


def plain_copy(record: Any) -> Any:
    """A deep copy, many times faster than `copy.deepcopy`, of plain data only."""
    kind = type(record)
    if kind in IMMUTABLE:
        return record
    if kind is dict:
        if IMMUTABLE.issuperset(map(type, record.values())):
            return record.copy()
        return {name: plain_copy(value) for name, value in record.items()}
    if kind is list or kind is tuple:
        return kind(record if IMMUTABLE.issuperset(map(type, record)) else map(plain_copy, record))
    if kind is np.ndarray and not record.dtype.hasobject:
        return record.copy()
    if kind is torch.Tensor:
        return record.clone()
    if isinstance(record, np.number | np.bool_ | np.character):
        return record
    raise NotPlain


def value_copy(record: Any) -> Any:
    """As `plain_copy`, and also of a batch, named tuple or simple object that holds plain data."""
    try:
        return plain_copy(record)
    except NotPlain:
        if type(record) is DataChunk:
            return DataChunk(plain_copy(record[:]))
        if isinstance(record, tuple) and hasattr(record, "_make"):
            return record._make(plain_copy(tuple(record)))
        kind: Any = type(record)
        is_simple = kind.__new__ is object.__new__ and not (hasattr(kind, "__slots__") or hasattr(kind, "__del__"))
        if not (is_simple and getattr(record, "__dict__", None)):
            raise
        twin = object.__new__(kind)
        vars(twin).update(plain_copy(vars(record)))
        return twin


def pickled_copy(records: list[Any]) -> tuple[list[Any], bool]:
    """A copy, or the records themselves and True: then sending them at once either works or says why not."""
    try:
        return pickle.loads(pickle.dumps(records, 5)), False
    except Exception:
        return records, True


@collector_paused()
def copies(records: list[Any]) -> list[Any]:
    """Records that cannot be copied, such as open files, are passed as they are."""
    kinds = set(map(type, records))
    if kinds == {dict} and IMMUTABLE.issuperset(map(type, chain.from_iterable(map(dict.values, records)))):
        return list(map(dict.copy, records))
    return records if kinds <= IMMUTABLE else list(map(_copy, records))


def _copy(record: Any) -> Any:
    try:
        return plain_copy(record)
    except NotPlain, RecursionError:
        try:
            return copy.deepcopy(record)
        except TypeError:
            return record
