"""A sort kept in a folder is served whole and only to the sort that it came from."""

import fcntl
import shutil
from pathlib import Path

import pyarrow as pa
import pytest

from shardflow.distributed.peers import Peers
from tests.sort.oracle import blocks_of, by_share, dealt, records_in, sort_blocks, sort_on_this_rank
from tests.support.ranks import run_ranks

TABLE = pa.table({"key": [3, 1, None, 2, 1], "text": list("abcde")})
EXPECTED = [TABLE.to_pylist()[i] for i in (1, 4, 3, 0, 2)]


def never_read(*_):
    raise AssertionError("the input was read")
    yield


def cached(folder, blocks, identity="files", **arguments):
    return sort_blocks(blocks, identity=identity, cache=folder, **{"key": "key"} | arguments)


def test_a_second_sort_opens_the_result_without_reading(tmp_path):
    first, second = cached(tmp_path / "new", blocks_of(TABLE)), cached(tmp_path / "new", never_read())
    assert records_in(first) == records_in(second) == EXPECTED
    assert (second.total, second.record_bytes, second.source(0).schema) == (5, first.record_bytes, TABLE.schema)


@pytest.mark.parametrize("records", [[], [(2, "a"), (1, [])], ["b", "a"]])
def test_python_records_and_no_records_are_cached(tmp_path, records):
    cached(tmp_path, blocks_of(records), key=None)
    assert records_in(cached(tmp_path, never_read(), key=None)) == sorted(records)


@pytest.mark.parametrize(
    "change", [{"identity": "others"}, {"identity": None}, {"descending": True}, {"key": "text"}, {"shares": 2}]
)
def test_another_sort_is_never_served(tmp_path, change):
    cached(tmp_path, blocks_of(TABLE))
    with pytest.raises(AssertionError, match="was read"):
        cached(tmp_path, never_read(), **change)


@pytest.mark.parametrize("keep", [0, 10, 300, -1])
def test_a_cut_file_is_sorted_again(tmp_path, keep):
    cached(tmp_path, blocks_of(TABLE))
    (file,) = tmp_path.iterdir()
    file.write_bytes(file.read_bytes()[:keep])
    assert records_in(cached(tmp_path, blocks_of(TABLE))) == records_in(cached(tmp_path, never_read())) == EXPECTED


def test_the_same_shares_are_served_to_another_number_of_ranks(tmp_path):
    arguments = {"key": "key", "cache": tmp_path, "identity": "files", "shares": 4, "layout": "interleaved"}
    run_ranks(4, sort_on_this_rank, lambda *me: blocks_of(TABLE, *me, rows=1), arguments)
    assert by_share(run_ranks(2, sort_on_this_rank, never_read, arguments)) == dealt(EXPECTED, 4, "interleaved")


def test_shares_of_two_jobs_are_never_mixed(tmp_path):
    def job(folder, records):
        peers = Peers.connect()
        result = cached(folder, blocks_of(records, peers.rank, 2), peers=peers, key=None)
        return records_in(result, peers.rank)

    run_ranks(2, job, tmp_path / "one", [1, 2])
    run_ranks(2, job, tmp_path / "other", [3, 4])  # as if a map before the sort drew other numbers
    shutil.copy(max((tmp_path / "other").iterdir()), tmp_path / "one")
    assert run_ranks(2, job, tmp_path / "one", [5, 6]) == [[5], [6]]


def test_ranks_may_each_have_a_folder_and_one_may_lose_it(tmp_path):
    def job(make_blocks):
        peers = Peers.connect()
        return records_in(cached(tmp_path / str(peers.rank), make_blocks(peers.rank), peers=peers), peers.rank)

    def own_blocks(rank):
        return blocks_of(TABLE, rank, 2, rows=2)

    assert run_ranks(2, job, own_blocks) == run_ranks(2, job, never_read) == dealt(EXPECTED, 2)
    shutil.rmtree(tmp_path / "1")
    assert run_ranks(2, job, own_blocks) == dealt(EXPECTED, 2)


def test_what_a_killed_job_was_writing_is_removed_and_a_living_one_is_left_alone(tmp_path):
    killed, living = tmp_path / ".sort-v1-a.partial", tmp_path / ".sort-v1-b.partial"
    killed.write_bytes(b"half"), living.write_bytes(b"half")
    with open(living) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        cached(tmp_path, blocks_of(TABLE))
    assert list(tmp_path.glob(".*")) == [living]


def test_a_cache_of_version_1_is_opened():
    assert records_in(cached(Path(__file__).parent / "cache_v1", never_read())) == EXPECTED
