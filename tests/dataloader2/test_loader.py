import json
import os
import threading
import time
from dataclasses import dataclass

import pyarrow as pa
import pytest
import torch

import shardflow as sf
from tests.support.chains import make_rows, write_rows
from tests.support.ranks import run_ranks


def test_functions_run_in_lasting_workers_wherever_they_stand():
    dp = sf.IterableWrapper(range(12)).map(lambda _: [os.getpid()]).global_sort(lambda pids: 0)
    dp = dp.map(lambda pids: [*pids, os.getpid()]).batch(3).collate(lambda rows: {os.getpid(), *sum(rows, [])})  # noqa: RUF017
    with sf.DataLoader2(dp, num_workers=2) as loader:
        pids = {pid for _ in range(3) for batch in loader for pid in batch}
    assert os.getpid() not in pids and len(pids) <= 2


def test_spawned_workers_take_lambdas_and_name_what_they_cannot():
    service = sf.MultiProcessingReadingService(1, "spawn")
    with sf.DataLoader2(sf.IterableWrapper(range(5)).map(lambda x: x + 1), reading_service=service) as loader:
        assert list(loader) == [1, 2, 3, 4, 5]
    lock = threading.Lock()
    with pytest.raises(TypeError, match=r"map\(<lambda at test_loader.*cannot be pickled"):
        list(sf.DataLoader2(sf.IterableWrapper([1]).map(lambda x: lock.locked()), reading_service=service))


def test_a_record_that_cannot_leave_a_worker_says_so():
    with pytest.raises(TypeError, match="must be picklable"):
        list(sf.DataLoader2(sf.IterableWrapper([1]).map(lambda _: threading.Lock()), num_workers=1))


def test_asking_about_a_loader_never_communicates():
    def rank():
        if torch.distributed.get_rank() == 0:
            dp = sf.IterableWrapper(range(21)).sharding_filter().global_sort().batch(5)
            loader = sf.DataLoader2(dp)
            iter(loader)
            return len(loader), loader.stats().delivered, loader.state_dict()["version"], "2 rank" in loader.explain()

    assert run_ranks(2, rank, timeout=20)[0] == (3, 0, 1, True)


def test_a_sort_is_reused_only_while_that_is_safe(tmp_path):
    path, calls = write_rows(tmp_path, make_rows(20), []), []
    plain = sf.DataLoader2(sf.read_parquet(path).global_sort("key"))
    assert list(plain) == list(plain) and plain.stats().bytes_fetched == 0
    write_rows(tmp_path, make_rows(20, seed=1), [])
    assert list(plain) == sorted(make_rows(20, seed=1), key=lambda row: row["key"])
    for cache, expected in (None, 40), (True, 20):
        calls.clear()
        loader = sf.DataLoader2(
            sf.read_parquet(path).map(lambda r: calls.append(r) or r).global_sort("id", cache=cache)
        )
        assert list(loader) == list(loader) and len(calls) == expected


@pytest.mark.parametrize("workers", [0, 2])
def test_the_profile_names_the_slow_stage(workers, tmp_path):
    def augment(x):
        time.sleep(0.005)
        return x

    dp = sf.IterableWrapper(range(60)).map(abs).map(augment).filter(lambda x: x > 9).batch(5).collate()
    loader = sf.DataLoader2(dp, num_workers=workers)
    list(loader)
    stats = loader.stats()
    assert (stats.delivered, stats["filtered"], stats.steps, stats.bottleneck) == (50, 10, 10, "map(augment)")
    assert "bottleneck: map(augment); try" in str(stats)
    stats.export_chrome_trace(tmp_path / "trace.json")
    assert "map(augment)" in {
        event["name"] for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    }


