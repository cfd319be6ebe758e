"""`sort_records` on one rank and on real ranks, in memory and spilled, against plain lists."""

import io
import os
import resource
import signal
import tarfile
from collections import namedtuple
from operator import itemgetter
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from shardflow.block import Batches, Columns, Objects, concat
from shardflow.distributed.peers import Peers
from shardflow.errors import PeerError
from shardflow.meter import Meter
from shardflow.sort import SortOptions
from shardflow.sources.base import ReadOptions
from shardflow.sources.webdataset import WebDatasetFiles
from tests.sort.oracle import (
    blocks_in,
    blocks_of,
    by_share,
    dealt,
    records_in,
    sort_alone,
    sort_blocks,
    sort_on_this_rank,
)
from tests.support.ranks import run_ranks

SPILLED = 1 << 18
Point = namedtuple("Point", "x y")


def table_of(rows, keys=1000, seed=0):
    rng = np.random.default_rng(seed)
    return pa.table({
        "key": rng.integers(0, keys, rows),
        "id": np.arange(rows),
        "text": pa.array([str(i) * (i % 20) for i in range(rows)], pa.string()),
        "tokens": pa.array([[i] * (i % 7) for i in range(rows)], pa.list_(pa.int32())),
    })  # fmt: skip


def on_ranks(ranks, make_blocks, errors="raise", **arguments):
    results = run_ranks(ranks, sort_on_this_rank, make_blocks, arguments, errors=errors)
    return by_share(results) if errors == "raise" else results


def open_files(folder):
    links = [Path("/proc/self/fd", name) for name in os.listdir("/proc/self/fd")]
    return [link for link in links if link.exists() and str(link.readlink()).startswith(str(folder))]


@pytest.mark.parametrize("layout", ["contiguous", "interleaved"])
@pytest.mark.parametrize("memory_limit", [None, SPILLED])
@pytest.mark.parametrize(
    ("ranks", "shares", "rows"), [(1, 1, 9000), (1, 3, 100), (2, 2, 9000), (2, 5, 3001), (4, 4, 12001), (4, 2, 999)]
)
def test_shares_are_a_stable_sort_cut_by_the_layout(ranks, shares, rows, layout, memory_limit):
    table = table_of(rows)
    result = on_ranks(
        ranks, lambda *me: blocks_of(table, *me), key="key", shares=shares, layout=layout, memory_limit=memory_limit
    )
    assert result == dealt(sorted(table.to_pylist(), key=lambda record: record["key"]), shares, layout)


@pytest.mark.parametrize("rows", [0, 1, 3])
def test_fewer_records_than_ranks(rows):
    result = on_ranks(4, lambda rank, _: blocks_of(list(range(rows))) * (rank == 2), descending=True)
    assert result == dealt(list(range(rows))[::-1], 4)


def test_ranks_with_sorted_input_take_turns_at_the_rank_they_all_send_to():
    def make_blocks(rank, size):  # every block of every rank is for one bucket's owner
        return blocks_of(pa.table({"key": np.arange(40_000), "pad": [b"x" * 40] * 40_000}), rank, size, rows=250)

    result = on_ranks(4, make_blocks, key="key", memory_limit=SPILLED)
    assert [[record["key"] for record in share] for share in result] == dealt(list(range(40_000)), 4)


@pytest.mark.parametrize("memory_limit", [None, 1])
def test_records_that_share_a_position_keep_their_arrival_order(memory_limit):
    def make_blocks(rank, _):
        return [Objects([(rank, i) for i in range(n, n + 500)], np.full(500, 1 - rank)) for n in range(0, 4000, 500)]

    result = on_ranks(2, make_blocks, key=lambda _: 0, memory_limit=memory_limit)
    assert result == [[(1, i) for i in range(4000)], [(0, i) for i in range(4000)]]


def test_ranks_may_hold_different_kinds_of_block_and_key():
    def make_blocks(rank, _):
        positions = np.array([0, 1]) + 2 * rank
        return [
            Columns(pa.table({"k": pa.array([5, 1], pa.int8())}), positions),
            Columns(pa.table({"k": [1.0, None], "more": ["a", "b"]}), positions),
            Objects([{"k": 2**80}, {"k": True, "t": (1,)}], positions),
            Columns(pa.table({"k": pa.array([2**63, 0], pa.uint64())}), positions),
        ][rank : rank + 1]

    expected = [{"k": 0}, {"k": 1}, {"k": 1.0, "more": "a"}, {"k": True, "t": (1,)}, {"k": 5}, {"k": 2**63}]
    assert repr(on_ranks(4, make_blocks, key="k")) == repr(
        dealt([*expected, {"k": 2**80}, {"k": None, "more": "b"}], 4)
    )


