import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardflow.block import concat
from shardflow.errors import CorruptDataError
from shardflow.meter import Meter
from shardflow.sources.base import ReadOptions
from shardflow.sources.parquet import ParquetFiles, decoder, footers, reading
from shardflow.storage import FileChangedError, StorageError
from tests.support.parquet import blocks_of, ids, read, records_of, units, write, write_shards

CORPUS = sorted(Path(os.environ.get("SHARDFLOW_CORPUS", os.devnull), "parquet").glob("*.parquet"))


@pytest.fixture
def small_steps(monkeypatch):
    """Row groups of some kilobytes count as large, and are streamed."""
    for module in (decoder, reading):
        monkeypatch.setattr(module, "WHOLE_BYTES", 20_000)
    monkeypatch.setattr(decoder, "_STEP_BYTES", 5_000)


@pytest.mark.parametrize("path", CORPUS, ids=lambda path: path.stem)
def test_files_of_other_writers_read_as_pyarrow_reads_them(path, bucket):
    bucket.fs.put_file(path, f"{bucket.url}/file.parquet")
    expected = pq.read_table(path).to_pylist()
    for files in ParquetFiles(path), ParquetFiles(bucket.url, storage_options=bucket.options):
        block = concat(list(blocks_of(files)))
        backwards = pickle.loads(pickle.dumps(block.take(np.arange(len(block))[::-1])))
        assert repr(backwards.records()) == repr(expected[::-1])  # reprs, as NaN equals nothing


@pytest.mark.parametrize("remote", [False, True])
def test_any_spans_give_the_records_at_their_positions(tmp_path, bucket, small_steps, remote):
    sizes = [(300, 7), (0, 1), (5000, 2000), (1, 1), (900, 500)]
    first = 0
    for number, (rows, group_rows) in enumerate(sizes):
        values = np.arange(first, first + rows)
        nested = pa.array([{"a": [value] * (value % 3), "b": str(value)} for value in values.tolist()])
        write(tmp_path / f"{number}.parquet", {"id": values, "nested": nested}, row_group_size=group_rows)
        first += rows
    files = ParquetFiles(bucket.upload(tmp_path) if remote else tmp_path, storage_options=bucket.options)
    source = files.open(Meter())
    assert source.exact and source.bounds[-1] == first
    large = [unit for unit in units(source) if len(unit) > 100]
    span = st.builds(
        lambda unit, start, stop, step: unit[start % len(unit) :][: stop + 1 : step],
        st.sampled_from(units(source)) | st.sampled_from(large),
        st.integers(0, 2000),
        st.integers(0, 2000),
        st.integers(1, 5),
    )

    @settings(max_examples=25, deadline=None, derandomize=True)
    @given(st.lists(span, min_size=1, max_size=8))
    def check(spans):
        blocks = list(source.read(spans, ReadOptions()))
        expected = [position for each in spans for position in each]
        assert all(block.table.schema.equals(source.schema) for block in blocks)
        assert concat(blocks).positions.tolist() == expected
        assert concat(blocks).records() == [{"id": i, "nested": {"a": [i] * (i % 3), "b": str(i)}} for i in expected]

    check()


def test_columns_come_in_the_order_asked_and_only_they_are_fetched(tmp_path, bucket):
    values = np.random.default_rng(0).random((3, 100_000))
    write(tmp_path / "a.parquet", dict(zip("abc", values, strict=True)), row_group_size=25_000, use_dictionary=False)
    meter = Meter()
    files = ParquetFiles(bucket.upload(tmp_path), columns=["c", "a"], storage_options=bucket.options)
    table = concat(list(blocks_of(files, meter))).table
    assert table.equals(pq.read_table(tmp_path, columns=["c", "a"]))
    assert meter.counts["bytes_fetched"] == bucket.proxy.bytes_sent() < 1.02 * values[:2].nbytes


def test_columns_that_the_caller_will_not_look_at_are_left_out(tmp_path):
    files = ParquetFiles(write_shards(tmp_path, 1, 5), filters=[("id", ">", 2)])
    assert concat(list(blocks_of(files, columns=["payload"]))).table.column_names == ["payload"]
    assert read(tmp_path, columns=[]) == [{}] * 5


def test_a_huge_row_group_comes_in_bounded_blocks_and_a_peek_fetches_little_of_it(tmp_path, bucket):
    rows = 7_000_000
    write(tmp_path / "a.parquet", {"id": np.arange(rows)}, row_group_size=rows, use_dictionary=False, compression=None)
    files = ParquetFiles(bucket.upload(tmp_path), storage_options=bucket.options)
    blocks = blocks_of(files, ahead_bytes=16 << 20)
    first = next(blocks)
    assert bucket.proxy.bytes_sent() < 30 << 20
    rest = [first, *blocks]
    assert max(block.nbytes for block in rest) < 10 << 20
    assert np.array_equal(concat(rest).table["id"], np.arange(rows))
    assert bucket.proxy.bytes_sent() < 1.01 * 8 * rows


