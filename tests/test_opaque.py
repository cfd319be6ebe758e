"""Other people's pipes and iterables inside a chain."""

import os
import random
import threading
from dataclasses import dataclass
from itertools import chain, islice

import numpy as np
import pytest
import torch
from torch.utils.data import IterDataPipe
from torch.utils.data.datapipes import iter as torch_pipes

import shardflow as sf
from shardflow.sharding import DISTRIBUTED, MULTIPROCESSING
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.filterwarnings("ignore:(Lambda|Local) function")


class Numbers(IterDataPipe):
    def __init__(self, count, first=0):
        self.numbers = range(first, first + count)

    def __iter__(self):
        yield from self.numbers


class Through(IterDataPipe):
    def __init__(self, source, baggage=None):
        self.source, self.baggage = source, baggage

    def __iter__(self):
        yield from self.source


class WithProcess(Through):
    def __iter__(self):
        return ((os.getpid(), item) for item in self.source)


class Holder(IterDataPipe):
    def __init__(self, **sources):
        self.sources = sources

    def __iter__(self):
        return chain.from_iterable(self.sources.values())


class RandomOrder(IterDataPipe):
    """It draws from each global generator, before its first item and between items."""

    def __iter__(self):
        left = list(np.random.permutation(60))
        while left:
            yield int(left.pop((random.randrange(60) + int(torch.randint(60, ()))) % len(left)))


def noisy(item):
    return item, random.random() + np.random.rand() + float(torch.rand(()))


def load(pipe, **options):
    with sf.DataLoader2(pipe, **options) as loader:
        return list(loader)


def test_a_sharded_part_is_copied_into_each_worker_and_collected_in_turn():
    processes, numbers = zip(*load(WithProcess(Numbers(11).sharding_filter()), num_workers=2), strict=True)
    assert numbers == tuple(range(11))
    assert len(set(processes[0::2])) == len(set(processes[1::2])) == 1
    assert len({os.getpid(), *processes}) == 3


@pytest.mark.parametrize(
    "pipe",
    [
        Numbers(11),
        Numbers(11).sharding_filter(DISTRIBUTED),
        Through(Numbers(11).sharding_filter(), baggage=threading.Lock()),
        Holder(sharded=Numbers(5).sharding_filter(), whole=Numbers(6, 5)),
        Through(sf.IterableWrapper(range(11)).sharding_filter().sharding_round_robin_dispatch(MULTIPROCESSING)),
    ],
    ids=["unsharded", "by rank only", "unpicklable", "one path unsharded", "dispatched"],
)
def test_any_other_part_runs_once_in_the_rank_process(pipe):
    assert load(WithProcess(pipe), num_workers=2) == [(os.getpid(), number) for number in range(11)]


def test_a_dispatch_runs_its_upstream_once_and_later_stages_in_workers():
    pipe = sf.IterableWrapper(WithProcess(Numbers(40).sharding_filter())).sharding_round_robin_dispatch(MULTIPROCESSING)
    found = load(pipe.map(lambda pair: (*pair, os.getpid())), num_workers=2)
    assert [row[:2] for row in found] == [(os.getpid(), number) for number in range(40)]
    assert os.getpid() not in {row[2] for row in found}


@pytest.mark.parametrize("workers", [0, 2])
def test_stages_behind_it_see_each_item_before_the_next_is_made(workers, tmp_path):
    class Fleeting(IterDataPipe):
        def __iter__(self):
            for number in range(30):
                path = tmp_path / f"{os.getpid()}"
                path.write_text(str(number))
                yield path
                path.unlink()

    pipe = sf.IterableWrapper(Fleeting()).sharding_filter().map(lambda path: int(path.read_text()))
    assert load(pipe, num_workers=workers) == list(range(30))


@dataclass
class Box:
    value: int = 0


@pytest.mark.parametrize("workers", [0, 2])
def test_an_item_that_its_pipe_reuses_arrives_with_each_of_its_values(workers):
    class Reusing(Through):
        def __iter__(self):
            for number in self.source:
                self.baggage[0](number)
                yield self.baggage[1]

    array, box = np.zeros(1, int), Box()
    for change, item, read in (array.fill, array, lambda it: it[0]), (box.__init__, box, lambda it: it.value):
        with sf.DataLoader2(Reusing(Numbers(50).sharding_filter(), (change, item)), num_workers=workers) as loader:
            assert list(map(read, loader)) == list(range(50))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_spent_generator_is_an_error_and_not_an_empty_epoch(workers):
    for make in sf.IterableWrapper, lambda it: Through(sf.IterableWrapper(it).sharding_filter()):
        with sf.DataLoader2(make(number for number in range(5)), num_workers=workers) as loader:
            assert list(loader) == list(range(5))
            with pytest.raises(RuntimeError, match="spent"):
                list(loader)


def ours(count, first=0):
    return sf.IterableWrapper(range(first, first + count))


