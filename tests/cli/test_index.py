import json

import shardflow as sf


def test_an_index_of_parquet_files_reads_the_same_records(parquet, table, result_of):
    result = result_of("index", parquet, "--output", "index")
    assert (result["format"], result["shards"], result["records"]) == ("parquet", 3, 600)
    assert list(sf.read_parquet(index="index")) == table.to_pylist()


def test_an_index_on_a_store_gives_tars_a_length(tmp_path, tars, bucket, shardflow):
    (tmp_path / "s3.json").write_text(json.dumps(bucket.options))
    index = f"{bucket.url}/index"
    ran = shardflow("index", bucket.upload(tars), "-o", index, "--storage-options", "s3.json")
    assert "120 records in 3 shards" in ran.out and f"sf.read_webdataset(index={index!r})" in ran.out
    assert len(sf.read_webdataset(index=index, storage_options=bucket.options)) == 120


def test_the_format_is_found_beside_metadata_and_with_no_extension(parquet, tars, result_of, error_of):
    (parquet / "0.parquet").rename(tars / "0.parquet")
    assert result_of("index", tars, "-o", "a")["records"] == 120
    assert result_of("index", (parquet / "1.parquet").rename("hive"), "-o", "b")["records"] == 200
    assert "--format" in error_of("index", (tars / "0.tar").rename("shard"), "-o", "c")
    assert result_of("index", "shard", "-o", "c", "--format", "webdataset")["records"] == 40


def test_a_damaged_shard_is_named_and_no_index_is_written(tmp_path, tars, error_of):
    (tars / "1.tar").write_bytes((tars / "1.tar").read_bytes()[:3000])
    assert "1.tar" in error_of("index", tars, "-o", "index")
    assert not (tmp_path / "index").exists()


def test_another_file_is_never_overwritten(parquet, error_of):
    assert "is not an index" in error_of("index", parquet, "-o", parquet / "0.parquet")