def test_a_long_value_that_a_dictionary_repeats_comes_in_bounded_blocks(tmp_path):
    repeated = pa.DictionaryArray.from_arrays(np.zeros(400, np.int32), [bytes(1 << 20)])
    write(tmp_path / "a.parquet", {"value": repeated}, store_schema=False, dictionary_pagesize_limit=8 << 20)
    sizes = [(len(block), block.nbytes) for block in blocks_of(ParquetFiles(tmp_path))]
    assert sum(rows for rows, _ in sizes) == 400
    assert max(nbytes for _, nbytes in sizes) < 64 << 20


def test_read_ahead_starts_with_one_row_group_and_stays_within_its_bound(tmp_path, bucket):
    write_shards(tmp_path, 2, 30_000, width=1000, row_group_size=1000)
    files, meter = ParquetFiles(bucket.upload(tmp_path), storage_options=bucket.options), Meter()
    blocks = blocks_of(files, meter, ahead_bytes=5_000_000)
    taken = next(blocks).nbytes
    assert meter.counts["bytes_fetched"] < 1_400_000
    for block in blocks:
        taken += block.nbytes
        assert meter.counts["bytes_fetched"] < taken + 9_000_000


def test_footers_that_are_not_held_are_read_again(tmp_path, monkeypatch):
    monkeypatch.setattr(footers, "_HELD_BYTES", 1)
    assert ids(read(write_shards(tmp_path, 40, 6, row_group_size=2))) == list(range(240))


def test_a_pickled_reader_reads_the_files_as_they_were_seen(tmp_path):
    files = ParquetFiles(write_shards(tmp_path, 2, 3), filters=[("id", "!=", 1)])
    files.open(Meter())
    write(tmp_path / "part-999.parquet", {"id": [6]})
    source = pickle.loads(pickle.dumps(files)).open(Meter())
    assert ids(concat(list(source.read(units(source), ReadOptions()))).records()) == [0, 2, 3, 4, 5]


def test_a_refresh_reads_only_the_footers_of_new_files(tmp_path):
    files, meter = ParquetFiles(write_shards(tmp_path, 3, 4)), Meter()
    before = files.open(Meter())
    assert files.open(meter, refresh=True) is before
    added = write(tmp_path / "part-999.parquet", {"id": [12]})
    after = files.open(meter, refresh=True)
    assert after.bounds[-1] == 13 and after.revision != before.revision
    assert meter.counts["bytes_fetched"] == added.stat().st_size


def test_the_fingerprint_follows_content_and_not_place(tmp_path, bucket):
    def fingerprint(paths):
        source = ParquetFiles(paths, storage_options=bucket.options).open(Meter())
        return source.fingerprint, source.record_bytes

    original = fingerprint(write_shards(tmp_path / "a", 2, 50))
    assert fingerprint(shutil.copytree(tmp_path / "a", tmp_path / "b")) == original
    assert fingerprint(bucket.upload(tmp_path / "a")) == original
    table = pq.read_table(tmp_path / "b/part-001.parquet")
    pq.write_table(table.take([1, 0, *range(2, 50)]), tmp_path / "b/part-001.parquet")
    assert fingerprint(tmp_path / "b") != original


@pytest.mark.parametrize("on_error", ["raise", "skip"])
@pytest.mark.parametrize("rows", [50, 51])
def test_a_file_written_again_mid_epoch_is_an_error(tmp_path, on_error, rows):
    source = ParquetFiles(write_shards(tmp_path, 2, 50), on_error=on_error).open(Meter())
    os.utime(write_shards(tmp_path, 1, rows) / "part-000.parquet", (1, 1))
    with pytest.raises(FileChangedError, match="part-000"):
        list(source.read(units(source), ReadOptions()))


