"""Every kind of key orders as a stable sort of its Python values does, with NaN and then None last."""

import datetime as dt
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.sort.oracle import order_of, sort_alone

SMALL_MEMORY = 1 << 16  # splits even a few hundred records into buckets
quick = settings(max_examples=120, deadline=None, derandomize=True, database=None)


def integers(kind):
    limits = np.iinfo(kind.to_pandas_dtype())
    return st.integers(int(limits.min), int(limits.max))


def prefixed(suffixes, prefixes):
    return st.builds(lambda prefix, suffix: prefix + suffix, st.sampled_from(prefixes), suffixes)


TEXT = prefixed(st.text("ab\0é\U0001f600", max_size=12), ["", "x" * 7, "x" * 8, "x" * 70])
BYTES = prefixed(st.binary(max_size=3), [b"", b"\0", b"\xff" * 8, b"\0" * 60])
WIDTHS = [getattr(pa, f"{sign}int{bits}")() for sign in ("", "u") for bits in (8, 16, 32, 64)]
COLUMNS = [
    *((kind, integers(kind)) for kind in WIDTHS),
    (pa.bool_(), st.booleans()),
    (pa.null(), st.none()),
    (pa.float16(), st.floats(width=16)),
    (pa.float32(), st.floats(width=32)),
    (pa.float64(), st.floats() | st.sampled_from([0.0, -0.0])),
    *((kind, TEXT) for kind in (pa.string(), pa.large_string(), pa.string_view())),
    (pa.string(), prefixed(st.text("ab", max_size=3), ["https://example.org/a/long/path/"])),
    (pa.binary(), BYTES),
    (pa.binary(3), st.binary(min_size=3, max_size=3)),
    (pa.dictionary(pa.int8(), pa.string()), TEXT),
    (pa.dictionary(pa.int32(), pa.string(), ordered=True), TEXT),
    (pa.timestamp("us"), st.datetimes()),
    (pa.date32(), st.dates()),
    (pa.time64("us"), st.times()),
    (pa.duration("s"), st.integers(-(10**9), 10**9).map(lambda seconds: dt.timedelta(seconds=seconds))),
    (pa.decimal32(7, 2), st.decimals(-9999, 9999, places=2)),
    (pa.decimal128(27, 2), st.decimals(-(10**24), 10**24, places=2)),
    (pa.decimal256(60, 0), st.integers(-(10**59), 10**59).map(Decimal)),
    (pa.list_(pa.int32()), st.lists(st.integers(0, 2) | st.none(), max_size=3)),
]


@st.composite
def columns(draw, rows, choices=COLUMNS):
    kind, values = draw(st.sampled_from(choices))
    pool = draw(st.lists(values, min_size=1, max_size=12)) + [None] * draw(st.booleans())
    picks = np.random.default_rng(draw(st.integers(0, 99))).integers(len(pool), size=rows)
    return pa.array([pool[pick] for pick in picks], kind), draw(st.booleans())


def check_columns(keys, memory_limit):
    table = pa.table({"id": range(len(keys[0][0]))} | {f"k{i}": values for i, (values, _) in enumerate(keys)})
    key = [(f"k{i}", "descending" if descending else "ascending") for i, (_, descending) in enumerate(keys)]
    expected = table.to_pylist()
    expected = [expected[i] for i in order_of(*((values.to_pylist(), descending) for values, descending in keys))]
    assert repr(sort_alone(table, key=key, memory_limit=memory_limit)) == repr(expected)


@pytest.mark.parametrize("choice", COLUMNS, ids=lambda choice: str(choice[0]))
@settings(quick, max_examples=8)
@given(data=st.data(), rows=st.sampled_from([2, 40, 500]))
def test_each_column_type_orders_as_its_values(choice, data, rows):
    check_columns([data.draw(columns(rows, [choice]))], SMALL_MEMORY)


@quick
@given(st.sampled_from([1, 30, 300]).flatmap(lambda rows: st.lists(columns(rows), min_size=2, max_size=3)))
def test_several_columns_order_in_mixed_directions(keys):
    check_columns(keys, SMALL_MEMORY)


def test_keys_that_differ_only_in_their_last_bits_are_told_apart():
    rng = np.random.default_rng(0)
    keys = rng.choice([-(2**63), 0, 2**63 - 64], 5000) + rng.integers(0, 64, 5000)
    check_columns([(pa.array(keys), True)], None)


NUMBERS = st.integers(-(2**70), 2**70) | st.floats() | st.booleans() | st.sampled_from([2**53 + 1, 2.0**53, -0.0, 0])
PYTHON_KEYS = [
    st.integers(-5, 5),
    st.integers(0, 2**64 - 1),
    st.integers(-3, 3) | st.integers(2**63, 2**64 - 1),
    st.integers(-3, 3) | st.floats(-3, 3),
    st.sampled_from([2**53 + 1, 2.0**53, 2**53, 2.0**53 + 2]),
    NUMBERS,
    NUMBERS | st.fractions() | st.none(),
    st.decimals(allow_nan=False) | st.just(Decimal("nan")),
    st.text(st.characters(), max_size=3) | st.sampled_from(["\ud800", "\uffff", "\U00010000"]),
    BYTES,
    st.datetimes(),
    st.datetimes(
        dt.datetime(2000, 1, 1), dt.datetime(2000, 1, 2), timezones=st.just(dt.timezone.max) | st.just(dt.UTC)
    ),
    st.dates(),
    st.timedeltas(),
    st.tuples(st.integers(0, 2) | st.none(), TEXT, st.floats()),
    st.tuples(st.tuples(st.booleans(), st.floats()), st.integers()),
    st.lists(st.floats(0, 1) | st.none(), max_size=3).map(tuple),
    st.lists(st.integers(0, 1), max_size=3),
]


@pytest.mark.parametrize("values", PYTHON_KEYS, ids=range(len(PYTHON_KEYS)))
@settings(quick, max_examples=10)
@given(data=st.data(), descending=st.booleans(), in_runs=st.booleans())
def test_function_keys_order_as_python_does(values, data, descending, in_runs):
    pool = data.draw(st.lists(values, min_size=1, max_size=10)) + [None] * data.draw(st.booleans())
    picks = np.random.default_rng(0).integers(len(pool), size=1200)
    keys = [pool[pick] for pick in (np.sort(picks) if in_runs else picks)]  # in runs, blocks differ in their types
    result = sort_alone(list(range(1200)), key=keys.__getitem__, descending=descending, memory_limit=SMALL_MEMORY)
    assert result == order_of((keys, descending))


@pytest.mark.parametrize(
    "wrap", [torch.tensor, np.float32, np.array, lambda x: (torch.tensor(x), np.int8(0)), Fraction]
)
def test_tensors_and_numpy_scalars_order_as_numbers(wrap):
    assert sort_alone([2.5, -1.0, 7.0, 0.0], key=wrap) == [-1.0, 0.0, 2.5, 7.0]


def test_a_class_with_only_less_than_is_a_stable_key():
    class Version:
        def __init__(self, number):
            self.number = number

        def __lt__(self, other):
            return self.number < other.number

    for descending in (False, True):
        result = sort_alone(list(range(400)), key=lambda i: Version(i % 3), descending=descending)
        assert result == sorted(range(400), key=lambda i: i % 3, reverse=descending)
