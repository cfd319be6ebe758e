"""Filter Parquet files and add a column, all in Arrow, and write the result as new shards."""

import tempfile

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

import shardflow as sf


def add_length(batch: pa.RecordBatch) -> pa.RecordBatch:
    return batch.append_column("length", pc.utf8_length(batch["text"]))


with tempfile.TemporaryDirectory() as folder:
    texts = pa.table({"language": ["en", "fr", "en"], "text": ["a shard", "un éclat", "flow"]})
    pq.write_table(texts, f"{folder}/texts.parquet")

    english = sf.read_parquet(f"{folder}/texts.parquet", columns=["text"], filters=[("language", "=", "en")])
    english.map_batches(add_length, 1024, format="arrow").write_parquet(f"{folder}/english")
    print(list(sf.read_parquet(f"{folder}/english")))