DEALT = {
    "two in a mixer": lambda: sf.mix([Numbers(25).sharding_filter(), ours(35, 25).sharding_filter()], [1, 2]),
    "two in a dict": lambda: Holder(a=Numbers(25).sharding_filter(), b=ours(35, 25).sharding_filter()),
    "by rank, then by worker": lambda: Numbers(60).sharding_filter(DISTRIBUTED).sharding_filter(MULTIPROCESSING),
    "theirs, then ours": lambda: (
        sf.IterableWrapper(Numbers(60).sharding_filter(DISTRIBUTED)).sharding_filter(MULTIPROCESSING).map(int)
    ),
    "their shuffle, their filter": lambda: Numbers(60).shuffle().sharding_filter(),
    "their shuffle, our filter": lambda: sf.IterableWrapper(Numbers(60).shuffle()).sharding_filter().map(int),
    "our shuffle, their filter": lambda: Through(ours(60).shuffle()).sharding_filter(),
    "our shuffle, our filter": lambda: sf.IterableWrapper(Through(ours(60).shuffle())).sharding_filter().map(int),
    "global draws, their filter": lambda: RandomOrder().sharding_filter().map(noisy).map(first_of),
    "global draws, our filter": lambda: sf.IterableWrapper(RandomOrder()).sharding_filter().map(noisy).map(first_of),
    "branches in a mixer": lambda: sf.mix(ours(60).sharding_filter().demux(2, lambda number: number % 3 % 2)),
}


def first_of(pair):
    return pair[0]


@pytest.mark.parametrize("workers", [0, 2])
def test_each_record_comes_once_however_the_parts_are_nested(workers):
    for name, make in DEALT.items():
        assert sorted(load(make(), num_workers=workers)) == list(range(60)), name
    first, second = run_ranks(2, lambda: {name: load(make(), num_workers=workers) for name, make in DEALT.items()})
    for name in DEALT:
        assert sorted(first[name] + second[name]) == list(range(60)), name


def test_no_sharding_point_over_files_or_two_on_a_path_is_refused_before_the_first_batch(tmp_path):
    (tmp_path / "a.txt").write_text("a")

    def on_rank():
        for pipe, message in [
            (torch_pipes.FileLister(str(tmp_path)), "no sharding_filter"),
            (sf.IterableWrapper([str(tmp_path)]).list_files_by_fsspec(), "no sharding_filter"),
            (Numbers(9).sharding_filter().sharding_filter(), "two sharding_filters"),
            (sf.IterableWrapper(Numbers(9).sharding_filter()).sharding_filter(), "two sharding_filters"),
        ]:
            with pytest.raises((ValueError, RuntimeError), match=message):
                next(iter(sf.DataLoader2(pipe, num_workers=2)))
        return True

    assert run_ranks(2, on_rank) == [True, True]


def test_draws_behind_the_sharding_point_differ_in_every_rank_worker_and_epoch():
    def on_rank():
        draws = []
        for pipe in Numbers(20).sharding_filter().map(noisy), Through(ours(20).sharding_filter().map(noisy)):
            with sf.DataLoader2(pipe, num_workers=2, seed=len(draws)) as loader:
                draws += [draw for _ in range(2) for _, draw in loader]
        return draws

    assert len({*chain(*run_ranks(2, on_rank))}) == 80


@pytest.mark.parametrize("workers", [0, 2])
def test_ranks_stay_in_step_and_resume_by_replay(workers):
    def batches():
        kept = Numbers(101).sharding_filter().filter(lambda number: number % 2 == 0 or number < 30)
        return kept.shuffle().map(noisy).batch(4).map(list)

    def on_rank():
        whole = load(batches(), num_workers=workers)
        with sf.DataLoader2(batches(), num_workers=workers) as loader:
            head, state = list(islice(loader, 3)), loader.state_dict()
        with sf.DataLoader2(batches(), num_workers=workers) as loader:
            loader.load_state_dict(state)
            assert head + list(loader) == whole
        with pytest.raises(sf.StateError, match="worker"):
            sf.DataLoader2(batches(), num_workers=1).load_state_dict(state)
        return whole

    first, second = run_ranks(2, on_rank)
    assert len(first) == len(second)
    assert sorted(number for batch in first + second for number, _ in batch) == [*range(30), *range(30, 101, 2)]


@pytest.mark.parametrize("workers", [0, 2])
def test_an_error_inside_it_reaches_every_rank(workers):
    def fail_at_seven(number):
        if number == 7:
            raise KeyError("seven")
        return number

    def on_rank():
        with pytest.raises((KeyError, sf.PeerError), match="seven"):
            load(Numbers(40).sharding_filter().map(fail_at_seven).batch(2), num_workers=workers)
        return True

    assert run_ranks(2, on_rank) == [True, True]


@pytest.mark.parametrize("wrap", [sf.IterableWrapper, lambda pipe: pipe], ids=["our filter", "their filter"])
@pytest.mark.parametrize("quiet_until", [0, 250])
def test_a_pipe_that_starts_to_draw_late_is_still_dealt_right(wrap, quiet_until):
    class Late(IterDataPipe):
        def __iter__(self):
            yield from range(300)
            left = list(range(300, 400))
            while left:  # an odd number of normals leaves NumPy a spare one
                draw = random.random() + np.random.randn() + float(torch.rand(()))
                yield left.pop(int(1000 * draw) % len(left))

    def stage(number):
        return (number, None) if number < quiet_until else (number, noisy(number)[1] + np.random.randn())

    found = load(wrap(Late()).sharding_filter().map(stage), num_workers=3)
    assert sorted(number for number, _ in found) == list(range(400))
    assert len({draw for _, draw in found} - {None}) == 400 - quiet_until


def test_the_users_pipes_are_left_unsharded():
    def on_rank():
        pipe = Numbers(10).sharding_filter()
        return len(load(pipe)), list(pipe), type(pipe.source_datapipe)

    assert run_ranks(2, on_rank) == [(5, list(range(10)), Numbers)] * 2


def test_a_subclass_with_an_iter_of_its_own_is_heeded():
    class Negated(sf.IterableWrapper):
        def __iter__(self):
            yield from (-number for number in super().__iter__())

    assert load(Negated(range(4))) == load(Negated(range(4)).map(int), num_workers=2) == [0, -1, -2, -3]
