"""An Arrow column as one value a batch. It is converted once for all the batches in a block."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise, repeat
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from shardflow import arrow, wire
from shardflow.block import offsets_of

type Collated = tuple[Sequence[Any], list[Any] | None]
"""One column's value in each batch and, if it was padded, its mask in each."""

NUMBERS = (bool, int, float, np.number, np.bool_)
_ROW_COPY_WIDTH = 128  # from here on, copying row by row beats assigning through the mask


class Cuts:
    """Where some batches start and stop, counted from the first."""

    def __init__(self, offsets: list[int]) -> None:
        self.pairs = list(pairwise(offset - offsets[0] for offset in offsets))
        self.sizes = [stop - start for start, stop in self.pairs]


@dataclass(frozen=True)
class ColumnCollator:
    pad: Any
    fill_null: Any
    format: str

    def check_names(self, names: Any) -> None:
        for argument, setting in ("pad", self.pad), ("fill_null", self.fill_null):
            if isinstance(setting, Mapping) and (unknown := [name for name in setting if name not in names]):
                raise ValueError(f"collate(): {argument} names {unknown}, but the columns are {list(names)}")

    def column(self, name: str, column: pa.ChunkedArray, cuts: Cuts) -> Collated:
        kind = column.type
        if pa.types.is_dictionary(kind):
            return self.column(name, column.cast(kind.value_type), cuts)
        if pa.types.is_struct(kind) and not (column.null_count and setting_for(self.fill_null, name) is None):
            fields = zip(kind, column.flatten(), strict=True)
            parts = {field.name: self.column(name, part, cuts) for field, part in fields}
            return nested(parts, len(cuts.sizes))
        if arrow.is_list(kind) and _is_tensor_type(kind.value_type):
            return self.lists(name, column, cuts)
        if _is_tensor_type(kind) or pa.types.is_struct(kind):
            return self.split(self._numbers(name, column), cuts), None
        items = arrow.to_values(self.filled(name, column))
        return [items[start:stop] for start, stop in cuts.pairs], None

    def split(self, values: np.ndarray, cuts: Cuts) -> Sequence[Any]:
        if self.format == "numpy":
            return [values[start:stop] for start, stop in cuts.pairs]
        # "Unsafe" parts are no views to autograd, so changing one batch in place cannot spoil another's gradient.
        return torch.from_numpy(values).unsafe_split_with_sizes(cuts.sizes)

    def wrapped(self, arrays: list[np.ndarray]) -> list[Any]:
        return list(map(torch.from_numpy, arrays)) if self.format == "torch" else arrays

    def filled(self, name: str, column: pa.ChunkedArray) -> pa.ChunkedArray:
        """One value for all columns fills those of its own sort: a number fills numbers, and text fills text."""
        value, kind = setting_for(self.fill_null, name), column.type
        if value is None or not column.null_count:
            return column
        if pa.types.is_null(kind):
            return pa.chunked_array([pa.repeat(value, len(column))])
        if isinstance(value, NUMBERS) and arrow.is_number(kind):
            value = _fitted(value, np.dtype(kind.to_pandas_dtype()), "fill_null", name)
        elif not isinstance(self.fill_null, Mapping):
            is_text = kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
            if not (is_text if isinstance(value, str | bytes) else pa.types.is_temporal(kind)):
                return column
        return pc.fill_null(column, pa.scalar(value, kind))

    def _numbers(self, name: str, column: pa.ChunkedArray, *, writable: bool = True) -> np.ndarray:
        kind = column.type
        if pa.types.is_fixed_size_list(kind) and not column.null_count:
            items = self._numbers(name, pc.list_flatten(column), writable=writable)
            return items.reshape(len(column), kind.list_size, *items.shape[1:])
        if column.null_count and (column := self.filled(name, column)).null_count:
            raise null_error(name)
        if pa.types.is_temporal(kind):
            column = column.cast(pa.int32() if kind.bit_width == 32 else pa.int64()).cast(pa.int64())
        elif pa.types.is_null(column.type):  # lists that are all empty have no type
            column = column.cast(pa.int64())
        chunks = [chunk.to_numpy(zero_copy_only=False) for chunk in column.chunks] or [column.to_numpy()]
        if len(chunks) == 1 and not writable:
            return chunks[0]
        return np.concatenate(chunks, out=wire.allocate_array((len(column),), chunks[0].dtype))

    def lists(self, name: str, column: pa.ChunkedArray, cuts: Cuts) -> Collated:
        pad = setting_for(self.pad, name)
        if column.null_count and (pad is None or setting_for(self.fill_null, name) is None):
            raise null_error(name, " and pad, which make it an empty list")
        lengths = pc.list_value_length(column).fill_null(0).to_numpy()
        return self.rows(name, self._numbers(name, pc.list_flatten(column), writable=False), lengths, cuts)

    def rows(self, name: str, values: np.ndarray, lengths: np.ndarray, cuts: Cuts) -> Collated:
        """Rows of these lengths, laid end to end in `values`, as one array a batch."""
        pad, offsets = setting_for(self.pad, name), offsets_of(lengths).tolist()
        pad = pad if pad is None else _fitted(pad, values.dtype, "pad", name)
        arrays, masks = [], []
        for start, stop in cuts.pairs:
            flat, width = values[offsets[start] : offsets[stop]], int(lengths[start:stop].max())
            shape = (stop - start, width, *values.shape[1:])
            if len(flat) == (stop - start) * width:
                arrays.append(flat.reshape(shape).copy())
                masks.append(np.ones(shape[:2] if pad is not None else 0, np.bool_))
                continue
            if pad is None:
                raise ValueError(
                    f"collate(): the rows of column {name!r} have lengths from {lengths[start:stop].min()} to {width};"
                    " give pad=, such as collate(pad=0)"
                )
            array, mask = np.full(shape, pad), np.arange(width, dtype=lengths.dtype) < lengths[start:stop, None]
            if width < _ROW_COPY_WIDTH:
                array[mask] = flat
            else:
                for row, (first, last) in enumerate(pairwise(offsets[start : stop + 1])):
                    array[row, : last - first] = values[first:last]
            arrays.append(array)
            masks.append(mask)
        return self.wrapped(arrays), None if pad is None else self.wrapped(masks)


