"""Every benchmark: the work, who does it, and the ratios that shardflow is held to."""

from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from benchmarks.data import RECORD_BYTES
from benchmarks.spec import Entry, Results, Row, Target

_SOME_COLUMNS = ["id", "label", "dense0", "dense1", "dense2", "cat3", "cat4", "cat20"]
_AWKWARD_KEYS = ["equal", "skewed", "presorted", "null", "string"]
_CONVERTED = "reads its own format; converting is not timed"


def ours(name: str, function: str, ranks: int = 1, data: str | None = None, **options: Any) -> Entry:
    return Entry(name, f"with_shardflow.{function}", options, ranks, data)


def with_and_without_workers(function: str) -> list[Entry]:
    return [ours("shardflow", function, workers=0), ours("shardflow, 2 workers", function, workers=2)]


def peer(name: str, contender: str, **settings: Any) -> Entry:
    return Entry(name, contender, **{"environment": "peers", **settings})


def ray(function: str) -> Entry:
    return peer("Ray Data", f"with_ray.{function}", slow=True, needs_namespace=True)


def torchdata(function: str, **settings: Any) -> Entry:
    return peer("torchdata 0.9", f"with_torchdata.{function}", environment="torchdata-0.9", slow=True, **settings)


def faster_than(name: str, must: float, aim: float | None = None) -> Target:
    """Our best setting against a peer."""

    def figure(results: Results) -> float:
        best = min((result.seconds for result in results.values() if result.entry.is_ours), default=None)
        return results[name].seconds / (best or results["shardflow"].seconds)

    return Target(f"speed against {name}", figure, must, aim)


def at_most(limit: float, label: str, name: str, base: str, figure: str = "seconds", per: float = 1) -> Target:
    return Target(label, lambda r: r[name].median(figure) / r[base].median(figure) / per, limit, ceiling=True)


def _bytes_fetched(name: str) -> Target:
    def figure(results: Results) -> float:
        footers = map(pq.read_metadata, results[name].files)
        groups = [footer.row_group(group) for footer in footers for group in range(footer.num_row_groups)]
        chunks = [group.column(column) for group in groups for column in range(group.num_columns)]
        asked = sum(chunk.total_compressed_size for chunk in chunks if chunk.path_in_schema in _SOME_COLUMNS)
        return results[name].median("bytes_fetched") / asked

    return Target(f"bytes fetched against the columns' size, {name}", figure, 1.1, ceiling=True)


def _round_trips(name: str) -> Target:
    label = f"round trips in sequence, {name}"
    return Target(label, lambda results: results[name].median("round_trips"), 9, ceiling=True, unit="")


def _memory_over_limit(results: Results) -> float:
    result = results["spilling"]
    limits = sum(pq.read_metadata(file).num_rows for file in result.files) * RECORD_BYTES / 10
    return (result.peak_bytes - result.idle_bytes) / limits


def _memory_growth(results: Results) -> float:
    return results["ten times the data"].peak_bytes / results["the data"].peak_bytes


def _padding(results: Results) -> float:
    ranks = results["shardflow"].observed
    tokens = sum(rank["tokens"].sum() for rank in ranks)
    return 100 * (sum(rank["rows"] @ rank["longest"] for rank in ranks) - tokens) / tokens


def _imbalance(results: Results) -> float:
    longest = np.stack([rank["longest"] for rank in results["shardflow"].observed])
    return 100 * float(np.median(1 - longest.min(0) / longest.max(0)))


