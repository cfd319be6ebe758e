from collections import namedtuple
from datetime import date, datetime
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close
from torch.utils.data import default_collate

import shardflow as sf
from shardflow.block import Batches, Columns
from shardflow.stages.collate import Collate
from tests.support.ranks import run_ranks

Pair = namedtuple("Pair", "left right")


def from_columns(folder, **columns):
    pq.write_table(pa.table(columns), folder / "a.parquet", row_group_size=2)
    return sf.read_parquet(folder)


def one_batch(dp, **options):
    (batch,) = dp.batch(100).collate(**options)
    return batch


def test_columns_keep_their_types(tmp_path):
    numbers = {str(kind): np.array([1, 0, 1], kind) for kind in ("bool", "int8", "uint32", "float16", "float64")}
    others = {
        "time": pa.array([datetime(1970, 1, 1, 0, 0, second) for second in range(3)], pa.timestamp("ms")),
        "day": [date(1970, 1, 2)] * 3,
        "text": pa.array(["a", None, "a"]).dictionary_encode(),
        "blob": [b"x"] * 3,
        "words": [["a"], [], ["b", "c"]],
        "point": [{"x": 1.5, "name": "p"}] * 3,
        "grid": pa.array([[[1, 2], [3, 4]]] * 3, pa.list_(pa.list_(pa.int16(), 2), 2)),
    }
    batch = one_batch(from_columns(tmp_path, **numbers, **others))
    assert_close({name: batch[name] for name in numbers}, {k: torch.from_numpy(v) for k, v in numbers.items()})
    assert_close([batch["time"], batch["day"]], [torch.tensor([0, 1000, 2000]), torch.tensor([1, 1, 1])])
    assert (batch["text"], batch["blob"], batch["words"]) == (["a", None, "a"], others["blob"], others["words"])
    assert batch["point"]["x"].tolist() == [1.5] * 3 and batch["point"]["name"] == ["p"] * 3
    assert_close(batch["grid"], torch.tensor([[[1, 2], [3, 4]]] * 3, dtype=torch.int16))


@pytest.mark.parametrize(
    "record",
    [
        lambda i: i,
        lambda i: {"a": i, "b": i / 2, "c": i > 0, "d": np.float32(i), "e": {"f": torch.full((2, 3), i)}},
        lambda i: (np.full(3, i, np.uint8), i),
        lambda i: Pair(i, float(i)),
    ],
)
def test_python_values_collate_as_default_collate_does(record):
    records = [record(i) for i in range(4)]
    batch, expected = one_batch(sf.IterableWrapper(records)), default_collate(records)
    assert type(batch) is type(expected)
    assert_close(batch, expected)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([0, 1, 2, 5, 200]), min_size=1, max_size=9), st.integers(1, 4))
def test_padding_equals_pad_sequence(lengths, size):
    rows = [list(range(1, length + 1)) for length in lengths]
    sources = [
        sf.IterableWrapper([{"x": row} for row in rows]),
        sf.IterableWrapper([{"x": torch.tensor(row, dtype=torch.int64)} for row in rows]),
        sf.IterableWrapper(rows).map_batches(lambda r: pa.table({"x": pa.array(r, pa.list_(pa.int64()))}), 3),
    ]
    for dp in sources:
        for number, batch in enumerate(dp.batch(size).collate(pad=-1)):
            tensors = [torch.tensor(row, dtype=torch.int64) for row in rows[number * size : (number + 1) * size]]
            expected = pad_sequence(tensors, batch_first=True, padding_value=-1)
            assert_close(batch, {"x": expected, "x_mask": expected > 0})


