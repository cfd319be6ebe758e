"""Batches of records as tensors. A column is converted once for all the batches in a block."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, pairwise, repeat, starmap
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch.utils.data import default_collate

from shardflow import arrow, wire
from shardflow.block import Batches, Block, Columns, Indices, Objects, estimate_bytes, offsets_of
from shardflow.collector import collector_paused
from shardflow.stages.base import RecordStage
from shardflow.stages.unmade import Maker, Unmade

FORMATS = ("torch", "numpy", "arrow")
Collated: TypeAlias = tuple[Sequence[Any], list[Any] | None]
"""One column's value in each batch and, if it was padded, its mask in each."""

_NUMBERS = (bool, int, float, np.number, np.bool_)
_DTYPES = {pa.from_numpy_dtype(dtype).id: dtype for dtype in map(np.dtype, "bBhHiIqQefd")}
_ROW_COPY_WIDTH = 128  # from here on, copying row by row beats assigning through the mask
# Fewer new objects than this set off no garbage collection, and reuse memory that is still in the CPU's cache.
_OBJECTS_AT_ONCE = 500
_MIN_BATCHES_AT_ONCE = 12


class Cuts:
    """Where some batches start and stop, counted from the first."""

    def __init__(self, offsets: list[int]) -> None:
        self.pairs = list(pairwise(offset - offsets[0] for offset in offsets))
        self.sizes = [stop - start for start, stop in self.pairs]


