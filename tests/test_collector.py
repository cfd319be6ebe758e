import gc

import pytest

from shardflow.collector import collector_paused


@pytest.fixture
def collections():
    """The generation of each collection."""
    seen = []
    gc.collect()
    gc.callbacks.append(lambda phase, info: phase == "start" and seen.append(info["generation"]))
    yield seen
    gc.callbacks.pop()
    gc.enable()


def test_blocks_of_records_that_come_and_go_set_off_no_full_collection(collections):
    for _ in range(400):
        with collector_paused():
            records = [[number] for number in range(20_000)]
        assert set(records[0]) == {0}  # a new container, at which the collector looks whether it is due
        del records
    assert collections and 2 not in collections and gc.isenabled()


def test_a_collector_that_the_user_turned_off_stays_off(collections):
    gc.disable()
    for _ in range(20):
        gc.collect(0)
    with collector_paused():
        pass
    assert collections == [0] * 20 and not gc.isenabled()