@pytest.mark.parametrize("python_first", [False, True])
def test_nulls_are_filled_or_named(tmp_path, python_first):
    dp = from_columns(tmp_path, score=[None, 1.5, None], count=[1, 2, None], text=["a", None, "c"], ids=[[1], None, []])
    dp = dp.map(dict) if python_first else dp
    with pytest.raises(ValueError, match="column 'count' has a null"):
        one_batch(dp, fill_null={"score": 0}, pad=0)
    batch = one_batch(dp, fill_null=7, pad=0, format="numpy")
    assert batch["score"].tolist() == [7, 1.5, 7] and batch["count"].dtype == np.int64
    assert batch["text"] == ["a", None, "c"] and batch["ids_mask"].tolist() == [[True], [False], [False]]


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"x": [[1], [1, 2]]}, {}, "'x' have lengths from 1 to 2; give pad="),
        ({"x": [[1], [None]]}, {}, "'x' has a null"),
        ({"x": [[1]], "x_mask": [1]}, {"pad": 0}, "would replace the column 'x_mask'"),
        ({"x": [[1]]}, {"pad": {"y": 0}}, r"pad names \['y'\]"),
        ({"x": pa.array([[1]], pa.list_(pa.uint8()))}, {"pad": -100}, "pad=-100 does not fit column 'x'"),
        ({"x": [1, None]}, {"fill_null": 0.5}, "fill_null=0.5 does not fit"),
    ],
)
def test_what_cannot_be_a_tensor_is_named(tmp_path, columns, options, message):
    with pytest.raises(ValueError, match=message):
        one_batch(from_columns(tmp_path, **columns), **options)


def test_records_with_different_fields_are_named():
    with pytest.raises(ValueError, match=r"only some records of a batch have \['b'\]"):
        one_batch(sf.IterableWrapper([{"a": 1}, {"a": 1, "b": 2}]))


@pytest.mark.parametrize("workers", [0, 2])
def test_batches_are_writable_and_stay_valid_while_held(tmp_path, workers):
    dp = from_columns(tmp_path, x=range(20), y=[[i, i] for i in range(20)]).sharding_filter().global_sort("x")
    with sf.DataLoader2(dp.batch(3).collate().map(dict), num_workers=workers) as loader:
        first = list(loader)
        for batch in first:
            batch["x"] += 100
            batch["y"] += 100
        second = list(loader)
    for held, shift in (first, 100), (second, 0):
        assert torch.cat([batch["x"] for batch in held]).tolist() == list(range(shift, shift + 20))
        assert torch.cat([batch["y"][:, 1] for batch in held]).tolist() == list(range(shift, shift + 20))


def test_arrow_batches_span_row_groups(tmp_path):
    dp = from_columns(tmp_path, x=range(7))
    for source in dp, dp.map(dict):
        batches = list(source.batch(3).collate(format="arrow"))
        assert batches == pa.table({"x": range(7)}).to_batches(3)


def test_a_collate_function_gets_the_records():
    assert list(sf.IterableWrapper(range(5)).batch(2).collate(sum)) == [1, 5, 4]


@pytest.mark.parametrize("size", [7, 1000, 30_000])
@pytest.mark.parametrize("sort", [False, True])
@pytest.mark.parametrize("shuffle", [False, True])
def test_changing_a_batch_in_place_changes_no_other_batch_or_epoch(tmp_path, monkeypatch, size, sort, shuffle):
    monkeypatch.setattr("shardflow.streams.windows._PIECE_BYTES", 100_000)
    ids = np.arange(25_000)
    columns = {"text": ids.astype(str), "id": ids, "half": (ids / 2).astype(np.float32), "odd": ids % 2 == 1}
    pq.write_table(pa.table(columns), tmp_path / "a.parquet", row_group_size=4000)
    records = sf.read_parquet(tmp_path)
    records = (records.global_sort("id") if sort else records).shuffle().set_shuffle(shuffle)
    with sf.DataLoader2(records.batch(size).collate()) as loader:
        for _ in range(2):
            seen = []
            for batch in loader:
                assert batch["text"] == list(map(str, batch["id"].tolist()))
                assert batch["id"].equal((2 * batch["half"]).long()) and batch["odd"].equal(batch["id"] % 2 == 1)
                seen += batch["id"].tolist()
                batch["id"].fill_(-1), batch["half"].zero_()
            assert sorted(seen) == ids.tolist() and (seen != sorted(seen)) == shuffle


