"""Each type of key column as a series of 64-bit integer digits that order as its values do."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import takewhile
from operator import eq
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardflow.block import Indices
from shardflow.sort.pickled import unpickle_all
from shardflow.sort.python_keys import dense_ranks

type Rows = Indices | slice

# Past this many words, comparing whole strings beats another pass for every eight bytes.
_MAX_STRING_WORDS = 6
_LEADING_BYTES = np.array([2**64 - 2 ** (64 - 8 * count) for count in range(9)], np.uint64)


class KeyColumn(NamedTuple):
    values: pa.Array
    descending: bool = False
    pickled: bool = False
    """The values are pickles of Python objects, to be compared as Python does."""


class Digit(NamedTuple):
    read: Callable[[Rows], np.ndarray]
    """Gives int64 or uint64 values. It is called once, and only for the rows that earlier digits left tied."""
    descending: bool


def has_digits(kind: pa.DataType) -> bool:
    """Whether a column of this type is ordered without turning it into Python objects."""
    types = pa.types
    if types.is_dictionary(kind):
        return has_digits(kind.value_type)
    if types.is_struct(kind):
        return all(has_digits(field.type) for field in kind)
    tests = (types.is_null, types.is_boolean, types.is_integer, types.is_floating, types.is_decimal, _is_time, _is_text)
    return any(test(kind) for test in tests)


def digits_of(column: KeyColumn) -> Iterator[Digit]:
    array, descending, pickled = column
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    kind = array.type
    if pickled:
        yield Digit(lambda rows: dense_ranks(unpickle_all(_select(array, rows)), descending), False)
        return
    if array.null_count == len(array):
        return
    if array.null_count:
        missing = array.is_null().to_numpy(zero_copy_only=False)
        yield Digit(partial(_widen, missing), False)
    if pa.types.is_struct(kind):
        for field in array.flatten():
            yield from digits_of(KeyColumn(field, descending))
        return
    if pa.types.is_floating(kind):
        values = array.to_numpy(zero_copy_only=False)  # null becomes NaN
        if (is_nan := np.isnan(values)).any():
            yield Digit(partial(_widen, is_nan), False)
            values = np.where(is_nan, 0, values)
        yield Digit(partial(_float_digit, values), descending)
        return
    for read in _string_digits(array) if _is_text(kind) else _integer_digits(array):
        # What lies under a null is arbitrary, and must not break the tie between two of them.
        yield Digit(partial(_level_nulls, read, missing) if array.null_count else read, descending)


def _is_time(kind: pa.DataType) -> bool:
    return bool(pa.types.is_temporal(kind) and not pa.types.is_interval(kind))


def _is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.binary(), pa.large_string(), pa.large_binary()) or bool(
        pa.types.is_fixed_size_binary(kind)
    )


def _select(array: pa.Array, rows: Rows) -> pa.Array:
    return array if isinstance(rows, slice) else array.take(rows)


def _widen(values: np.ndarray, rows: Rows) -> np.ndarray:
    return values[rows] if values.itemsize == 8 else values[rows].astype(np.int64)


def _level_nulls(read: Callable[[Rows], np.ndarray], missing: np.ndarray, rows: Rows) -> np.ndarray:
    values, missing = read(rows), missing[rows]
    return np.where(missing, values[missing.argmin()], values)


def _float_digit(values: np.ndarray, rows: Rows) -> np.ndarray:
    bits = (values[rows] + 0).view(f"i{values.itemsize}")  # adding zero turns -0.0 into 0.0
    bits ^= (bits >> (8 * bits.itemsize - 1)) & np.iinfo(bits.dtype).max
    return _widen(bits, slice(None))


def _integer_digits(array: pa.Array) -> Iterator[Callable[[Rows], np.ndarray]]:
    if pa.types.is_boolean(array.type):
        yield partial(_widen, array.fill_null(False).to_numpy(zero_copy_only=False))
        return
    width = min(8, array.type.byte_width)
    words = array.type.byte_width // width  # several in a wide decimal, the signed one last
    sign = "u" if pa.types.is_unsigned_integer(array.type) else "i"
    values: Any = np.frombuffer(array.buffers()[1], f"{sign}{width}", (array.offset + len(array)) * words)
    values = values.reshape(-1, words)[array.offset :]
    yield partial(_widen, values[:, -1])
    for word in reversed(range(words - 1)):
        yield partial(_widen, values[:, word].view(np.uint64))


def _string_digits(array: pa.Array) -> Iterator[Callable[[Rows], np.ndarray]]:
    array = array.cast(pa.large_binary())
    _, offset_buffer, data = array.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64, len(array) + 1, 8 * array.offset)
    starts, lengths = offsets[:-1], np.diff(offsets)
    if offsets[-1] < 8:
        data = bytes(data or b"").ljust(8)
    # One big-endian word starts at every byte.
    words = np.ndarray(max(int(offsets[-1]), 8) - 7, ">u8", data, strides=(1,))

    def word_at(depth: int, rows: Rows) -> np.ndarray:
        wanted = starts[rows] + depth
        within = np.minimum(wanted, len(words) - 1)
        values = words[within].astype(np.uint64)
        late = np.flatnonzero(wanted != within)
        values[late] <<= (8 * (wanted[late] - within[late])).astype(np.uint64)
        remaining = lengths[rows] - depth
        if remaining.min() < 8:
            values &= _LEADING_BYTES[remaining.clip(0, 8)]
        return values

    shared, longest = _shared_prefix(array), int(lengths.max())
    for depth in range(shared, longest, 8)[:_MAX_STRING_WORDS]:
        yield partial(word_at, depth)
    if longest - shared > 8 * _MAX_STRING_WORDS:
        yield lambda rows: pc.rank(_select(array, rows), tiebreaker="dense").to_numpy()
    else:  # the words cannot tell trailing zero bytes from none
        yield partial(_widen, lengths)


def _shared_prefix(array: pa.Array) -> int:
    first, last = array[0].as_py(), array[-1].as_py()
    if first is not None and last is not None and first[:4] != last[:4]:
        return 0  # too short to be worth a pass
    return sum(takewhile(bool, map(eq, *pc.min_max(array).as_py().values(), strict=False)))
