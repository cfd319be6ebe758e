import itertools
import random

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import torch
from torch.utils.data.datapipes.iter import IterableWrapper as TorchWrapper

import shardflow as sf
from tests.support.chains import make_rows, write_rows


def add(*values):
    return sum(values)


@pytest.mark.parametrize(
    ("record", "columns"),
    [
        ((1, 2, 3), {"input_col": 1}),
        ([1, 2, 3], {"input_col": [2, 0]}),
        ((1, 2, 3), {"input_col": (0, 1), "output_col": -1}),
        ({"a": 1, "b": 2}, {"input_col": ["a", "b"]}),
        ({"a": 1, "b": 2}, {"input_col": "a", "output_col": ["c"]}),
    ],
)
def test_map_takes_torchs_column_arguments(record, columns):
    ours = sf.IterableWrapper([record]).map(add, **columns)
    assert list(ours) == list(ours) == list(TorchWrapper([record]).map(add, **columns))


@pytest.mark.parametrize("level", [0, 1, 2, -1])
def test_unbatch_equals_torchs(level):
    nested = [[[0, 1], [2]], [[3], [4, [5]]]]
    for chain in (lambda dp: dp.unbatch(level)), (lambda dp: dp.batch(2).batch(1).unbatch(level)):
        assert list(chain(sf.IterableWrapper(nested))) == list(chain(TorchWrapper(nested)))


def test_unbatching_too_deep_is_an_error():
    with pytest.raises(IndexError, match="unbatch_level=2"):
        list(sf.IterableWrapper([[1]]).unbatch(2))


def test_a_filter_keeps_the_columns_types(tmp_path):
    pq.write_table(pa.table({"x": pa.array(range(300), pa.int16())}), tmp_path / "a.parquet")
    for dp in (
        sf.read_parquet(tmp_path).filter(lambda row: row["x"] % 3 == 0),
        sf.read_parquet(tmp_path).filter(lambda x: np.int16(x) % 3 == 0, input_col="x"),
    ):
        (batch,) = dp.batch(100).collate()
        assert batch["x"].dtype == torch.int16 and batch["x"].tolist() == list(range(0, 300, 3))


def test_a_filter_that_returns_nothing_is_an_error():
    with pytest.raises(ValueError, match="must return a bool, not None"):
        list(sf.IterableWrapper([1]).filter(lambda x: None))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("stage", ["map", "filter", "flatmap"])
def test_stop_iteration_in_a_function_does_not_end_the_epoch_quietly(stage, workers):
    dp = getattr(sf.IterableWrapper(range(5)), stage)(lambda x: next(iter(())))
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(sf.DataLoader2(dp, num_workers=workers))


@pytest.mark.parametrize("workers", [0, 2])
def test_flatmap_streams_an_endless_record(workers):
    dp = sf.IterableWrapper([5, 6]).flatmap(itertools.count).header(1000).batch(10).map(sum)
    assert sum(sf.DataLoader2(dp, num_workers=workers)) == sum(range(5, 1005))


def test_a_paused_flatmap_draws_the_same_numbers_wherever_it_runs():
    def frames(_):
        return ((random.random(), np.zeros(1 << 17)) for _ in range(90))

    dp = sf.IterableWrapper(range(3)).flatmap(frames).map(lambda f: (f[0], np.random.randn(), f[1]))
    alone, shared = ([item[:2] for item in sf.DataLoader2(dp, num_workers=workers)] for workers in (0, 2))
    assert alone == shared and len(set(alone)) == 270


def test_a_map_leaves_the_trainers_generators_and_the_source_alone():
    def draw():
        return random.random(), np.random.randn(), torch.rand(()).item()

    def start():
        random.seed(1), np.random.seed(1), torch.manual_seed(1)

    source = [{"seen": []} for _ in range(5)]
    start()
    expected = [draw() for _ in source]
    start()
    assert [draw() for _ in sf.IterableWrapper(source).map(lambda row: row["seen"].append(draw()))] == expected
    assert source == [{"seen": []}] * 5


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("python_first", [False, True])
def test_map_batches_takes_and_returns_each_format(tmp_path, python_first, workers):
    rows = make_rows(50)
    dp = sf.read_parquet(write_rows(tmp_path, rows, [13]))
    dp = dp.map(dict) if python_first else dp
    expected = [{"id": row["id"] * 2, "size": 8 if row["id"] < 48 else 2} for row in rows]
    functions = {
        "list": lambda batch: [{"id": row["id"] * 2, "size": len(batch)} for row in batch],
        "arrow": lambda batch: pa.record_batch({"id": pc.multiply(batch["id"], 2), "size": [len(batch)] * len(batch)}),
        "numpy": lambda batch: {"id": batch["id"] * 2, "size": [len(batch["id"])] * len(batch["id"])},
    }
    for form, function in functions.items():
        assert list(sf.DataLoader2(dp.map_batches(function, 8, format=form), num_workers=workers)) == expected


def test_map_batches_refuses_columns_of_different_lengths():
    with pytest.raises(ValueError, match=r"different lengths.*map_batches"):
        list(sf.IterableWrapper([1, 2]).map_batches(lambda _: {"a": [1], "b": [1, 2]}, 2))


@pytest.mark.parametrize(
    "build",
    [
        lambda dp: dp.batch(0),
        lambda dp: dp.batch(2.5),
        lambda dp: dp.map(3),
        lambda dp: dp.header(-1),
        lambda dp: dp.shuffle(buffer_size=0),
        lambda dp: dp.collate(format="pandas"),
        lambda dp: dp.map_batches(list, 2, format="pandas"),
        lambda dp: dp.concat([1]),
        lambda dp: sf.mix([dp], [1, 2]),
        lambda dp: sf.mix([dp], [float("nan")]),
        lambda dp: sf.DataLoader2(dp, uneven="ignore"),
        lambda dp: sf.DataLoader2(dp, num_workers=-1),
    ],
)
def test_bad_arguments_are_refused_at_once(build):
    with pytest.raises((TypeError, ValueError)):
        build(sf.IterableWrapper([1]))


def test_an_error_does_not_show_the_secrets_in_a_record():
    with pytest.raises(ZeroDivisionError) as caught:
        list(sf.IterableWrapper([{"url": "https://me:hunter2@host/a?token=hunter2"}]).map(lambda _: 1 / 0))
    assert "host/a" in str(caught.value) and "hunter2" not in str(caught.value)
