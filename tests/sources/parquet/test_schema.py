import datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from shardflow.block import concat
from shardflow.sources.parquet import ParquetFiles
from tests.support.parquet import blocks_of, read, write

NOON = datetime.datetime(2020, 1, 1, 12)


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (pa.array([1], pa.int32()), pa.array([2**40]), pa.int64()),
        (pa.array([-1], pa.int8()), pa.array([2**32 - 1], pa.uint32()), pa.int64()),
        (pa.array([2**31 - 1], pa.int32()), pa.array([0.5], pa.float32()), pa.float64()),
        (pa.array([None]), pa.array(["a"]), pa.string()),
        (pa.array(["a"]), pa.array(["b"], pa.string_view()), pa.large_string()),
        (pa.array(["a"]).dictionary_encode(), pa.array(["b"]), pa.string()),
        (pa.array([b"ab"], pa.binary(2)), pa.array([b"abc"]), pa.binary()),
        (pa.array([NOON], pa.timestamp("ms")), pa.array([NOON.replace(microsecond=1)]), pa.timestamp("us")),
        (pa.array([Decimal("123.4")]), pa.array([Decimal("0.567")]), pa.decimal128(6, 3)),
        (pa.array([[]]), pa.array([[1, None]], pa.large_list(pa.int8())), pa.large_list(pa.int8())),
        (pa.array([[1]], pa.list_(pa.int8(), 1)), pa.array([[1, 2]], pa.list_(pa.int64(), 2)), pa.list_(pa.int64())),
        (
            pa.array([[("a", 1)]], pa.map_(pa.string(), pa.int8())),
            pa.array([[("b", 999)]], pa.map_(pa.string(), pa.int16())),
            pa.map_(pa.string(), pa.int16()),
        ),
    ],
)
def test_types_that_drift_are_widened_and_keep_their_values(tmp_path, first, second, expected):
    paths = [write(tmp_path / "a.parquet", {"x": first}), write(tmp_path / "b.parquet", {"x": second})]
    for order in 1, -1:
        table = concat(list(blocks_of(ParquetFiles(paths[::order])))).table
        assert table["x"].type == expected
        assert table["x"].to_pylist() == (first.to_pylist() + second.to_pylist())[::order]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ([2**53 + 1], [0.5]),
        ([-1], pa.array([2**63], pa.uint64())),
        ([1], ["1"]),
        ([True], [1]),
        (["a"], [b"a"]),
        ([NOON], [NOON.replace(tzinfo=datetime.UTC)]),
        ([{"a": [1]}], [{"a": ["1"]}]),
    ],
)
def test_types_that_nothing_holds_are_refused_with_both_files_named(tmp_path, first, second):
    for name, values in ("0", [None]), ("a", first), ("b", second):
        write(tmp_path / f"{name}.parquet", {"id": [1], "x": values})
    with pytest.raises(ValueError, match=r"column 'x' is .* in .*a\.parquet but .* in .*b\.parquet"):
        read(tmp_path)
    assert read(tmp_path, columns=["id"]) == [{"id": 1}] * 3


def test_columns_and_fields_that_a_file_lacks_are_null(tmp_path):
    write(tmp_path / "a.parquet", {"id": [0], "old": ["x"], "meta": [{"a": 1}]})
    write(tmp_path / "b.parquet", {"meta": [{"b": "y", "a": 2}], "new": [0.5], "id": [1]})
    assert read(tmp_path) == [
        {"id": 0, "old": "x", "meta": {"a": 1, "b": None}, "new": None},
        {"id": 1, "old": None, "meta": {"a": 2, "b": "y"}, "new": 0.5},
    ]
    assert read(tmp_path, columns=["new"]) == [{"new": None}, {"new": 0.5}]


def test_a_value_that_the_wider_type_cannot_hold_is_an_error(tmp_path):
    write(tmp_path / "a.parquet", {"at": [NOON.replace(year=9999)]})
    write(tmp_path / "b.parquet", {"at": pa.array([NOON], pa.timestamp("ns"))})
    with pytest.raises(ValueError, match=r"a\.parquet: column 'at' does not fit timestamp\[ns\]"):
        read(tmp_path, on_error="skip")


def test_small_dictionaries_of_many_files_can_be_joined(tmp_path):
    words = [f"word{number}" for number in range(300)]
    for first in range(0, 300, 100):
        column = pa.DictionaryArray.from_arrays(np.arange(100, dtype=np.int8), words[first : first + 100])
        write(tmp_path / f"{first:03}.parquet", {"word": column})
    block = concat(list(blocks_of(ParquetFiles(tmp_path)))).compact()
    assert block.take(np.array([299, 0])).records() == [{"word": "word299"}, {"word": "word0"}]


def test_a_column_name_used_twice_is_refused(tmp_path):
    write(tmp_path / "a.parquet", pa.table([[1], [2], [3]], names=["x", "x", "y"]))
    with pytest.raises(ValueError, match="2 columns named 'x'"):
        read(tmp_path)
    assert read(tmp_path, columns=["y"]) == [{"y": 3}]
