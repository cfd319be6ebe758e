"""Everything that needs a GPU. One is enough: ranks share it, also over NCCL."""

import dataclasses
import os
import tempfile
import warnings
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import shardflow as sf
from shardflow import sharded
from tests.distributed.test_stats import expected, updates
from tests.sort.oracle import dealt
from tests.sort.test_tensors import check_all_cases
from tests.support.chains import make_rows, write_rows
from tests.support.ranks import run_ranks
from tests.test_sharded import check_random_case

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
backends = pytest.mark.parametrize("backend", ["nccl", "gloo", "cpu:gloo,cuda:nccl"])

BUSY_CYCLES = 20_000_000  # about 10 ms, so that the host runs far ahead of the GPU


def on_gpus(backend, work, ranks=2):
    """Each rank's `work()`, in a default group that has `backend` alone."""

    def joined(store):
        rank = dist.get_rank()
        dist.barrier()
        dist.destroy_process_group()
        # NCCL refuses two ranks on one GPU, unless it takes them for different hosts.
        os.environ.update(NCCL_HOSTID=f"host{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_NET="Socket")
        torch.cuda.set_device(rank % torch.cuda.device_count())
        dist.init_process_group(backend, store.as_uri(), rank=rank, world_size=ranks)
        return work()

    with tempfile.TemporaryDirectory() as folder:
        return run_ranks(ranks, joined, Path(folder, "store"), fresh=True, timeout=120)


@contextmanager
def never_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("length", [16, 1 << 20])
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("own_stream", [False, True])
def test_a_slow_gpu_reads_each_batch_whole_after_the_host_has_dropped_it(length, workers, own_stream):
    dp = sf.IterableWrapper(range(120)).map(lambda step: {"x": torch.full((length,), step), "y": torch.tensor(-step)})
    totals = torch.zeros(120, dtype=torch.int64, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream() if own_stream else None), never_waiting():
        for step, batch in enumerate(sf.DataLoader2(dp, num_workers=workers, device="cuda")):
            torch.cuda._sleep(BUSY_CYCLES)
            totals[step] = batch["x"].sum() + batch["y"]
    torch.cuda.synchronize()
    assert totals.tolist() == [step * (length - 1) for step in range(120)]


def odd_tensors(size):
    grid = torch.arange(size * 6).reshape(2, 3, size)
    dtypes = [torch.bool, torch.uint8, torch.uint16, torch.bfloat16, torch.float8_e5m2, torch.complex64]
    return {
        **{str(dtype): grid.to(dtype) for dtype in dtypes},
        "scalar": torch.tensor(size),
        "empty": torch.ones(0, 3),
        "transposed": grid.permute(2, 0, 1),
        "stepped": grid[..., ::2],
        "expanded": grid[0, 0].expand(4, size),
        "channels last": grid[None].contiguous(memory_format=torch.channels_last),
        "conjugate": (grid * 1j).conj(),
        "sparse": grid.to_sparse(),
        "leaf": grid.float().requires_grad_(),
        "pinned": grid.pin_memory(),
        "there": grid.cuda(),
    }


@pytest.mark.parametrize("size", [1, 5, 100_000])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_tensor_of_any_kind_arrives_as_its_to_method_would_give_it(size, mode):
    with mode():
        (batch,) = sf.DataLoader2(sf.IterableWrapper([size]).map(odd_tensors), device="cuda")
    for name, tensor in odd_tensors(size).items():
        arrived, oracle = batch[name], tensor.to("cuda")
        assert_close(arrived, oracle, rtol=0, atol=0, equal_nan=True, check_stride=not oracle.is_sparse, msg=name)
        assert arrived.requires_grad == (oracle.requires_grad and mode is torch.enable_grad), name


def test_a_kept_tensor_holds_no_other_and_changing_one_spoils_no_gradient():
    dp = sf.IterableWrapper(range(400)).map(lambda step: {"x": torch.ones(10_000), "label": torch.tensor([step])})
    weight, before = torch.ones((), device="cuda", requires_grad=True), torch.cuda.memory_allocated()
    labels = []
    for batch in sf.DataLoader2(dp, device="cuda"):
        loss = (batch["x"] * weight).sum()
        labels.append(batch["label"].add_(1))
        loss.backward()
    assert torch.cat(labels).tolist() == list(range(1, 401)) and weight.grad.item() == 400 * 10_000
    assert torch.cuda.memory_allocated() - before < 400 * 4_000


def test_a_cuda_graph_can_be_captured_while_the_next_batch_is_on_its_way():
    dp = sf.IterableWrapper(range(30)).map(lambda step: torch.full((1 << 22,), step))
    for step, batch in enumerate(sf.DataLoader2(dp, device="cuda")):
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            doubled = batch * 2
        graph.replay()
        assert (doubled == 2 * step).all()


def test_parquet_batches_resume_on_the_gpu(tmp_path):
    write_rows(tmp_path, make_rows(3000), [1000], 500)
    dp = sf.read_parquet(tmp_path, columns=["id"]).shuffle().batch(7).collate()
    loader, resumed = sf.DataLoader2(dp, device="cuda"), sf.DataLoader2(dp, device=0)
    seen = [batch for _, batch in zip(range(100), loader, strict=False)]
    resumed.load_state_dict(loader.state_dict())
    assert_close([*seen, *resumed], [{"id": batch["id"].cuda()} for batch in sf.DataLoader2(dp)])


@pytest.mark.parametrize("workers", [0, 2])
def test_pin_memory_pins(workers):
    dp = sf.IterableWrapper(range(8)).batch(2).map(torch.tensor).pin_memory()
    batches = list(sf.DataLoader2(dp, num_workers=workers))
    assert all(batch.is_pinned() for batch in batches) and torch.cat(batches).tolist() == list(range(8))


def test_epoch_stats_never_wait_for_the_gpu():
    stats, values = sf.EpochStats(), torch.arange(4.0, device="cuda")
    with never_waiting():
        for _ in range(600):
            stats.update({"mean": values.mean(), "number": 2.0}, weight=values.sum())
            stats.update({"each": values}, weight=torch.ones(4))
    assert {name: each.mean for name, each in stats.reduce().items()} == {"mean": 1.5, "number": 2, "each": 1.5}


@backends
def test_metrics_are_reduced(backend):
    def on_gpu(value):
        return value.cuda() if isinstance(value, torch.Tensor) else value

    def work():
        rank, stats = dist.get_rank(), sf.EpochStats()
        for values, weight in updates(rank):
            stats.update({name: on_gpu(value) for name, value in values.items()}, on_gpu(weight))
        many = [torch.tensor(2**60 + rank, device="cuda"), *range(10_000)]
        return stats.reduce(), sf.all_reduce(many, "sum")

    oracle = dict(expected(update for rank in range(3) for update in updates(rank)))
    for summaries, sums in on_gpus(backend, work, 3):
        assert sums == (3 * 2**60 + 3, *range(0, 30_000, 3)) and summaries.keys() == oracle.keys()
        for name, summary in summaries.items():
            assert dataclasses.astuple(summary) == pytest.approx(tuple(map(float, oracle[name])), rel=1e-7)


@pytest.mark.parametrize("default_device", ["cpu", "cuda"])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_sample_sort_alone(default_device, device):
    with torch.device(default_device):
        check_all_cases(device)


@backends
@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_sample_sort(backend, device):
    on_gpus(backend, lambda: check_all_cases(device))


@backends
@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_sharded_results_and_gradients(backend, device):
    def work():
        with warnings.catch_warnings(action="ignore"):  # torch warns of too few degrees of freedom
            for seed in range(80):
                check_random_case(seed, device)
        with pytest.raises(ValueError, match=r"shape \(\*, 4\)"):
            sharded.sum(torch.ones(2, 3 + dist.get_rank(), device=device), 0)

    on_gpus(backend, work)


def test_a_dtensor_on_a_gpu_mesh():
    def work():
        from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

        whole = torch.arange(15.0, device="cuda").reshape(5, 3) / 7
        x = distribute_tensor(whole, init_device_mesh("cuda", (2,)), [Shard(0)])
        assert_close(sharded.var(x, 0).full_tensor(), whole.var(0))
        assert_close(sharded.softmax(x, 0).full_tensor(), whole.softmax(0))

    on_gpus("nccl", work)


def test_a_global_sort_needs_no_backend_for_the_cpu(tmp_path):
    write_rows(tmp_path, make_rows(3001), [1000], 500)

    def work():
        dp = sf.read_parquet(tmp_path, columns=["id"]).sharding_filter().global_sort("id", descending=True)
        return [row["id"] for row in sf.DataLoader2(dp)]

    assert on_gpus("nccl", work) == dealt(list(range(3001))[::-1], 2)


@pytest.mark.parametrize("default_device", ["cpu", "cuda"])
def test_ddp_trains_on_every_record_of_a_chain_of_unknown_length(tmp_path, default_device):
    write_rows(tmp_path, make_rows(3001), [1000], 500)

    def work():
        torch.set_default_device(default_device)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1).cuda())
        dp = sf.read_parquet(tmp_path, columns=["id"]).sharding_filter().shuffle().filter(lambda row: row["id"] % 3 > 0)
        loader, epochs = sf.DataLoader2(dp.batch(32).collate(), num_workers=2, device="cuda"), []
        for _ in range(2):
            stats, ids = sf.EpochStats(), []
            for batch in loader:
                model(batch["id"][:, None].float()).sum().backward()
                stats.update({"id": batch["id"]})
                ids += batch["id"].tolist()
            assert (summary := stats.reduce()["id"]).count == 2000, summary
            epochs.append(ids)
        check_all_cases("cuda")
        return epochs

    for first, second in zip(*on_gpus("nccl", work), strict=True):
        assert sorted(first + second) == [id for id in range(3001) if id % 3]


def test_a_loaders_error_ends_the_loop_of_another_rank():
    def work():
        dp = sf.IterableWrapper(range(400)).sharding_filter().map(lambda x: 1 / (x - 301)).batch(4).collate()
        with pytest.raises(ZeroDivisionError):
            list(sf.DataLoader2(dp, device="cuda"))
        return sf.all_reduce(dist.get_rank(), "sum")

    assert on_gpus("nccl", work) == [1, 1]