_SPEED = [
    Row(
        "S1",
        "Sort 10 M records of 100 bytes, into Arrow batches of 4096",
        "records",
        "sorted_records",
        [
            replace(ours("shardflow", "sort_records", ranks=2), note="2 ranks"),
            peer("Polars", "with_polars.sort_records"),
            peer("DuckDB", "with_duckdb.sort_records"),
            Entry("pyarrow", "with_pyarrow.sort_records"),
            peer("Daft", "with_daft.sort_records"),
            ray("sort_records"),
            peer("HF datasets", "with_datasets.sort_records", slow=True, shards=2),
        ],
        [faster_than("Polars", 1, 2), faster_than("DuckDB", 1.3), faster_than("Daft", 5), faster_than("Ray Data", 5)],
    ),
    Row(
        "S2",
        "`sample_sort` of 10 M float32 on each of 2 ranks",
        None,
        "sequence",
        [
            ours("shardflow", "sort_tensor", ranks=2),
            Entry("torch.sort", "with_torch.sort_one_piece", compared=False, note="one rank's piece only"),
            Entry("numpy.sort", "with_torch.sort_both_pieces", note="both pieces, in one process"),
        ],
        [faster_than("torch.sort", 4, 6)],
    ),
    Row(
        "S3",
        "Shuffle 4 M rows of 41 columns, into tensor batches of 1024",
        "clicks",
        "columns",
        [
            *with_and_without_workers("shuffle_clicks"),
            Entry("a pyarrow loop", "with_pyarrow.shuffle_clicks", note="mixes within a row group"),
            Entry("a tuned NumPy loop", "with_pyarrow.shuffle_clicks_as_arrays", note="mixes within a row group"),
            peer("Daft", "with_daft.read_clicks", slow=True, note="does not shuffle"),
            ray("shuffle_clicks"),
            peer("HF datasets", "with_datasets.shuffle_clicks", slow=True, shards=1, note="streaming"),
            peer("LitData", "with_litdata.shuffle_clicks", slow=True, shards=1),
        ],
        [
            faster_than("a pyarrow loop", 2.5, 4),
            at_most(1.3, "time with 2 workers against none", "shardflow, 2 workers", "shardflow"),
        ],
    ),
    Row(
        "S4",
        "Sort 400 k documents by length, into padded batches of 64",
        "tokens",
        "padded_documents",
        [
            ours("shardflow", "sort_documents"),
            Entry("a pyarrow loop", "with_pyarrow.sort_documents", note="with `pad_sequence`"),
            peer("HF datasets", "with_datasets.sort_documents", slow=True),
        ],
        [faster_than("a pyarrow loop", 3, 5)],
    ),
    Row(
        "S5",
        "Read 100 k small tar samples and decode class and JSON, in batches of 256",
        "small",
        "labelled_samples",
        [
            *with_and_without_workers("decode_samples"),
            Entry("webdataset", "with_webdataset.decode_samples"),
            peer("SPDL", "with_spdl.decode_samples"),
            peer("LitData", "with_litdata.decode_samples", note=_CONVERTED),
            torchdata("decode_samples", shards=4),
        ],
        [faster_than("webdataset", 10, 20)],
    ),
    Row(
        "S6",
        "Decode 4 k JPEGs, crop and resize to 224, in uint8 batches of 64",
        "images",
        "pixels",
        [
            *with_and_without_workers("decode_images"),
            Entry("webdataset", "with_webdataset.decode_images", note="with Pillow"),
            peer("SPDL", "with_spdl.decode_images", slow=True, note="with Pillow"),
            peer("LitData", "with_litdata.decode_images", slow=True, note=f"with Pillow; {_CONVERTED}"),
        ],
        [faster_than("webdataset", 1.7, 2.5)],
    ),
    Row(
        "S7",
        "Shuffle, shard, map, filter and batch 1 M Python integers",
        None,
        "numbers",
        [
            *with_and_without_workers("python_chain"),
            Entry("torch's pipes", "with_torch.python_chain"),
            torchdata("python_chain", shards=4),
        ],
        [faster_than("torch's pipes", 15, 30)],
    ),
    Row(
        "S8",
        "Read 4 M rows of 41 columns from an object store",
        "clicks",
        "columns",
        [
            ours("shardflow", "read_clicks"),
            Entry("pyarrow.dataset", "with_pyarrow.scan_store", note="over s3fs"),
            Entry("ParquetFile", "with_pyarrow.read_store", slow=True, note="over `fs.open`"),
        ],
        [faster_than("pyarrow.dataset", 2, 3)],
        remote=True,
    ),
    Row(
        "S9",
        "Read 4 k JPEGs from an object store, undecoded, with no workers",
        "images",
        "encoded_images",
        [ours("shardflow", "read_images"), Entry("webdataset", "with_webdataset.read_store", note="over `fs.open`")],
        [faster_than("webdataset", 5, 8)],
        remote=True,
    ),
    Row(
        "S10",
        "`all_reduce` of 32 scalars on 2 ranks, 100 times",
        None,
        "sequence",
        [
            ours("shardflow", "reduce_scalars", ranks=2),
            Entry("one collective a scalar", "with_torch.reduce_each", ranks=2),
            Entry("one packed collective", "with_torch.reduce_packed", ranks=2),
        ],
        [faster_than("one collective a scalar", 5, 10)],
    ),
]