def test_python_records_come_out_unchanged_and_cannot_be_changed_for_the_next_epoch():
    records = [1, 1.0, True, (1,), [1], Point(1, 2), {"a": [1]}, None, b"1", "1", np.int8(1), torch.ones(2), 2**70]
    result = sort_blocks(blocks_of(records), key=lambda _: 0)
    first = records_in(result)
    assert repr(first) == repr(records)
    first[4].append(2), first[6]["a"].clear(), first[11].zero_()
    assert repr(records_in(result)) == repr(records)


def test_a_key_function_that_changes_its_record_does_not_change_the_result():
    assert sort_alone([{"k": 2}, {"k": 1}], key=lambda record: record.pop("k")) == [{"k": 1}, {"k": 2}]


def test_batches_stay_columns():
    batches = Batches(Columns(table_of(9)), np.array([0, 4, 4, 7, 9]), positions=np.arange(4))
    (block,) = blocks_in(sort_blocks([batches], key=len))
    assert block.members.table.schema == table_of(9).schema
    assert repr(block.records()) == repr(sorted(batches.records(), key=len))


@pytest.mark.parametrize("key", ["__key__", "cls", lambda sample: sample["cls"]])
@pytest.mark.parametrize("memory_limit", [None, 1])
def test_tar_samples_stay_samples(tmp_path, key, memory_limit):
    with tarfile.open(tmp_path / "shard.tar", "w") as tar:
        for i in range(300):
            for field, data in [("cls", b"%d" % (i % 13)), ("bin", bytes(i))][: 1 + i % 2]:
                member = tarfile.TarInfo(f"{i * 7 % 300}.{field}")
                member.size = len(data)
                tar.addfile(member, io.BytesIO(data))
    source = WebDatasetFiles(str(tmp_path / "shard.tar")).open(Meter())
    blocks = list(source.read(map(range, source.bounds[:-1], source.bounds[1:], strict=True), ReadOptions()))
    result = concat(blocks_in(sort_blocks(blocks, key=key, memory_limit=memory_limit)))
    assert type(result) is type(blocks[0])
    assert result.records() == sorted(concat(blocks).records(), key=key if callable(key) else itemgetter(key))


def odd_columns(rows):
    words = pa.array([None if i % 11 == 0 else f"a rather long word {i % 300}" for i in range(rows)])
    numbers = pa.array(np.arange(2 * rows), pa.int16())
    return pa.table({
        "key": np.random.default_rng(0).permutation(rows),
        "dictionary": words.dictionary_encode(),
        "view": words.cast(pa.string_view()),
        "views": pa.array([[word, word] for word in words.to_pylist()], pa.list_(pa.string_view())),
        "struct": pa.StructArray.from_arrays([words, numbers[:rows]], ["a", "b"], mask=words.is_null()),
        "fixed": pa.FixedSizeListArray.from_arrays(numbers, 2),
        "lists": pa.array([None if i % 5 == 0 else [i] * (i % 3) for i in range(rows)], pa.large_list(pa.int16())),
        "holes": pa.array([[None, i] for i in range(rows)], pa.list_(pa.float32())),
        "equal": [b"%04d" % i for i in range(rows)],
        "map": pa.array([[("k", i)] for i in range(rows)], pa.map_(pa.string(), pa.int32())),
        "uuid": pa.array([i.to_bytes(16) for i in range(rows)], pa.uuid()),
        "flag": [i % 3 == 0 for i in range(rows)],
        "nothing": pa.nulls(rows),
    }).replace_schema_metadata({"origin": "test"})  # fmt: skip


@pytest.mark.parametrize("memory_limit", [None, SPILLED])
@pytest.mark.parametrize("names", [None, ["key", "struct", "fixed", "lists", "holes", "equal", "map", "dictionary"]])
def test_columns_keep_their_types_and_values(memory_limit, names):
    def work():
        peers, table = Peers.connect(), odd_columns(6000)
        table = table.select(names or table.column_names)
        result = sort_blocks(blocks_of(table, peers.rank, 2), peers, key="key", memory_limit=memory_limit)
        mine = concat(blocks_in(result, peers.rank)).table
        mine.validate(full=True)
        assert mine.schema.equals(table.schema, check_metadata=True)
        assert mine.to_pylist() == dealt(sorted(table.to_pylist(), key=lambda r: r["key"]), 2)[peers.rank]

    run_ranks(2, work)


