import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardflow as sf
from tests.support.chains import make_rows, write_rows
from tests.support.ranks import run_ranks


def test_ranks_write_a_sort_that_reads_back_in_order(tmp_path):
    rows = make_rows(90)
    source = write_rows(tmp_path / "in", rows, [30])
    dp = sf.read_parquet(source).sharding_filter().map(dict).global_sort("key")
    run_ranks(3, lambda: dp.write_parquet(tmp_path / "out", num_workers=1))
    assert pq.read_table(tmp_path / "out").to_pylist() == sorted(rows, key=lambda row: row["key"])


def test_a_chain_cannot_overwrite_what_it_reads(tmp_path):
    source = write_rows(tmp_path, make_rows(9), [])
    for dp in sf.read_parquet(source), sf.read_parquet(source).mux(sf.IterableWrapper(make_rows(9))):
        with pytest.raises(ValueError, match="would remove the input"):
            dp.header(1).write_parquet(source, overwrite=True)
    assert list(sf.read_parquet(source)) == make_rows(9)


def test_a_given_schema_is_used_and_batches_are_refused(tmp_path):
    dp, schema = sf.IterableWrapper([{"x": 1}]), pa.schema({"x": pa.int8()})
    assert pq.read_schema(*dp.write_parquet(tmp_path / "a", schema=schema)) == schema
    with pytest.raises(ValueError, match="records, not batches"):
        dp.batch(1).write_parquet(tmp_path / "b")
