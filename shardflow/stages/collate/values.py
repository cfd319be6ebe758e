"""One batch of Python records, field by field."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch.utils.data import default_collate

from shardflow import arrow, wire
from shardflow.stages.collate.columns import NUMBERS, Collated, ColumnCollator, Cuts, nested, null_error, setting_for


@dataclass(frozen=True)
class ValueCollator:
    """Lists and ragged arrays are left to `columns`, so that they are padded as Arrow's are."""

    columns: ColumnCollator

    def unnamed(self, name: str, values: list[Any]) -> Any:
        """With no dict to hold a mask, padded rows come as `(rows, mask)`."""
        (value,), masks = self._field(name, values)
        return (value, masks[0]) if masks else value

    def _field(self, name: str, values: list[Any]) -> Collated:
        kinds, whole = set(map(type, values)), Cuts([0, len(values)])
        first = next((value for value in values if value is not None), None)
        if isinstance(first, list):
            return self._lists(name, values)
        if type(None) in kinds:
            fill = setting_for(self.columns.fill_null, name)
            is_tensor = first is None or isinstance(first, (*NUMBERS, np.ndarray, torch.Tensor, Mapping, tuple))
            if is_tensor and (fill is None or not isinstance(first, (*NUMBERS, type(None)))):
                raise null_error(name)
            if isinstance(first, float) and isinstance(fill, int):
                fill = float(fill)
            if is_tensor or isinstance(fill, type(first)):
                return self._field(name, [fill if value is None else value for value in values])
        if isinstance(first, Mapping):
            columns = arrow.transpose(values).items()
            named = name != "record" and isinstance(self.columns.pad, Mapping)
            return nested({key: self._field(name if named else key, column) for key, column in columns}, 1)
        if isinstance(first, tuple):
            fields = [self.unnamed(name, list(field)) for field in zip(*values, strict=True)]
            return [type(first)(*fields) if hasattr(first, "_fields") else fields], None
        if isinstance(first, NUMBERS):
            numbers = np.array(values)
            if numbers.dtype.kind not in "biufc" or (kinds == {int} and numbers.dtype.kind == "f"):
                raise TypeError(f"collate(): column {name!r} holds values that no one tensor type can hold")
            return self.columns.wrapped([numbers]), None
        if isinstance(first, torch.Tensor) or (isinstance(first, np.ndarray) and first.dtype.kind in "biufc"):
            asked = isinstance(self.columns.pad, Mapping) and name in self.columns.pad
            if setting_for(self.columns.pad, name) is not None and (first.ndim == 1 or asked):
                return self.columns.rows(name, np.concatenate(values), np.array(list(map(len, values))), whole)
            if len(shapes := {tuple(value.shape) for value in values}) > 1:
                raise ValueError(f"collate(): column {name!r} has the shapes {sorted(shapes)}; give pad=, or resize")
            try:  # torch.stack's threads would spin against those that read and decode
                arrays = list(map(np.asarray, values))
            except TypeError, RuntimeError:  # bfloat16, a gradient or another device
                return [default_collate(values)], None
            return self.columns.wrapped([_stacked(arrays)]), None
        return [values], None

    def _lists(self, name: str, values: list[Any]) -> Collated:
        item = next((item for row in values if row for item in row if item is not None), 0)
        if isinstance(item, NUMBERS):
            return self.columns.lists(name, pa.chunked_array([pa.array(values)]), Cuts([0, len(values)]))
        return [values], None


def _stacked(arrays: list[np.ndarray]) -> np.ndarray:
    dtype, shape = np.result_type(*{array.dtype for array in arrays}), (len(arrays), *arrays[0].shape)
    return np.stack(arrays, out=wire.allocate_array(shape, dtype))