@dataclass(frozen=True, repr=False)
class Collate(RecordStage):
    pad: Any = None
    fill_null: Any = None
    format: str = "torch"

    name = "collate"
    in_workers = False

    def __post_init__(self) -> None:
        if self.format not in FORMATS:
            raise ValueError(f"collate(): format is one of {FORMATS}, not {self.format!r}")
        if self.format == "arrow" and self.pad is not None:
            raise ValueError("collate(): Arrow batches keep their lists; pad goes with format='torch' or 'numpy'")

    def apply(self, block: Block) -> Iterator[Block]:
        yield self.apply_whole(block)

    @collector_paused()
    def apply_whole(self, block: Block) -> Block:
        if not (isinstance(block, Batches) and isinstance(block.members, Columns)):
            return Objects(list(map(self._python_batch, block.records())), block.positions)
        table = block.members.table
        if self.format == "arrow":
            maker = self._arrow_maker(table, Cuts(block.offsets.tolist()))
            return Unmade([maker], len(block), block.nbytes, block.positions)
        self._check_names(table.column_names)
        makers, sizes = zip(*starmap(self._makers, _stretches(block.members, block.offsets)), strict=True)
        return Unmade(list(chain.from_iterable(makers)), len(block), sum(sizes), block.positions)

    def _arrow_maker(self, table: pa.Table, cuts: Cuts) -> Maker:
        self._check_names(names := table.column_names)
        if self.fill_null is not None:
            table = pa.table(list(map(self._filled, names, table.columns)), names)
        return lambda: [arrow.one_batch(table.slice(start, stop - start)) for start, stop in cuts.pairs]

    def _makers(self, table: pa.Table, offsets: list[int], in_place: bool) -> tuple[list[Maker], int]:
        """With the batches' size in bytes. Plain numbers are cut up later, and all else now, since that can fail."""
        names, columns, cuts = table.column_names, table.columns, Cuts(offsets)
        plain = [number for number, column in enumerate(columns) if column.type.id in _DTYPES and not column.null_count]
        whole: dict[str, np.ndarray] = {}
        if plain:  # one copy for all of them, which lets go of the GIL once
            chunks = table.select(plain).to_batches()
            numbers = arrow.joined(chunks) if in_place else pa.concat_batches(chunks)
            for number, array in zip(plain, numbers.columns, strict=True):
                values = np.frombuffer(array.buffers()[1], _DTYPES[array.type.id])
                whole[names[number]] = values[array.offset : array.offset + len(array)]
        ready = _with_masks(
            {
                name: ([], None) if name in whole else self._column(name, column, cuts)
                for name, column in zip(names, columns, strict=True)
            }
        )

        keys, sources = list(ready), [whole.get(name, batches) for name, batches in ready.items()]

        def make(first: int, last: int) -> list[Any]:
            rows, some, split = slice(offsets[first], offsets[last]), Cuts(offsets[first : last + 1]), self._split
            values = [split(each[rows], some) if type(each) is np.ndarray else each[first:last] for each in sources]
            return _as_dicts(keys, values, last - first)

        count, step = len(cuts.sizes), max(_MIN_BATCHES_AT_ONCE, _OBJECTS_AT_ONCE // (len(plain) + 1))
        makers: list[Maker] = [partial(make, first, min(count, first + step)) for first in range(0, count, step)]
        return makers, sum(map(estimate_bytes, sources))

    def _check_names(self, names: Any) -> None:
        for argument, setting in ("pad", self.pad), ("fill_null", self.fill_null):
            if isinstance(setting, Mapping) and (unknown := [name for name in setting if name not in names]):
                raise ValueError(f"collate(): {argument} names {unknown}, but the columns are {list(names)}")

    def _column(self, name: str, column: pa.ChunkedArray, cuts: Cuts) -> Collated:
        kind = column.type
        if pa.types.is_dictionary(kind):
            return self._column(name, column.cast(kind.value_type), cuts)
        if pa.types.is_struct(kind) and not (column.null_count and _setting(self.fill_null, name) is None):
            fields = zip(kind, column.flatten(), strict=True)
            parts = {field.name: self._column(name, part, cuts) for field, part in fields}
            return _nested(parts, len(cuts.sizes))
        if arrow.is_list(kind) and _is_tensor_type(kind.value_type):
            return self._lists(name, column, cuts)
        if _is_tensor_type(kind) or pa.types.is_struct(kind):
            return self._split(self._numbers(name, column), cuts), None
        items = arrow.to_values(self._filled(name, column))
        return [items[start:stop] for start, stop in cuts.pairs], None

    def _split(self, values: np.ndarray, cuts: Cuts) -> Sequence[Any]:
        if self.format == "numpy":
            return [values[start:stop] for start, stop in cuts.pairs]
        # "Unsafe" parts are no views to autograd, so changing one batch in place cannot spoil another's gradient.
        return torch.from_numpy(values).unsafe_split_with_sizes(cuts.sizes)

    def _wrapped(self, arrays: list[np.ndarray]) -> list[Any]:
        return list(map(torch.from_numpy, arrays)) if self.format == "torch" else arrays

    def _filled(self, name: str, column: pa.ChunkedArray) -> pa.ChunkedArray:
        """One value for all columns fills those of its own sort: a number fills numbers, and text fills text."""
        value, kind = _setting(self.fill_null, name), column.type
        if value is None or not column.null_count:
            return column
        if pa.types.is_null(kind):
            return pa.chunked_array([pa.repeat(value, len(column))])
        if isinstance(value, _NUMBERS) and arrow.is_number(kind):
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
        if column.null_count and (column := self._filled(name, column)).null_count:
            raise _null_error(name)
        if pa.types.is_temporal(kind):
            column = column.cast(pa.int32() if kind.bit_width == 32 else pa.int64()).cast(pa.int64())
        elif pa.types.is_null(column.type):  # lists that are all empty have no type
            column = column.cast(pa.int64())
        chunks = [chunk.to_numpy(zero_copy_only=False) for chunk in column.chunks] or [column.to_numpy()]
        if len(chunks) == 1 and not writable:
            return chunks[0]
        return np.concatenate(chunks, out=wire.allocate_array((len(column),), chunks[0].dtype))

    def _lists(self, name: str, column: pa.ChunkedArray, cuts: Cuts) -> Collated:
        pad = _setting(self.pad, name)
        if column.null_count and (pad is None or _setting(self.fill_null, name) is None):
            raise _null_error(name, " and pad, which make it an empty list")
        lengths = pc.list_value_length(column).fill_null(0).to_numpy()
        return self._rows(name, self._numbers(name, pc.list_flatten(column), writable=False), lengths, cuts)

    def _rows(self, name: str, values: np.ndarray, lengths: np.ndarray, cuts: Cuts) -> Collated:
        """Rows of these lengths, laid end to end in `values`, as one array a batch."""
        pad, offsets = _setting(self.pad, name), offsets_of(lengths).tolist()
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
        return self._wrapped(arrays), None if pad is None else self._wrapped(masks)

    def _python_batch(self, records: Any) -> Any:
        if not isinstance(records, list | tuple):
            raise TypeError(f"collate() takes batches but got a {type(records).__name__}; put batch() before it")
        if self.format == "arrow":
            return self._arrow_maker(arrow.from_records(records), Cuts([0, len(records)]))()[0]
        if isinstance(records[0], Mapping):
            self._check_names(records[0])
        return self._unnamed("record", list(records))

    def _unnamed(self, name: str, values: list[Any]) -> Any:
        """With no dict to hold a mask, padded rows come as `(rows, mask)`."""
        (value,), masks = self._python(name, values)
        return (value, masks[0]) if masks else value

    def _python(self, name: str, values: list[Any]) -> Collated:
        kinds, whole = set(map(type, values)), Cuts([0, len(values)])
        first = next((value for value in values if value is not None), None)
        if isinstance(first, list):
            return self._python_lists(name, values)
        if type(None) in kinds:
            fill = _setting(self.fill_null, name)
            is_tensor = first is None or isinstance(first, (*_NUMBERS, np.ndarray, torch.Tensor, Mapping, tuple))
            if is_tensor and (fill is None or not isinstance(first, (*_NUMBERS, type(None)))):
                raise _null_error(name)
            if isinstance(first, float) and isinstance(fill, int):
                fill = float(fill)
            if is_tensor or isinstance(fill, type(first)):
                return self._python(name, [fill if value is None else value for value in values])
        if isinstance(first, Mapping):
            columns = arrow.transpose(values).items()
            named = name != "record" and isinstance(self.pad, Mapping)
            return _nested({key: self._python(name if named else key, column) for key, column in columns}, 1)
        if isinstance(first, tuple):
            fields = [self._unnamed(name, list(field)) for field in zip(*values, strict=True)]
            return [type(first)(*fields) if hasattr(first, "_fields") else fields], None
        if isinstance(first, _NUMBERS):
            numbers = np.array(values)
            if numbers.dtype.kind not in "biufc" or (kinds == {int} and numbers.dtype.kind == "f"):
                raise TypeError(f"collate(): column {name!r} holds values that no one tensor type can hold")
            return self._wrapped([numbers]), None
        if isinstance(first, torch.Tensor) or (isinstance(first, np.ndarray) and first.dtype.kind in "biufc"):
            asked = isinstance(self.pad, Mapping) and name in self.pad
            if _setting(self.pad, name) is not None and (first.ndim == 1 or asked):
                return self._rows(name, np.concatenate(values), np.array(list(map(len, values))), whole)
            if len(shapes := {tuple(value.shape) for value in values}) > 1:
                raise ValueError(f"collate(): column {name!r} has the shapes {sorted(shapes)}; give pad=, or resize")
            try:  # torch.stack's threads would spin against those that read and decode
                arrays = list(map(np.asarray, values))
            except (TypeError, RuntimeError):  # bfloat16, a gradient or another device
                return [default_collate(values)], None
            return self._wrapped([_stacked(arrays)]), None
        return [values], None

    def _python_lists(self, name: str, values: list[Any]) -> Collated:
        item = next((item for row in values if row for item in row if item is not None), 0)
        if isinstance(item, _NUMBERS):
            return self._lists(name, pa.chunked_array([pa.array(values)]), Cuts([0, len(values)]))
        return [values], None


def _stretches(members: Columns, offsets: Indices) -> Iterator[tuple[pa.Table, list[int], bool]]:
    """Whole batches, their offsets, and whether their numbers may become tensors where they lie.

    Those that are the block's own may, so the batches that span two chunks, and need a copy, are kept apart.
    """
    table = members.table
    if not (members.are_own and table.num_columns and table.num_rows) or table[0].num_chunks > 2:
        yield table, offsets.tolist(), False
        return
    ends = offsets_of(list(map(len, table[0].chunks)))
    edges = np.union1d(offsets.searchsorted(ends), offsets.searchsorted(ends, "right") - 1)
    for first, last in pairwise(edges.tolist()):
        start = offsets[first]
        yield table.slice(start, offsets[last] - start), (offsets[first : last + 1] - start).tolist(), True


def _with_masks(columns: dict[Any, Collated]) -> dict[Any, Sequence[Any]]:
    flat = {}
    for name, (values, masks) in columns.items():
        flat[name] = values
        if masks is not None:
            if f"{name}_mask" in columns:
                raise ValueError(f"collate(): padding {name!r} would replace the column '{name}_mask'; rename one")
            flat[f"{name}_mask"] = masks
    return flat


def _as_dicts(names: Collection[Any], columns: Iterable[Iterable[Any]], count: int) -> list[dict[Any, Any]]:
    rows = zip(*columns, strict=True) if names else repeat((), count)
    return list(map(dict, map(zip, repeat(names), rows)))


def _nested(columns: dict[Any, Collated], count: int) -> Collated:
    flat = _with_masks(columns)
    return _as_dicts(flat, flat.values(), count), None


def _stacked(arrays: list[np.ndarray]) -> np.ndarray:
    dtype, shape = np.result_type(*{array.dtype for array in arrays}), (len(arrays), *arrays[0].shape)
    return np.stack(arrays, out=wire.allocate_array(shape, dtype))


def _setting(setting: Any, name: str) -> Any:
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


def _null_error(name: str, more: str = "") -> ValueError:
    return ValueError(f"collate(): column {name!r} has a null, which a tensor cannot hold; give fill_null{more}")