def test_more_values_than_a_dictionary_index_can_number():
    kind = pa.dictionary(pa.int8(), pa.string())
    chunks = [pa.array([f"{i:02d}/{part}" for i in range(100)], kind) for part in range(4)]
    table = pa.table({"k": pa.chunked_array(chunks)})
    assert sort_alone(table, key="k") == sorted(table.to_pylist(), key=lambda record: record["k"])


@pytest.mark.skipif("SHARDFLOW_CORPUS" not in os.environ, reason="needs SHARDFLOW_CORPUS")
def test_files_from_other_writers_survive_a_spilled_sort():
    for path in sorted(Path(os.environ["SHARDFLOW_CORPUS"], "parquet").glob("*.parquet")):
        table = pq.read_table(path)
        table = table.append_column("reversed", pa.array(range(len(table), 0, -1), pa.int64()))
        assert repr(sort_alone(table, key="reversed", memory_limit=1)) == repr(Columns(table).records()[::-1]), path


@pytest.mark.parametrize("memory_limit", [None, SPILLED])
def test_any_spans_can_be_read_in_any_order(memory_limit):
    table = table_of(20_000)
    source = sort_blocks(blocks_of(table), key="key", memory_limit=memory_limit).source(0)
    expected = sorted(table.to_pylist(), key=lambda record: record["key"])
    rng = np.random.default_rng(1)
    sizes, steps = rng.choice([1, 8, 100, 3000], 60), rng.choice([1, 1, 3], 60)
    spans = [
        range(at, at + size, step) for at, size, step in zip(rng.integers(0, 17_000, 60), sizes, steps, strict=True)
    ]
    positions = [position for span in spans for position in span]
    block = concat(list(source.read(spans, ReadOptions())))
    assert block.positions.tolist() == positions
    assert block.records() == [expected[position] for position in positions]
    ids = concat(list(source.read(spans, ReadOptions(columns=["id"])))).records()
    assert ids == [{"id": expected[position]["id"]} for position in positions]
    assert len(concat(list(source.read(spans, ReadOptions(columns=[]))))) == len(positions)


def test_the_layout_of_a_share_does_not_depend_on_memory_or_blocks():
    table = table_of(5000)
    one = sort_blocks(blocks_of(table, rows=5000), key="key").source(0)
    other = sort_blocks(blocks_of(table, rows=7), key="key", memory_limit=1).source(0)
    assert (one.record_bytes, one.bounds.tolist(), one.schema) == (
        other.record_bytes,
        other.bounds.tolist(),
        table.schema,
    )


def test_spilled_files_have_no_name_and_go_at_close(tmp_path):
    meter = Meter()
    result = sort_blocks(blocks_of(table_of(9000)), key="key", memory_limit=SPILLED, scratch=tmp_path, meter=meter)
    source = result.source(0)
    assert meter.counts["bytes_spilled"] and open_files(tmp_path) and not os.listdir(tmp_path)
    result.close()
    assert not open_files(tmp_path)
    with pytest.raises(ValueError, match="closed"):
        list(source.read([range(1)], ReadOptions()))


def test_hundreds_of_times_the_limit_keeps_few_files_open(tmp_path):
    keys = np.random.default_rng(0).permutation(100_000)
    result = sort_blocks(blocks_of(pa.table({"key": keys}), rows=5000), key="key", memory_limit=1, scratch=tmp_path)
    assert len(open_files(tmp_path)) <= 3
    assert concat(blocks_in(result)).table["key"].to_pylist() == list(range(100_000))


def test_a_sort_that_fits_never_spills():
    meter = Meter()
    sort_blocks(blocks_of(table_of(9000)), key="key", meter=meter)
    assert not meter.counts["bytes_spilled"]


