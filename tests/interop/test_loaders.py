"""Chains under torch's DataLoader, StatefulDataLoader and torchdata's nodes."""

import copy
import random
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch.utils.data import DataLoader
from torch.utils.data.datapipes import iter as torch_pipes
from torchdata import nodes
from torchdata.stateful_dataloader import StatefulDataLoader

import shardflow as sf
from shardflow.sharding import MULTIPROCESSING
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.filterwarnings("ignore:(Lambda|Local) function", "ignore:.*set_vital")
ROWS = 45


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rows")
    for first in range(0, ROWS, 15):
        pq.write_table(pa.table({"id": range(first, first + 15)}), folder / f"{first}.parquet", row_group_size=4)
    return str(folder)


def with_draws(record):
    return record["id"], random.random(), float(np.random.rand()), float(torch.rand((), dtype=torch.float64))


def noisy(files):
    return sf.read_parquet(files).shuffle().sharding_filter().map(with_draws)


def torch_loader(dataset, kind=DataLoader, **options):
    return kind(dataset, batch_size=None, collate_fn=copy.copy, **options)


def assert_fresh_epochs(ranks):
    """`ranks[rank][epoch]` lists records."""
    epochs = [list(chain(*each)) for each in zip(*ranks, strict=True)]
    for records in epochs:
        assert sorted(record[0] for record in records) == list(range(ROWS))
    assert len({tuple(record[0] for record in records) for records in epochs}) == len(epochs)
    draws = [draw for records in epochs for record in records for draw in record[1:]]
    assert len(set(draws)) == len(draws)


@pytest.mark.parametrize("wrap", [lambda pipe: pipe, lambda pipe: pipe.as_dataset()], ids=["pipe", "dataset"])
@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (2, True)])
def test_torchs_loader_gives_each_record_once_with_a_new_order_and_new_draws(files, wrap, workers, persistent):
    def epochs():
        loader = torch_loader(wrap(noisy(files)), num_workers=workers, persistent_workers=persistent)
        return [list(loader) for _ in range(3)]

    assert_fresh_epochs([epochs()])
    assert_fresh_epochs(run_ranks(2, epochs))


@pytest.mark.parametrize("as_dataset", [False, True])
def test_spawned_workers_know_their_rank(files, as_dataset):
    def epochs():
        pipe = noisy(files)
        if torch.distributed.get_rank() == 0:  # spawning takes seconds, and must not show in the records
            options = {"multiprocessing_context": "fork"}
        else:
            options = {"multiprocessing_context": "spawn"}
        loader = torch_loader(
            pipe.as_dataset() if as_dataset else pipe, num_workers=1, persistent_workers=True, **options
        )
        return [list(loader) for _ in range(2)]

    assert_fresh_epochs(run_ranks(2, epochs, timeout=120))


def test_lambdas_reach_the_workers_that_python_starts_by_default():
    class Module:
        def __init__(self):
            self.factor = 3
            self.pipe = sf.IterableWrapper(range(20)).sharding_filter().map(self.scale).filter(lambda x: x % 2 > 0)

        def scale(self, x):
            return x * self.factor

    loader = torch_loader(Module().pipe, num_workers=2, multiprocessing_context="forkserver")
    assert sorted(loader) == list(range(3, 60, 6))


def test_a_dataset_counts_epochs_whatever_torchs_default_device(files):
    with torch.device("meta"):
        dataset = sf.read_parquet(files).shuffle().batch(ROWS).collate().as_dataset()
        first, second = (batch["id"].tolist() for _ in range(2) for batch in dataset)
    assert first != second and sorted(first) == sorted(second) == list(range(ROWS))


def test_our_stages_and_torchs_can_stand_in_any_order_under_torchs_loader():
    def numbers():
        return sf.IterableWrapper(range(30))

    chains = [
        torch_pipes.ShardingFilter(numbers().shuffle()),
        torch_pipes.Mapper(numbers().shuffle(), int).sharding_filter(),
        sf.IterableWrapper(torch_pipes.Mapper(numbers().shuffle(), int)).sharding_filter(),
        sf.IterableWrapper(torch_pipes.IterableWrapper(range(30)).shuffle().sharding_filter()).map(int),
        numbers().sharding_filter(MULTIPROCESSING).shuffle(),
    ]
    for number, pipe in enumerate(chains):
        assert sorted(torch_loader(pipe, num_workers=2)) == list(range(30)), number