def test_explain_says_where_stages_run_and_how_often_data_is_read(tmp_path):
    dp = sf.read_parquet(write_rows(tmp_path, make_rows(20), []), columns=["id"]).sharding_filter()
    assert dp.schema == pa.schema({"id": pa.int64()}) and dp.map(dict).schema is None
    assert "read 4 times" in dp.batch(2).explain(4, 2)
    lines = (
        dp.map(dict).shuffle().global_sort("id").batch(2).collate().explain(world_size=4, num_workers=2).splitlines()
    )
    assert "read once" in lines[1] and any("map(dict)" in line and "2 worker" in line for line in lines)
    assert repr(dp.batch(2)).endswith(".sharding_filter().batch(2)")
    assert "&lt;lambda" in dp.map(lambda row: row)._repr_html_()


@dataclass(frozen=True)
class Example:
    pixels: torch.Tensor
    name: str


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_batches_arrive_on_the_device_and_the_state_counts_only_those_delivered(device):
    dp = sf.IterableWrapper(range(40)).batch(4).map(lambda xs: {"x": [Example(torch.tensor(xs), "a")]})
    loader, plain = sf.DataLoader2(dp, device=device), sf.DataLoader2(dp)
    for batch, expected in zip(loader, plain, strict=True):
        pixels = batch["x"][0].pixels
        assert pixels.device.type == device and loader.state_dict() == plain.state_dict()
        assert pixels.is_meta or torch.equal(pixels.cpu(), expected["x"][0].pixels)


def test_copying_ahead_delivers_as_many_batches_before_an_error():
    dp = sf.IterableWrapper(range(400)).batch(4).map(lambda xs: torch.tensor(1 / (xs[0] - 200)))
    plain, copied = [], []
    for batches, device in (plain, None), (copied, "cpu"):
        with pytest.raises(ZeroDivisionError):
            batches.extend(sf.DataLoader2(dp, device=device))
    assert copied == plain and len(plain) == 50


def test_classes_made_in_a_function_come_back_from_workers_as_themselves():
    @dataclass
    class Point:
        x: int

    class Refusal(Exception):
        pass

    def convert(x):
        if x == 2:
            raise Refusal
        return Point(x)

    points = iter(sf.DataLoader2(sf.IterableWrapper(range(3)).map(convert), num_workers=1))
    assert [next(points), next(points)] == [Point(0), Point(1)]
    with pytest.raises(Refusal):
        next(points)


def test_a_map_style_dataset_is_planned_and_read_in_the_workers():
    class Pids(torch.utils.data.Dataset):
        def __len__(self):
            return 30

        def __getitem__(self, index):
            return index, os.getpid()

    loader = sf.DataLoader2(sf.IterableWrapper(Pids()).shuffle().sharding_filter(), num_workers=2)
    indices, pids = zip(*loader, strict=True)
    assert sorted(indices) == list(range(len(loader))) != list(indices) and os.getpid() not in pids


@pytest.mark.parametrize("workers", [0, 1])
def test_records_may_hold_sparse_tensors(workers):
    dp = sf.IterableWrapper(range(6)).map(lambda n: {"n": n, "x": (n * torch.eye(3)).to_sparse()})
    batches = sf.DataLoader2(dp.shuffle().global_sort("n").batch(2), num_workers=workers)
    assert [row["x"].to_dense().sum().item() for batch in batches for row in batch] == [0, 3, 6, 9, 12, 15]


@pytest.mark.parametrize("workers", [0, 1])
def test_tensors_keep_their_layout_through_workers_and_a_sort(workers):
    def views(n):
        grid = n + torch.arange(120).reshape(2, 3, 4, 5)
        return {
            "n": n,
            "channels last": grid.contiguous(memory_format=torch.channels_last),
            "permuted": grid.permute(3, 0, 2, 1)[1:2],
            "transposed": grid[1].mT,
            "stepped": grid.mT[..., ::2],
            "expanded": grid[0, 0, 1].expand(4, 5),
            "one of a column": grid[1, 1, :1, 2],
            "conjugate": (grid * 1j).mH,
        }

    for n, record in enumerate(
        sf.DataLoader2(sf.IterableWrapper([1, 0]).map(views).global_sort("n"), num_workers=workers)
    ):
        torch.testing.assert_close(record, made := views(n))
        assert all(record[name].stride() == made[name].stride() for name in ("channels last", "transposed"))
    assert n == 1
