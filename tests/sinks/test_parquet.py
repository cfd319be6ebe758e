import datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from shardflow.block import Columns, Objects
from shardflow.distributed.peers import Peers
from shardflow.sinks import write_parquet
from tests.support.parquet import read
from tests.support.ranks import run_ranks

NOON = datetime.datetime(2020, 1, 1, 12)
# One block; a block for each record; and a file for each record.
LAYOUTS = [(100, 1 << 20), (1, 1 << 20), (1, 1)]


def write(folder, records, block_size=100, max_file_bytes=1 << 20, **options):
    blocks = [Objects(records[start : start + block_size]) for start in range(0, len(records), block_size)]
    return write_parquet(blocks, folder, Peers.alone(), max_file_bytes=max_file_bytes, **options)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([None, None, "é"], None),
        ([1, 2.5, None], None),
        ([1, 2**64 - 1], None),
        ([[], None, [None], [1, 2]], None),
        ([Decimal("1.5"), Decimal("100.25")], None),
        (
            [NOON.replace(tzinfo=datetime.UTC), NOON.replace(tzinfo=datetime.timezone(datetime.timedelta(hours=2)))],
            None,
        ),
        ([{"a": 1}, None, {"b": [b"x"]}], [{"a": 1, "b": None}, None, {"a": None, "b": [b"x"]}]),
        ([(1, 2), np.array([3], np.int8), torch.tensor([4, 5])], [[1, 2], [3], [4, 5]]),
        ([np.eye(2, dtype=np.float32), np.zeros((1, 0), np.float32)], [[[1, 0], [0, 1]], [[]]]),
        ([np.int8(1), 300, torch.tensor(7)], [1, 300, 7]),
        ([np.float32(0.5), 0.1], [0.5, 0.1]),
    ],
    ids=lambda value: f"{value!s:.30}",
)
def test_python_values_read_back_equal_wherever_blocks_and_files_end(tmp_path, layout, values, expected):
    urls = write(tmp_path, [{"x": value} for value in values], *layout)
    assert pq.read_table(tmp_path)["x"].to_pylist() == (expected or values)
    assert len({pq.read_schema(url) for url in urls}) == 1
    assert sorted(map(str, tmp_path.rglob("*"))) == urls


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "values",
    [
        ["a", b"a"],
        [1.5, True],
        [2**53 + 1, 0.5],
        [-1, 2**63],
        [2**64],
        [NOON.date(), NOON],
        [NOON, 5],
        [NOON, NOON.replace(tzinfo=datetime.UTC)],
        [[1], ["1"]],
        [{1: "a"}],
        [{1, 2}],
        [object()],
    ],
    ids=lambda value: f"{value!s:.12}",
)
def test_values_that_would_change_are_refused_and_nothing_is_left(tmp_path, layout, values):
    with pytest.raises((TypeError, ValueError), match="column 'x'"):
        write(tmp_path, [{"x": value} for value in values], *layout)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_key_that_first_appears_late_is_kept(tmp_path, layout):
    write(tmp_path, [{"a": 1}, {"a": 2, "b": "x"}, {"b": "y"}], *layout)
    assert pq.read_table(tmp_path).to_pylist() == [{"a": 1, "b": None}, {"a": 2, "b": "x"}, {"a": None, "b": "y"}]


def test_a_given_schema_is_used_but_never_at_the_cost_of_a_value(tmp_path):
    schema = pa.schema({"n": pa.int8(), "tags": pa.map_(pa.string(), pa.int64()), "meta": pa.struct({"a": pa.int8()})})
    write(tmp_path / "a", [{"n": 1, "tags": [("k", 2)]}], schema=schema)
    assert pq.read_schema(tmp_path / "a/part-00000.parquet") == schema
    for record in {"n": 1.5}, {"n": 300}, {"other": 1}, {"meta": {"a": 1, "b": 2}}:
        with pytest.raises(ValueError, match=r"does not fit|`schema` lacks"):
            write(tmp_path / "b", [record], schema=schema)


def test_records_that_are_not_dicts_are_refused(tmp_path):
    with pytest.raises(TypeError, match="must be dicts"):
        write(tmp_path, [1, 2])


def test_columns_keep_their_types_and_files_their_size_limit(tmp_path):
    rng = np.random.default_rng(0)
    table = pa.table({
        "id": pa.array(range(50_000), pa.uint32()),
        "score": rng.random(50_000),
        "kind": pa.array(rng.choice(["a", "b"], 50_000)).dictionary_encode(),
    })  # fmt: skip
    urls = write_parquet([Columns(table)], tmp_path, Peers.alone(), max_file_bytes=100_000)
    assert pq.read_table(urls).combine_chunks().cast(table.schema).to_pylist() == table.to_pylist()
    assert pq.read_schema(urls[0]) == table.schema
    assert all(40_000 < path.stat().st_size <= 100_000 for path in sorted(tmp_path.iterdir())[:-1])


def test_no_records_make_an_empty_data_set(tmp_path):
    write(tmp_path, [])
    assert read(tmp_path) == pq.read_table(tmp_path).to_pylist() == []


@pytest.mark.parametrize("remote", [False, True])
def test_ranks_agree_on_one_schema_and_files_follow_rank_order(tmp_path, bucket, remote):
    url, options = f"{bucket.url}/out" if remote else str(tmp_path), bucket.options
    shares = [[{"id": i, "x": None} for i in range(12)], [], [{"id": 12, "x": 0.5}]]

    def job():
        peers = Peers.connect()
        blocks = [Objects(shares[peers.rank])]
        return write_parquet(blocks, url, peers, max_file_bytes=1, storage_options=options)

    urls = [url for urls in run_ranks(3, job) for url in urls]
    assert urls == [f"{url}/part-{number:05}.parquet" for number in range(13)]
    table = pq.read_table(url.removeprefix("s3://"), filesystem=bucket.fs if remote else None)
    assert table.to_pylist() == shares[0] + shares[2]
    assert not remote or len(bucket.fs.find(url)) == 13