@pytest.mark.parametrize("again", [lambda dp: dp.cycle(2), lambda dp: dp.concat(dp), lambda dp: sf.mix([dp, dp])])
def test_changing_a_batch_in_place_spares_the_same_records_when_they_come_again(tmp_path, again):
    from_columns(tmp_path, id=range(1000))
    seen = []
    for batch in sf.DataLoader2(again(sf.read_parquet(tmp_path)).batch(10).collate()):
        seen += batch["id"].tolist()
        batch["id"].fill_(-1)
    assert sorted(seen) == sorted([*range(1000)] * 2)


def test_records_with_no_columns_shuffle_and_collate(tmp_path):
    from_columns(tmp_path, id=range(5))
    assert list(sf.read_parquet(tmp_path, columns=[]).shuffle().batch(2).collate()) == [{}] * 3


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_state_from_any_step_of_a_wide_table_resumes_there(tmp_path, shuffle):
    ids = np.arange(603)
    columns = {f"c{number}": ids + number for number in range(60)}
    pq.write_table(pa.table(columns | {"row": [[each] * (each % 3) for each in ids]}), tmp_path / "a.parquet")
    records = sf.read_parquet(tmp_path)
    dp = (records.shuffle() if shuffle else records).batch(5).collate(pad=0)
    loader, seen, states = sf.DataLoader2(dp), [], []
    for batch in loader:
        assert list(batch) == [*columns, "row", "row_mask"]
        assert batch["c59"].equal(batch["c0"] + 59) and batch["row_mask"].sum(1).equal(batch["c0"] % 3)
        seen.append(batch["c0"].tolist())
        states.append(loader.state_dict())
        assert loader.stats()["delivered"] == sum(map(len, seen))
    assert sorted(np.concatenate(seen)) == ids.tolist()
    for step, state in enumerate(states, 1):
        (resumed := sf.DataLoader2(dp)).load_state_dict(state)
        assert [batch["c0"].tolist() for batch in islice(resumed, 2)] == seen[step : step + 2]


@pytest.mark.parametrize("workers", [0, 2])
def test_collated_columns_pass_through_later_stages(tmp_path, workers):
    pq.write_table(pa.table({"id": range(3000)}), tmp_path / "a.parquet")
    batches = sf.read_parquet(tmp_path).map_batches(lambda rows: rows, 1500, format="arrow").batch(2).collate()
    expected = [[start, start + 1] for start in range(0, 3000, 2)]
    for dp, order in (
        (batches, list),
        (batches.filter(lambda batch: True), list),
        (batches.shuffle(), sorted),
        (batches.global_sort(lambda batch: -int(batch["id"][0])), reversed),
    ):
        with sf.DataLoader2(dp, num_workers=workers) as loader:
            assert list(order([batch["id"].tolist() for batch in loader])) == expected


def test_padding_counts_towards_the_size_of_a_collated_block():
    rows = Columns(pa.table({"row": [[1] * 1000, *[[1]] * 99] * 20}))
    collated = Collate(pad=0).apply_whole(Batches(rows, np.arange(0, 2001, 100)))
    held = sum(tensor.nbytes for batch in collated.records() for tensor in batch.values())
    assert collated.nbytes == pytest.approx(held, rel=0.1)


@pytest.mark.parametrize("uneven", ["pad", "balance"])
def test_changing_a_batch_in_place_spares_the_records_that_even_out_the_ranks(tmp_path, uneven):
    from_columns(tmp_path, id=range(41))

    def rank():
        seen = []
        for batch in sf.DataLoader2(
            sf.read_parquet(tmp_path).sharding_filter(contiguous=True).batch(4).collate(), uneven=uneven
        ):
            seen += batch["id"].tolist()
            batch["id"].fill_(-1)
        return seen

    assert {x for seen in run_ranks(2, rank) for x in seen} == set(range(41))