def test_workers_that_would_each_yield_everything_or_sort_a_part_are_refused(files):
    for dataset, message in [
        (sf.read_parquet(files), "no sharding_filter"),
        (sf.IterableWrapper([files]).list_files_by_fsspec(), "no sharding_filter"),
        (sf.read_parquet(files).global_sort("id").as_dataset(), "DataLoader2"),
    ]:
        iterator = iter(torch_loader(dataset, num_workers=2))
        with pytest.raises((ValueError, RuntimeError), match=message):
            next(iterator)
        iterator._shutdown_workers()  # left to the garbage collector, torch waits 5 s for each


def test_a_dataset_is_dealt_to_workers_even_with_no_filter(files):
    found = list(torch_loader(sf.read_parquet(files).shuffle().as_dataset(), num_workers=2))
    assert sorted(record["id"] for record in found) == list(range(ROWS))


def assert_resumes(make, stops):
    """From the states after these steps of epoch 1, and from the one after its loop, two more loops are the same."""
    loader, states = make(), {}
    list(loader)
    second = []
    for item in loader:
        second.append(item)
        states[len(second)] = copy.deepcopy(loader.state_dict())
    after_loop = copy.deepcopy(loader.state_dict())
    third, fourth = list(loader), list(loader)
    assert second != third
    for stop in stops(len(second)):
        resumed = make()
        resumed.load_state_dict(states[stop])
        assert list(chain(resumed, resumed))[: len(second) - stop + len(third)] == second[stop:] + third, stop
    resumed = make()
    resumed.load_state_dict(after_loop)
    assert [list(resumed), list(resumed)] == [third, fourth]
    return second


@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (2, True)])
def test_a_stateful_loader_resumes_exactly_in_a_later_epoch(files, workers, persistent):
    def make():
        pipe = noisy(files).filter(lambda record: record[0] % 7 > 0)
        options = {"num_workers": workers, "persistent_workers": persistent}
        return StatefulDataLoader(pipe.as_dataset(), batch_size=4, collate_fn=list, **options)

    def on_rank():
        return assert_resumes(make, lambda steps: [1, steps - 1, steps])

    ranks = run_ranks(2, on_rank) if workers != 2 or not persistent else [on_rank()]
    assert sorted(record[0] for record in chain(*chain(*ranks))) == [n for n in range(ROWS) if n % 7]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_resume_does_not_replay_the_epoch(workers, tmp_path):
    def logged(number):
        with open(tmp_path / "calls", "a") as calls:
            calls.write(".")
        return number

    def make():
        dataset = sf.IterableWrapper(range(4000)).shuffle().sharding_filter().map(logged).as_dataset()
        return StatefulDataLoader(dataset, batch_size=100, collate_fn=list, num_workers=workers)

    loader, batches = make(), []
    for batch in loader:
        batches.append(batch)
        if len(batches) == 36:
            state = copy.deepcopy(loader.state_dict())
    (tmp_path / "calls").unlink()
    loader = make()
    loader.load_state_dict(state)
    assert list(loader) == batches[36:]
    assert 400 <= (tmp_path / "calls").stat().st_size < 600


def test_set_epoch_reaches_persistent_workers(files):
    dataset = noisy(files).as_dataset()
    loader = torch_loader(dataset, num_workers=2, persistent_workers=True)
    first, second = list(loader), list(loader)
    dataset.set_epoch(0)
    assert list(loader) == first != second


def test_a_node_resumes_exactly_behind_other_nodes(files):
    def make():
        batches = nodes.Batcher(noisy(files).as_node(num_workers=1), 4, drop_last=False)
        return nodes.Loader(nodes.Prefetcher(nodes.Mapper(batches, tuple), 3))

    def on_rank():
        return assert_resumes(make, lambda steps: [2, steps - 1, steps])

    assert sorted(record[0] for record in chain(*on_rank())) == list(range(ROWS))
    assert sorted(record[0] for record in chain(*chain(*run_ranks(2, on_rank)))) == list(range(ROWS))
