import pytest

from tests.support.scripts import ROOT, run_script

ALONE = {
    "equal_steps": ["7 steps on this rank, 55 records on all"],
    "find_the_bottleneck": ["bottleneck: map(augment)"],
    "from_torchdata": [str(list(range(0, 100, 10)))],
    "mix_sources": ["{'web': '0.8', 'books': '0.2'}"],
    "pack_documents": ["tokens: [[11, 12, 13, 99, 21, 22, 23, 24], [25, 99, 31, 99, 0, 0, 0, 0]]"],
    "reduce_metrics": ["count 101, mean 50.0, std 29.15, max 100"],
    "resume_mid_epoch": ["the other 7 are the same: True"],
    "sharded_tensors": ["[0.0, 1.0, 2.0, 3.0, 4.0]", "mean 2.0, variance 2.5", "adds up to 1.000"],
    "sort_across_ranks": [f"contiguous on rank 0: {list(range(10))}"],
    "token_batches": ["shuffled: 47% padding", "sorted: 1% padding"],
    "transform_parquet": ["[{'text': 'a shard', 'length': 7}, {'text': 'flow', 'length': 4}]"],
    "webdataset_images": ["torch.Size([48, 3, 32, 32]) torch.uint8 torch.Size([48])\n" * 2],
}
ON_TWO_RANKS = {
    "reduce_metrics": ["count 101, mean 50.0, std 29.15, max 100\n" * 2],
    "sharded_tensors": ["rank 0: [0.0, 1.0, 2.0]", "rank 1: [3.0, 4.0]", "mean 2.0, variance 2.5", "up to 1.000"],
    "sort_across_ranks": ["contiguous on rank 1: [5, 6, 7, 8, 9]", "interleaved on rank 1: [1, 3, 5, 7, 9]"],
}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    assert not list(tmp_path.iterdir())


def printed(name, ranks=None):
    return run_script(ROOT / "examples" / f"{name}.py", ranks=ranks)


@pytest.mark.parametrize("name", sorted(path.stem for path in ROOT.glob("examples/*.py")))
def test_every_example_prints_what_it_promises(name):
    output = printed(name)
    assert all(text in output for text in ALONE[name]), output


@pytest.mark.parametrize("name", ON_TWO_RANKS)
def test_examples_for_torchrun_work_on_two_ranks(name):
    output = printed(name, ranks=2)
    assert all(text in output for text in ON_TWO_RANKS[name]), output


def test_the_equal_steps_example_takes_equal_steps_on_two_ranks():
    first, second = printed("equal_steps", ranks=2).splitlines()
    assert first == second and first.endswith("55 records on all")
