import json
import random
import shutil
from itertools import islice
from pathlib import Path

import pytest
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import shardflow as sf
from tests.support.chains import make_rows, write_rows
from tests.support.ranks import run_ranks

FIXTURE = Path(__file__).parent / "state-v1"


def numbers(count=40, size=4):
    return sf.IterableWrapper(range(count)).shuffle().sharding_filter().map(abs).batch(size)


def resumed(dp, state, **options):
    loader = sf.DataLoader2(dp, **options)
    loader.load_state_dict(state)
    return loader


def take(loader, steps):
    return list(islice(loader, steps)), loader.state_dict()


def test_the_loop_goes_on_as_the_saved_one_would_have():
    loader = sf.DataLoader2(numbers(), seed=7, num_workers=2)
    fresh = loader.state_dict()
    inside = [(batch, loader.state_dict()) for batch in loader]
    after = loader.state_dict()
    first, second = [batch for batch, _ in inside], list(loader)
    for state, rest in (fresh, first), (inside[2][1], first[3:]), (inside[-1][1], []):
        again = resumed(numbers(), state)
        assert again.state_dict() == state
        assert (list(again), list(again)) == (rest, second)
    assert list(resumed(numbers(), after)) == second

    start, broken = take(loader, 3)
    iter(loader)
    assert loader.state_dict() == broken
    assert sorted(x for batch in start + list(resumed(numbers(), broken)) for x in batch) == list(range(40))
    assert len(list(loader)) == 10


def test_set_epoch_keeps_a_position_only_for_its_own_epoch():
    _, state = take(sf.DataLoader2(numbers()), 3)
    for epoch, steps in (0, 7), (1, 10):
        loader = resumed(numbers(), state)
        loader.set_epoch(epoch)
        assert len(list(loader)) == steps


def test_a_resume_does_not_read_the_epoch_again():
    seen = []
    dp = sf.IterableWrapper(range(10_000)).shuffle().filter(lambda x: not seen.append(x)).batch(10)
    _, state = take(sf.DataLoader2(dp), 900)
    seen.clear()
    assert len(list(resumed(dp, state))) == 100 and len(seen) < 1200


@pytest.mark.parametrize(("ranks", "size"), [(1, 12), (3, 4), (4, 3)])
@pytest.mark.parametrize("sort", [False, True])
def test_another_world_size_keeps_the_global_steps(ranks, size, sort):
    def chain(size):
        dp = sf.IterableWrapper(range(125)).shuffle().sharding_filter().map(lambda x: (x, random.random()))
        return (dp.global_sort(lambda r: r[1], layout="interleaved") if sort else dp).batch(size)

    def global_steps(results):
        return [sorted(record for batch in step for record in batch) for step in zip(*results, strict=True)]

    whole = global_steps(run_ranks(2, lambda: list(sf.DataLoader2(chain(6)))))
    state = run_ranks(2, lambda: take(sf.DataLoader2(chain(6)), 3)[1])[0]
    rest = global_steps(run_ranks(ranks, lambda: list(resumed(chain(size), state))))
    assert rest[:-2] == whole[3:-2]
    assert sorted(rest[-1] + rest[-2]) == sorted(whole[-1] + whole[-2])


def test_a_state_goes_through_torch_distributed_checkpoint(tmp_path):
    def rank():
        loader, again = sf.DataLoader2(numbers()), sf.DataLoader2(numbers())
        batches = iter(loader)
        next(batches)
        dcp.save({"loader": loader}, checkpoint_id=tmp_path)
        rest = list(batches)
        dcp.load({"loader": again}, checkpoint_id=tmp_path)
        assert list(again) == rest and len(rest) == 4

    run_ranks(2, rank)


def test_a_ranks_own_state_is_refused_on_another():
    dp = sf.IterableWrapper(range(10)).sharding_filter()
    states = run_ranks(2, lambda: take(sf.DataLoader2(dp), 2)[1])

    def rank():
        with pytest.raises(sf.StateError, match=f"belongs to rank {1 - dist.get_rank()} of 2, and this is rank"):
            resumed(dp, states[1 - dist.get_rank()])
        return list(resumed(dp, states[dist.get_rank()]))

    assert run_ranks(2, rank) == [[4, 6, 8], [5, 7, 9]]


