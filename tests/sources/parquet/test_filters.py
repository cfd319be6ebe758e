import math

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from shardflow.meter import Meter
from shardflow.sources.index import write_index
from shardflow.sources.parquet import ParquetFiles
from tests.support.parquet import ids, read, records_of, write, write_shards

FOLDERS = [
    "year=2020/lang=en",
    "year=2020/lang=pt%2FBR",
    "year=2021/lang=__HIVE_DEFAULT_PARTITION__",
    "year=2022/lang=en",
]


@pytest.fixture
def hive(tmp_path):
    root = tmp_path / "lr=0.1" / "data"
    for number, folder in enumerate(FOLDERS):
        values = range(40 * number, 40 * number + 40)
        score = [None if value % 7 == 0 else value / 2 for value in values]
        columns = {"id": values, "score": score, "meta": [{"odd": value % 2} for value in values]}
        write(root / folder / "000000_0", columns, row_group_size=10)
    return root


@pytest.mark.parametrize(
    "filters",
    [
        None,
        [("year", "=", 2020)],
        [("year", "=", 1999)],
        [("lang", "!=", "en")],
        [("lang", "not in", {"en", "de"})],
        [("year", ">", 2020), ("score", "<", 70)],
        [[("year", "=", 2022)], [("id", "in", [3, 55])]],
        [[("year", "=", 2022), ("id", "<", 125)], [("lang", "=", "pt/BR"), ("id", ">", 70)]],
        pc.field("lang").is_null(),
        pc.field("score").is_null() | (pc.field("year") == 2021),
        (pc.field("meta", "odd") == 1) & (pc.field("id") + 1 > 100),
    ],
)
@pytest.mark.parametrize("indexed", [False, True])
def test_filters_and_partitions_give_pyarrows_records(hive, tmp_path, filters, indexed):
    index = tmp_path / "index" if indexed else None
    if indexed:
        write_index(ParquetFiles(hive), index)
    expected = pq.read_table(hive, filters=filters).to_pylist()
    assert read(hive, filters=filters, index=index) == expected
    assert read(hive, filters=filters, index=index, columns=["id"]) == [{"id": id_} for id_ in ids(expected)]


def test_files_of_other_partitions_are_not_opened_and_the_length_is_known(hive):
    (hive / FOLDERS[0] / "000000_0").write_text("never read")
    source = ParquetFiles(hive, filters=[("year", ">", 2020)]).open(Meter())
    assert source.exact and source.bounds[-1] == 80
    assert ids(read(hive, filters=[("year", ">", 2020), ("id", "<", 82)])) == [80, 81]


@pytest.mark.parametrize("indexed", [False, True])
def test_row_groups_that_statistics_rule_out_are_not_fetched(tmp_path, indexed):
    folder, meter = write_shards(tmp_path / "data", 2, 10_000, width=100, row_group_size=1000), Meter()
    write_index(ParquetFiles(folder), tmp_path / "index")
    files = ParquetFiles(folder, filters=[("id", ">=", 19_500)], index=tmp_path / "index" if indexed else None)
    assert ids(records_of(files, meter)) == list(range(19_500, 20_000))
    assert not files.open(meter).exact
    assert meter.counts["bytes_fetched"] < 150_000


@pytest.mark.parametrize(
    "filters", [[("x", "!=", 1.0)], [("x", "not in", [1.0])], ~(pc.field("x") < 5), pc.field("x").is_nan()], ids=str
)
def test_statistics_which_leave_nan_out_lose_no_row(tmp_path, filters):
    write(tmp_path / "a.parquet", {"id": [0, 1, 2], "x": [1.0, math.nan, 1.0]})
    assert ids(read(tmp_path, filters=filters)) == [1]


def test_a_filter_sees_widened_and_missing_columns(tmp_path):
    write(tmp_path / "a.parquet", {"id": pa.array([0, 1], pa.int8())})
    write(tmp_path / "b.parquet", {"id": [2, 2**40], "new": [5, None]})
    assert ids(read(tmp_path, filters=[("id", "<", 1000)])) == [0, 1, 2]
    assert ids(read(tmp_path, filters=pc.field("new").is_null())) == [0, 1, 2**40]


@pytest.mark.parametrize("filters", [[("idd", "=", 1)], [("id", "=", "one")], pc.field("id") + 1])
def test_a_filter_that_does_not_fit_is_refused_before_reading(hive, filters):
    with pytest.raises(ValueError, match="cannot apply the filter"):
        ParquetFiles(hive, filters=filters).open(Meter())


def test_filters_that_differ_in_one_of_many_values_have_other_options():
    values = np.arange(1000).tolist()
    options = [ParquetFiles("a", filters=[("id", "in", each)]).options for each in (values, values[:], values[:])]
    values[500] = -1
    assert len({*options, ParquetFiles("a", filters=[("id", "in", values)]).options}) == 2


def test_partitions_are_the_folders_within_the_data_set(hive):
    def partitions(paths):
        return ParquetFiles(paths).open(Meter()).schema.names[3:]

    files = [hive / folder / "000000_0" for folder in FOLDERS]
    assert partitions(hive) == partitions(hive / "year=2020/../*/*/0*") == ["year", "lang"]
    assert partitions([hive / "year=2020", hive / "year=2022"]) == partitions(files[:2]) == ["year", "lang"]
    assert partitions(hive / "year=2020") == ["lang"]
    assert partitions(files[0]) == []


def test_a_column_that_is_also_a_partition_keeps_its_stored_type(tmp_path):
    for day in "01", "02":
        write(tmp_path / f"day={day}" / "a.parquet", {"day": [day]})
    assert read(tmp_path, filters=[("day", "=", "02")]) == [{"day": "02"}]