def with_masks(columns: dict[Any, Collated]) -> dict[Any, Sequence[Any]]:
    flat = {}
    for name, (values, masks) in columns.items():
        flat[name] = values
        if masks is not None:
            if f"{name}_mask" in columns:
                raise ValueError(f"collate(): padding {name!r} would replace the column '{name}_mask'; rename one")
            flat[f"{name}_mask"] = masks
    return flat


def as_dicts(names: Collection[Any], columns: Iterable[Iterable[Any]], count: int) -> list[dict[Any, Any]]:
    rows = zip(*columns, strict=True) if names else repeat((), count)
    return list(map(dict, map(zip, repeat(names), rows)))


def nested(columns: dict[Any, Collated], count: int) -> Collated:
    flat = with_masks(columns)
    return as_dicts(flat, flat.values(), count), None


def setting_for(setting: Any, name: str) -> Any:
    return setting.get(name) if isinstance(setting, Mapping) else setting


def _is_tensor_type(kind: pa.DataType) -> bool:
    if pa.types.is_fixed_size_list(kind):
        return _is_tensor_type(kind.value_type)
    is_time = pa.types.is_temporal(kind) and not pa.types.is_interval(kind)
    return bool(arrow.is_number(kind) or is_time or pa.types.is_null(kind))


def _fitted(value: Any, dtype: np.dtype, argument: str, name: str) -> Any:
    with np.errstate(invalid="ignore"):
        fitted = np.array(value).astype(dtype)[()]
    if dtype.kind != "f" and fitted != value:
        raise ValueError(f"collate(): {argument}={value!r} does not fit column {name!r}, which holds {dtype}")
    return fitted


def null_error(name: str, more: str = "") -> ValueError:
    return ValueError(f"collate(): column {name!r} has a null, which a tensor cannot hold; give fill_null{more}")