def test_memory_stays_within_the_limit_when_the_largest_records_have_neighbouring_keys():
    limit = 8 << 20

    def work():
        def blocks():
            for first in range(0, 80_000, 1000):  # one key in a hundred carries nearly all of 80 MB
                keys = np.arange(first, first + 1000)
                values = [bytes(100_000 if key % 100 == 0 else 1) for key in keys]
                yield from blocks_of(pa.table({"group": keys % 100, "id": keys, "value": values}), rows=250)

        before = pa.default_memory_pool().max_memory()
        source = sort_blocks(blocks(), key=["group", "id"], memory_limit=limit).source(0)
        spans = map(range, source.bounds[:-1], source.bounds[1:], strict=True)
        ids = [i for block in source.read(spans, ReadOptions()) for i in block.table["id"].to_pylist()]
        assert ids == sorted(range(80_000), key=lambda i: i % 100)
        return pa.default_memory_pool().max_memory() - before

    assert run_ranks(1, work, fresh=True)[0] < 1.5 * limit


def test_a_full_scratch_disk_is_an_error_on_all_ranks(tmp_path):
    def make_blocks(rank, size):
        if rank == 1:  # a limit on file sizes fails a write just where a full disk would
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
        return blocks_of(table_of(20_000), rank, size)

    for error in on_ranks(2, make_blocks, "return", key="key", memory_limit=SPILLED, scratch=tmp_path):
        assert isinstance(error, OSError) and str(tmp_path) in str(error) and "memory_limit" in str(error)


def test_a_killed_rank_is_an_error_on_the_others_and_leaves_nothing(tmp_path):
    def make_blocks(rank, size):
        yield from blocks_of(table_of(20_000), rank, size)
        if rank == 1:
            psutil.Process().kill()

    errors = on_ranks(2, make_blocks, "return", key="key", memory_limit=SPILLED, scratch=tmp_path)
    assert isinstance(errors[0], PeerError) and not os.listdir(tmp_path)


def test_keys_that_only_different_ranks_cannot_compare_are_an_error_on_all():
    for error in on_ranks(2, lambda rank, _: blocks_of([["a", "b"], [1, 2]][rank]), "return"):
        assert isinstance(error, TypeError) and "cannot compare" in str(error) and "'str'" in str(error)


def test_ranks_that_ask_for_different_sorts_are_refused():
    def work():
        peers = Peers.connect()
        sort_blocks(blocks_of([1, 2]), peers, descending=peers.rank == 1)

    assert all("different sorts" in str(error) for error in run_ranks(2, work, errors="return"))


@pytest.mark.parametrize(
    ("data", "key", "error", "message"),
    [
        (table_of(3), "missing", KeyError, "no column 'missing'.*key, id"),
        ([{"a": 1}, {"b": 2}], "a", KeyError, "record .* has no column 'a'.*'b'"),
        ([(1, 2)], "a", TypeError, "names a column.*function"),
        (table_of(3), None, TypeError, "dicts; give it a key"),
        ([{"a": 1}, {"a": 2}], None, TypeError, "cannot compare"),
        ([1, "a"], None, TypeError, "cannot compare"),
        ([1, 2], lambda _: torch.ones(3), TypeError, r"shape \(3,\)"),
        ([1, 0], lambda x: 1 / x, ZeroDivisionError, "key of global_sort, on record"),
        ([(i for i in ())], id, TypeError, "cannot be pickled"),
    ],
)
def test_bad_keys_and_records_are_named(data, key, error, message):
    with pytest.raises(error, match=message):
        sort_alone(data, key=key)


@pytest.mark.parametrize(
    "arguments",
    [
        {"key": 3},
        {"key": []},
        {"key": [("a", "down")]},
        {"descending": "yes"},
        {"layout": "striped"},
        {"memory_limit": "1GB"},
        {"memory_limit": 0},
        {"scratch": 3},
        {"cache": "s3://bucket/folder"},
    ],
)
def test_bad_arguments_are_refused_at_once(arguments):
    with pytest.raises((TypeError, ValueError), match=f"global_sort: .*{next(iter(arguments))}"):
        SortOptions(**arguments)


def test_identity_holds_only_what_decides_the_order():
    assert (
        SortOptions("a", True, memory_limit=5).identity() == SortOptions([("a", "descending")], cache=True).identity()
    )
    assert SortOptions(lambda r: 1).identity() == SortOptions(len).identity()
    different = [SortOptions("a"), SortOptions("a", True), SortOptions("a", layout="interleaved"), SortOptions()]
    assert len({options.identity() for options in different}) == 4