def test_other_files_or_stages_are_refused_with_both_values(tmp_path):
    path = write_rows(tmp_path / "data", make_rows(30), [10])
    _, state = take(sf.DataLoader2(sf.read_parquet(path).batch(2).shuffle()), 2)
    moved = shutil.copytree(path, tmp_path / "moved")
    assert len(list(resumed(sf.read_parquet(moved).batch(2).shuffle(), state))) == 13

    with pytest.raises(sf.StateError, match=r"has batch\(\) where this chain has map\(dict\)"):
        resumed(sf.read_parquet(path).map(dict).batch(2).shuffle(), state)
    with pytest.raises(sf.StateError, match=r"batch\(2\), and this chain has 3"):
        resumed(sf.read_parquet(path).batch(3).shuffle(), state)
    write_rows(tmp_path / "data", make_rows(31), [10])
    with pytest.raises(sf.StateError, match=r"part-0.parquet \(\w+\) where this chain has part-0.parquet"):
        resumed(sf.read_parquet(path).batch(2).shuffle(), state)
    write_rows(tmp_path / "data", make_rows(31), [10, 5])
    with pytest.raises(sf.StateError, match=r"2 file\(s\) where this chain has 3 file"):
        resumed(sf.read_parquet(path).batch(2).shuffle(), state)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state: {**state, "version": 2}, "format version 2"),
        (lambda state: {**state, "state": state["state"][:-9]}, "damaged"),
        (lambda state: {**state, "state": state["state"].replace('"step":2', '"step":3')}, "checksum"),
        (lambda state: {"model": state}, r"keys \['model'\]"),
    ],
)
def test_a_damaged_or_newer_state_is_refused(damage, message):
    with pytest.raises(sf.StateError, match=message):
        resumed(numbers(), damage(take(sf.DataLoader2(numbers()), 2)[1]))


@pytest.mark.parametrize("subject", ["seed", "epoch", "position", "files", "batch size"])
def test_ranks_that_disagree_all_raise_before_the_first_batch(tmp_path, subject):
    paths = [write_rows(tmp_path / str(rank), make_rows(20 + rank), []) for rank in range(2)]

    def rank():
        odd = {subject} if dist.get_rank() else set()
        dp = sf.read_parquet(paths["files" in odd]).sharding_filter().batch(2 + ("batch size" in odd))
        loader = sf.DataLoader2(dp, seed=int("seed" in odd))
        state = take(loader, 1)[1] if subject == "position" else None
        loader.set_epoch(int("epoch" in odd))
        if "position" in odd:
            loader.load_state_dict(state)
        with pytest.raises(sf.PeerError, match=f"disagree on the {subject}.*rank 0 has .*rank 1 has"):
            next(iter(loader))

    run_ranks(2, rank)


def fixture_chains():
    """Between them they hold every kind of cursor. The states were saved on 2 ranks after 3 steps."""
    rows = sf.read_parquet(FIXTURE / "rows")
    noisy = sf.IterableWrapper(make_rows(70)).shuffle().map(lambda row: {**row, "key": random.randrange(99)})
    tars = sf.read_webdataset(FIXTURE / "tars").shuffle(buffer_size=8).sharding_filter()
    mixed = sf.mix([rows.shuffle(buffer_size=9), noisy.cycle(2)], [1, 2]).sharding_filter()
    ordered = rows.sharding_filter().global_sort("key", layout="interleaved")
    return {
        "shuffled": rows.shuffle(buffer_size=9).sharding_filter().batch(4),
        "mixed": mixed.filter(lambda row: row["key"] != 3).pack(12, "tokens").shuffle(buffer_size=5).batch(2),
        "steps": ordered.batch_by_tokens(24, "tokens").shuffle(),
        "tars": tars.map(lambda sample: sample["__key__"]).batch(3),
    }


@pytest.mark.parametrize("name", ["shuffled", "mixed", "steps", "tars"])
def test_states_of_format_version_1_resume_as_they_always_did(name):
    saved = json.loads((FIXTURE / "states.json").read_text())[name]
    assert run_ranks(2, lambda: list(resumed(fixture_chains()[name], saved["state"]))) == saved["rest"]