def test_a_missing_column_is_named_with_the_nearest_one(tmp_path):
    with pytest.raises(ValueError, match=r"no column 'paylod' in .*part-000.*Did you mean 'payload'"):
        read(write_shards(tmp_path, 1, 1), columns=["paylod"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"paths": None}, "needs `paths` or `index`"),
        ({"paths": 3}, "not int"),
        ({"columns": "id"}, "list of column names"),
        ({"on_error": "ignore"}, "'raise' or 'skip'"),
        ({"filters": "id > 3"}, "`filters` must be"),
        ({"filters": [("id", "~", 3)]}, "not a valid operator"),
        ({"cache": True}, "local folder"),
        ({"storage_options": "anon"}, "must be a dict"),
    ],
)
def test_bad_arguments_are_refused_at_once(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ParquetFiles(**{"paths": "data", **arguments})


def test_a_file_cut_anywhere_is_an_error_that_names_it(tmp_path):
    path = write_shards(tmp_path, 1, 20) / "part-000.parquet"
    data = path.read_bytes()
    for length in [*range(0, len(data), 37), len(data) - 1]:
        path.write_bytes(data[:length])
        with pytest.raises(CorruptDataError, match=rf"part-000.parquet is not a Parquet file.*offset {length} "):
            read(tmp_path)


def test_a_damaged_footer_gives_records_or_a_corruption_error(tmp_path):
    path = write_shards(tmp_path, 1, 20, row_group_size=10, store_schema=False) / "part-000.parquet"
    data, failures = path.read_bytes(), 0
    for offset in range(len(data) - pq.read_metadata(path).serialized_size - 8, len(data)):
        path.write_bytes(data[:offset] + bytes([data[offset] ^ 0x15]) + data[offset + 1 :])
        try:
            read(tmp_path)
        except ValueError as error:
            assert "part-000.parquet" in str(error)
            failures += 1
    assert failures > 50


def spoil_page(path, group, at=0.5):
    column, data = pq.read_metadata(path).row_group(group).column(1), bytearray(path.read_bytes())
    data[column.data_page_offset + int(at * column.total_compressed_size)] ^= 1
    path.write_bytes(data)


CHECKED = {"write_page_checksum": True, "use_dictionary": False, "compression": None, "width": 100}


def test_a_flipped_bit_is_caught_by_the_page_checksum(tmp_path):
    spoil_page(write_shards(tmp_path, 1, 30, row_group_size=10, **CHECKED) / "part-000.parquet", 1)
    with pytest.raises(CorruptDataError, match=r"row group 1 of .*part-000.parquet, at offset \d+, .*CRC"):
        read(tmp_path)


def test_skipping_counts_each_lost_record_once_over_all_ranks(tmp_path):
    spoil_page(write_shards(tmp_path, 2, 30, row_group_size=10, **CHECKED) / "part-000.parquet", 1)
    (tmp_path / "part-000a.parquet").write_text("not Parquet")
    meter, found = Meter(), []
    for rank in range(3):
        source = ParquetFiles(tmp_path, on_error="skip").open(meter)
        spans = [span for unit in units(source) if (span := unit[(rank - unit.start) % 3 :: 3])]
        found += ids(concat(list(source.read(spans, ReadOptions(meter)))).records())
    assert not source.exact
    assert sorted(found) == [*range(10), *range(20, 60)]
    assert meter.counts["skipped"] == 10 + 1


def test_a_streamed_row_group_is_skipped_from_its_corrupt_page_on(tmp_path, small_steps):
    write_shards(tmp_path, 2, 1000, data_page_size=2000, write_batch_size=10, **CHECKED)
    spoil_page(tmp_path / "part-000.parquet", 0, at=0.51)
    meter = Meter()
    found = ids(records_of(ParquetFiles(tmp_path, on_error="skip"), meter))
    lost = meter.counts["skipped"]
    assert 450 < lost < 600
    assert found == [*range(1000 - lost), *range(1000, 2000)]


@pytest.mark.parametrize("group_rows", [100, 2000])
def test_a_network_fault_is_never_skipped(tmp_path, bucket, small_steps, monkeypatch, group_rows):
    monkeypatch.setenv("SHARDFLOW_RETRY_SECONDS", "0.2")
    url = bucket.upload(write_shards(tmp_path, 1, 2000, width=100, row_group_size=group_rows))
    source = ParquetFiles(url, storage_options=bucket.options, on_error="skip").open(Meter())
    bucket.proxy.fail(503, times=None)
    with pytest.raises(StorageError, match="part-000"):
        list(source.read(units(source), ReadOptions()))


def test_markers_and_files_without_rows_are_passed_over(tmp_path):
    write_shards(tmp_path, 2, 2)
    write(tmp_path / "empty.parquet", {"id": pa.array([], pa.string())})
    for name in "_SUCCESS", ".part-000.parquet.crc", "README.md", "_temporary/0/part-9.parquet":
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("")
    assert ids(read(tmp_path)) == [0, 1, 2, 3]
    empty = ParquetFiles(tmp_path / "empty.parquet").open(Meter())
    assert empty.bounds.tolist() == [0] and empty.schema.names == ["id"]