_COSTS = [
    Row(
        "C1",
        "Bytes that 4 ranks fetch for 8 of 41 columns",
        "clicks",
        "columns",
        [
            ours("shuffled", "shuffle_clicks", ranks=4, columns=_SOME_COLUMNS),
            ours("sorted", "sort_records", ranks=4, columns=_SOME_COLUMNS, key="dense0"),
        ],
        [_bytes_fetched("shuffled"), _bytes_fetched("sorted")],
        remote=True,
        timed=False,
    ),
    Row(
        "C2",
        "Memory of a shuffled epoch as the data grows",
        "clicks",
        None,
        [ours("the data", "shuffle_copies", copies=1), ours("ten times the data", "shuffle_copies", copies=10)],
        [Target("peak memory at ten times the data", _memory_growth, 1.2, ceiling=True)],
        timed=False,
    ),
    Row(
        "C3",
        "Sort of ten times `memory_limit`, on 2 ranks",
        "records",
        "sorted_records",
        [ours("in memory", "sort_records", ranks=2), ours("spilling", "sort_spilling", ranks=2)],
        [
            Target("peak memory above idle, against the limit", _memory_over_limit, 1.5, ceiling=True),
            at_most(3, "time against the sort in memory", "spilling", "in memory"),
        ],
    ),
    Row(
        "C4",
        "Sort time as the data grows, and 4 M records by awkward keys, on 2 ranks",
        "keys",
        "payloads",
        [
            *(ours(f"{key} keys", "sort_records", 2, key=key, columns=[key, "id", "payload"]) for key in _AWKWARD_KEYS),
            ours("uniform keys", "sort_records", 2, columns=["key", "id", "payload"]),
            replace(ours("1 M records", "sort_records", 2, "records-tenth"), compared=False),
            replace(ours("10 M records", "sort_records", 2, "records"), compared=False),
        ],
        [
            at_most(1.3, "time a record at ten times the data", "10 M records", "1 M records", per=10),
            *(
                at_most(2, f"time with {key} keys against uniform", f"{key} keys", "uniform keys")
                for key in _AWKWARD_KEYS
            ),
        ],
    ),
    Row(
        "C5",
        "First batch after resuming at 90% of an epoch, from an object store",
        "clicks",
        None,
        [
            ours("fresh", "first_batch", at=0, sort=False),
            ours("resumed", "first_batch", at=0.9, sort=False),
            ours("fresh, cached sort", "first_batch", at=0, sort=True),
            ours("resumed, cached sort", "first_batch", at=0.9, sort=True),
        ],
        [
            at_most(2, "time against a fresh start", "resumed", "fresh"),
            at_most(2, "bytes against a fresh start", "resumed", "fresh", "bytes_fetched"),
            at_most(2, "time against a fresh start, cached sort", "resumed, cached sort", "fresh, cached sort"),
        ],
        remote=True,
    ),
    Row(
        "C6",
        "Padding of `global_sort` and `batch_by_tokens(16384)` on 2 ranks",
        "tokens",
        "padding",
        [ours("shardflow", "batch_by_tokens", ranks=2)],
        [
            Target("padding, of all tokens", _padding, 1, ceiling=True, unit="%"),
            Target("gap between the ranks' longest rows, median step", _imbalance, 2, ceiling=True, unit="%"),
        ],
        timed=False,
    ),
    Row(
        "C7",
        "First batch from 1,000 shards in an object store, with an index",
        "many-shards",
        None,
        [
            ours("in order", "first_batch_by_index", shuffle=False),
            ours("shuffled", "first_batch_by_index", shuffle=True),
        ],
        [_round_trips("in order"), _round_trips("shuffled")],
        remote=True,
        timed=False,
    ),
]

ROWS = {row.code: row for row in _SPEED + _COSTS}
