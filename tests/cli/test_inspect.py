import datetime
import math
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from shardflow.cli.histogram import ROWS, Histogram


def test_it_gives_the_schema_counts_sizes_and_histogram_of_parquet(parquet, result_of):
    result = result_of("inspect", parquet, "--histogram", "group")
    assert result["schema"] == {"id": "int64", "group": "string", "score": "int64"}
    assert result["records"] == 600 and result["damaged"] == []
    files = sorted(parquet.iterdir())
    assert result["shards"] == [{"url": str(file), "records": 200, "bytes": file.stat().st_size} for file in files]
    assert result["histogram"]["rows"] == [{"value": value, "count": 200} for value in "abc"]
    assert result_of("inspect", parquet, "--histogram", "group", "--quick") == result


def test_it_gives_the_fields_of_tars_and_a_histogram_inside_json(tars, result_of, shardflow):
    result = result_of("inspect", tars, "--histogram", "json.id")
    assert list(result["fields"]) == ["bin", "cls", "json"]
    assert result["fields"]["cls"] == {"samples": 120, "bytes": 120}
    assert result["histogram"]["rows"] == [{"start": n, "stop": n + 8, "count": 8} for n in range(0, 120, 8)]
    assert shardflow("inspect", tars).out.startswith("120 records in 3 WebDataset shards")


def test_every_damaged_shard_is_named_and_the_status_is_1(parquet, tars, result_of):
    (tars / "1.tar").write_bytes((tars / "1.tar").read_bytes()[:10240])
    assert [shard["url"] for shard in result_of("inspect", tars, status=1)["damaged"]] == [str(tars / "1.tar")]

    cut, flipped = parquet / "0.parquet", parquet / "2.parquet"
    cut.write_bytes(cut.read_bytes()[:-20])
    data = bytearray(flipped.read_bytes())
    data[100] ^= 1
    flipped.write_bytes(data)
    assert [shard["url"] for shard in result_of("inspect", parquet, status=1)["damaged"]] == [str(cut), str(flipped)]
    assert [shard["url"] for shard in result_of("inspect", parquet, "--quick", status=1)["damaged"]] == [str(cut)]


def test_hive_partitions_are_columns(table, result_of):
    pq.write_to_dataset(table, "hive", ["group"])
    rows = result_of("inspect", "hive", "--histogram", "group")["histogram"]["rows"]
    assert rows == [{"value": value, "count": 200} for value in "abc"]


def test_names_and_values_are_never_markup(shardflow):
    pq.write_table(pa.table({"[/b]": ["[red]x", ":smile:", "\x1b[2J", None]}), "[a].parquet")
    ran = shardflow("inspect", "[a].parquet", "--histogram", "[/b]")
    assert all(text in ran.out for text in ("values of [/b]", "[red]x", ":smile:", r"\x1b[2J", "(missing)"))


def test_an_unknown_column_is_refused_with_the_known_ones(parquet, error_of):
    assert "id, group, score" in error_of("inspect", parquet, "--histogram", "scroe")


def histogram_of(parts, kind=None):
    histogram = Histogram("x")
    for part in parts:
        histogram.add(pa.array(part, kind))
    return histogram.result()


@pytest.mark.parametrize(
    ("kind", "numbers"),
    [
        (pa.int8(), st.integers(-128, 127)),
        (pa.int64(), st.integers(-(2**63), 2**63 - 1)),
        (pa.uint64(), st.integers(0, 2**64 - 1)),
        (pa.float32(), st.floats(width=32)),
        (pa.float64(), st.floats()),
    ],
)
@settings(max_examples=40, deadline=None, derandomize=True, phases=[Phase.generate])
@given(data=st.data())
def test_a_histogram_counts_exactly_however_its_values_arrive(kind, numbers, data):
    parts = data.draw(st.lists(st.lists(numbers | st.none(), min_size=10, max_size=25), max_size=4))
    result, values = histogram_of(parts, kind), [value for part in parts for value in part if value is not None]
    finite = list(filter(math.isfinite, values))
    assert result["nulls"] == sum(map(len, parts)) - len(values) and result["not_finite"] == len(values) - len(finite)
    assert len(result["rows"]) <= ROWS and sum(row["count"] for row in result["rows"]) == len(finite)
    for row in result["rows"]:
        inside = [x for x in finite if (x == row["value"] if "value" in row else row["start"] <= x < row["stop"])]
        assert row["count"] == len(inside)


def test_text_lists_and_times_have_histograms():
    words = [f"word {number**2 % 41}" for number in range(100)]
    commonest = histogram_of([words])["rows"]
    assert len(commonest) == ROWS and all(Counter(words)[row["value"]] == row["count"] for row in commonest)
    lengths = histogram_of([[[1], [1, 2], [3, 4]]])
    assert lengths["kind"] == "lengths" and [row["count"] for row in lengths["rows"]] == [1, 2]
    days = histogram_of([[datetime.date(1970, 1, day) for day in range(1, 21)]])
    assert days["rows"][0] == {"start": "1970-01-01", "stop": "1970-01-03", "count": 2}
    with pytest.raises(ValueError, match="struct"):
        histogram_of([[{"a": 1}]])
