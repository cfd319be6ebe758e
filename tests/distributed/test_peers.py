import gc
import os
import signal
import subprocess
import sys
import time
import traceback

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist

from shardflow import wire
from shardflow.distributed.peers import Peers, membership
from shardflow.errors import PeerError
from tests.support.ranks import Died, run_ranks

OPERATIONS = {
    "gather": lambda peers: peers.gather(1),
    "exchange": lambda peers: peers.exchange([bytes(100_000)] * peers.size),
    "sum": lambda peers: peers.sum(np.arange(5000)),
    "wait_for_all": lambda peers: (peers.arrive(), peers.wait_for_all()),
}


def outcome(call, *args):
    try:
        return call(*args)
    except Exception as error:
        return error


def payload(sender, receiver):
    length = [0, 1, 1984, 1985, 300_000][(2 * sender + receiver) % 5]
    return np.random.default_rng([sender, receiver]).bytes(length)


def test_one_rank_needs_no_process_group():
    peers = Peers.connect()
    assert membership() == (peers.rank, peers.size) == (0, 1)
    assert peers.gather("x") == ["x"]
    assert peers.exchange([b"abc"]) == [b"abc"]
    assert peers.sum(np.arange(3)).tolist() == peers.maximum(np.arange(3)).tolist() == [0, 1, 2]
    peers.arrive()
    peers.wait_for_all()
    peers.leave()
    assert peers.renew().gather(2) == [2]


@pytest.mark.parametrize("world_size", [2, 3, 4])
def test_operations_deliver_every_byte(world_size):
    def work():
        peers = Peers.connect()
        ranks = range(peers.size)
        assert peers.gather({"rank": peers.rank}) == [{"rank": rank} for rank in ranks]
        assert peers.gather("x" * 50_000 * peers.rank) == ["x" * 50_000 * rank for rank in ranks]
        received = peers.exchange([payload(peers.rank, rank) or None for rank in ranks])
        assert not any(view.readonly for view in received)
        tensors = peers.exchange([wire.pack(torch.full((rank * 900,), peers.rank)) for rank in ranks])
        assert [wire.decode(each).tolist() for each in tensors] == [[rank] * 900 * peers.rank for rank in ranks]
        for shape in [(), (0,), (2, 3), (4000,)]:
            mine = np.full(shape, 2**60 + peers.rank)
            assert np.array_equal(peers.maximum(mine), np.full(shape, 2**60 + ranks[-1]))
            assert np.array_equal(peers.sum(mine), np.full(shape, 2**60 * peers.size + sum(ranks)))
            assert (mine == 2**60 + peers.rank).all()
        peers.close()
        return [bytes(view) for view in received]

    ranks = range(world_size)
    assert run_ranks(world_size, work) == [[payload(sender, rank) for sender in ranks] for rank in ranks]


@pytest.mark.big
def test_a_message_may_exceed_two_gibibytes():
    def work():
        peers = Peers.connect()
        data = np.arange(2**28 + 1000)
        received = peers.exchange([None, data] if peers.rank == 0 else [None, None])
        return np.array_equal(np.frombuffer(received[0], np.int64), data)

    assert run_ranks(2, work, fresh=True, timeout=200) == [False, True]


def test_only_the_members_of_a_group_take_part():
    def work():
        rank = dist.get_rank()
        groups = [dist.new_group([0, 2]), dist.new_group([1, 3])]
        with pytest.raises(ValueError, match=f"rank {rank} is not a member"):
            Peers.connect(groups[1 - rank % 2])
        if rank % 2:
            Peers.connect(groups[1]).close()
        peers = Peers.connect(groups[rank % 2])
        peers.leave()
        return peers.rank, peers.renew().gather(rank)

    assert run_ranks(4, work, fresh=True) == [(0, [0, 2]), (0, [1, 3]), (1, [0, 2]), (1, [1, 3])]


def test_a_group_that_cannot_send_cpu_tensors_still_gets_a_channel():
    def work():
        group = dist.new_group(backend="cuda:gloo")
        time.sleep(0.7 * dist.get_rank())
        return Peers.connect(group).gather(dist.get_rank())

    assert run_ranks(2, work, fresh=True) == [[0, 1]] * 2


@pytest.mark.parametrize("operation", OPERATIONS)
def test_a_failure_is_raised_on_every_rank_while_the_failed_rank_lives(operation):
    def read_a_column():
        time.sleep(0.05)
        raise KeyError("no such column")

    def work():
        peers = Peers.connect()
        if peers.rank == 1:
            with pytest.raises(KeyError), peers.guard():
                read_a_column()
        time.sleep(0.2 * (peers.rank == 2))
        error = outcome(OPERATIONS[operation], peers)
        dist.barrier()  # the user's group is unharmed
        return error, "".join(traceback.format_exception(error)), peers.is_open, peers.renew().gather(peers.rank)

    for error, trace, is_open, renewed in run_ranks(3, work):
        assert type(error) is KeyError and error.args == ("no such column",)
        assert error.__notes__ == ["[raised in rank 1]"]
        assert "in read_a_column" in trace
        assert not is_open and renewed == [0, 1, 2]


@pytest.mark.parametrize("operation", OPERATIONS)
def test_a_rank_that_leaves_the_loop_is_named(operation):
    def work():
        peers = Peers.connect()

        def epoch():
            with peers.guard():
                yield

        if peers.rank == 2:
            iterator = epoch()
            next(iterator)
            return iterator.close()
        time.sleep(0.1 * peers.rank)
        peers.check()
        return outcome(OPERATIONS[operation], peers)

    for error in run_ranks(3, work)[:2]:
        assert isinstance(error, PeerError) and "rank 2 left the loop early" in str(error)


@pytest.mark.parametrize("operation", OPERATIONS)
def test_a_killed_rank_is_named(operation):
    def work():
        peers = Peers.connect()
        if peers.rank == 1:
            time.sleep(0.1)
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(0.2 * (peers.rank == 2))
        OPERATIONS[operation](peers)

    first, killed, late = run_ranks(3, work, fresh=True, errors="return")
    assert killed == Died(1)
    for error in (first, late):
        assert isinstance(error, PeerError) and "rank 1 died" in str(error)


@pytest.mark.parametrize("operation", ["gather", "wait_for_all"])
def test_a_silent_rank_is_named_at_the_timeout(operation):
    def work():
        peers = Peers.connect(timeout=2)
        error = outcome(OPERATIONS[operation], peers) if peers.rank != 1 else None
        dist.barrier()
        return error

    for error in run_ranks(3, work)[::2]:
        assert isinstance(error, PeerError) and "rank 1 did not answer within 2 s" in str(error)


def test_a_rank_that_stalls_during_a_transfer_does_not_hold_the_others():
    def work():
        peers = Peers.connect(timeout=2)
        pids = peers.gather(os.getpid())
        if peers.rank == 1:
            wire.allocate = lambda _: os.kill(os.getpid(), signal.SIGSTOP)
        error = outcome(peers.exchange, [bytearray(1 << 20)] * 2)
        os.kill(pids[1], signal.SIGKILL)
        return error

    error, _ = run_ranks(2, work, fresh=True, errors="return")
    assert isinstance(error, PeerError) and "did not answer" in str(error)


@pytest.mark.parametrize("dead", [0, 1])
def test_connecting_notices_a_rank_that_is_already_dead(dead):
    def work():
        if dist.get_rank() == dead:
            time.sleep(0.1)
            os._exit(1)
        Peers.connect()

    error = run_ranks(2, work, fresh=True, errors="return")[1 - dead]
    assert isinstance(error, PeerError) and f"rank {dead} died" in str(error)


@pytest.mark.parametrize("early", [0, 1])
def test_connecting_works_after_one_rank_gave_up_waiting(early):
    def work():
        if dist.get_rank() == early:
            with pytest.raises(PeerError, match=r"did not join within 0\.2 s"):
                Peers.connect(timeout=0.2)
        dist.barrier()
        time.sleep(0.1 * (dist.get_rank() == early))
        return Peers.connect().gather(1)

    assert run_ranks(2, work) == [[1, 1]] * 2


def test_an_operation_that_all_joined_completes_although_ranks_leave_at_once():
    def work():
        peers, completed = Peers.connect(), 0
        for operation in list(OPERATIONS.values()) * 5:
            peers = peers.renew()
            operation(peers)
            peers.leave()
            completed += 1
        return completed

    assert run_ranks(4, work) == [20] * 4


def test_a_rank_that_arrived_and_exited_counts_as_arrived():
    def work():
        peers = Peers.connect()
        for _ in range(3):
            peers.arrive()
            peers.wait_for_all()
        time.sleep(0.4 * peers.rank)
        peers.arrive()
        if peers.rank == 0:
            os._exit(0)
        peers.wait_for_all()
        return "done"

    assert run_ranks(3, work, fresh=True, errors="return") == [Died(0), "done", "done"]


def test_check_raises_a_failure_without_an_operation():
    def work():
        peers = Peers.connect()
        if peers.rank == 0:
            return peers.fail(OSError("disk full"))
        with pytest.raises(OSError, match=r"disk full \[raised in rank 0\]"):
            while True:
                peers.check()
        return peers.is_open

    assert run_ranks(2, work) == [None, False]


def test_an_error_that_carries_much_data_keeps_its_type():
    def work():
        peers = Peers.connect()
        if peers.rank == 0:
            peers.fail(ValueError("bad record " + os.urandom(200_000).hex()))
        return outcome(peers.gather, 1)

    error = run_ranks(2, work)[1]
    assert type(error) is ValueError and str(error).startswith("bad record")


def test_renew_keeps_a_sound_channel_and_replaces_one_that_a_rank_left():
    def work():
        first = Peers.connect()
        second = first.renew()
        if first.rank == 1:
            first.leave()
        third = second.renew()
        if third.rank == 0:
            third.arrive()
        fourth = third.renew()
        return second is first, third is second, fourth is third, fourth.gather(fourth.rank)

    assert run_ranks(3, work) == [(True, False, False, [0, 1, 2])] * 3


def test_a_rank_that_went_on_to_the_next_epoch_has_left_this_one():
    def work():
        peers = Peers.connect()
        error = outcome(peers.gather, 1) if peers.rank else None
        return str(error), peers.renew().gather(peers.rank)

    (_, first), (error, second) = run_ranks(2, work)
    assert "rank 0 left the loop early" in error and first == second == [0, 1]


def test_ranks_that_are_out_of_step_get_an_error_and_not_an_abort():
    def work():
        peers = Peers.connect()
        shapes = outcome(peers.sum, np.arange(1000 + 1000 * peers.rank))
        peers = peers.renew()
        return str(shapes), str(outcome(OPERATIONS["exchange" if peers.rank else "gather"], peers))

    for shapes, operations in run_ranks(2, work):
        assert "different shapes" in shapes and "different point" in operations


def test_a_signal_interrupts_a_wait_and_the_others_hear_of_it():
    def work():
        peers = Peers.connect()
        if peers.rank == 0:
            signal.signal(signal.SIGALRM, signal.default_int_handler)
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            with pytest.raises(KeyboardInterrupt):
                peers.gather(1)
        dist.barrier()
        return str(outcome(peers.gather, 1))

    assert run_ranks(2, work, fresh=True)[1] == "KeyboardInterrupt [raised in rank 0]"


def test_connecting_again_and_again_leaks_nothing():
    def work():
        process, counts = psutil.Process(), []
        kept = []  # errors hold their frames, and so whatever those held
        for attempt in range(12):
            peers = Peers.connect()
            OPERATIONS["exchange"](peers)
            if attempt % 3 == 0 and peers.rank == 0:
                time.sleep(0.01)
                peers.fail(ValueError())
            elif attempt % 3 == 0:
                kept.append(outcome(peers.gather, 1))
            elif attempt % 3 == 1:
                peers.close()
                kept.append(peers)
            del peers
            counts.append((process.num_fds(), process.num_threads()))
        return counts

    for counts in run_ranks(2, work, fresh=True):
        assert min(fds for fds, _ in counts[-3:]) <= max(fds for fds, _ in counts[:3])
        assert min(threads for _, threads in counts[-3:]) <= max(threads for _, threads in counts[:3])


def test_a_forked_child_that_drops_the_channel_does_not_disturb_it():
    def work():
        peers = Peers.connect()
        if (child := os.fork()) == 0:
            del peers
            gc.collect()
            os._exit(0)
        return os.waitpid(child, 0)[1], peers.gather(peers.rank)

    assert run_ranks(2, work) == [(0, [0, 1])] * 2


# Rank 0 hosts the store. It fails and exits without closing anything, while rank 1 is still busy.
EXITING_JOB = """
import os, socket, sys, time
import torch.distributed as dist
from shardflow.distributed.peers import Peers

listener = socket.create_server(("127.0.0.1", 0))
port = listener.getsockname()[1]
rank = int((child := os.fork()) != 0)
store = dist.TCPStore("127.0.0.1", port, 2, rank == 0, master_listen_fd=None if rank else listener.detach())
for attempt in "ab":
    if dist.is_initialized():
        dist.destroy_process_group()
    dist.init_process_group("gloo", store=dist.PrefixStore(attempt, store), rank=rank, world_size=2)
    train, validation = Peers.connect(), Peers.connect()
train.exchange([bytes(1 << 20)] * 2)
if rank == 0:
    train.fail(LookupError("first cause"))
    sys.exit()
print("status", os.waitpid(child, 0)[1])
try:
    train.gather(1)
except LookupError as error:
    print(error)
"""


def test_ranks_exit_cleanly_without_closing_and_their_errors_outlive_them():
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    job = subprocess.run(
        [sys.executable, "-c", EXITING_JOB], env=environment, capture_output=True, text=True, timeout=120
    )
    assert (job.returncode, job.stdout) == (0, "status 0\nfirst cause [raised in rank 0]\n"), job.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="the batch policy is Linux's")
def test_only_the_connections_own_threads_get_the_batch_policy():
    def rank():
        before = {thread.id for thread in psutil.Process().threads()}
        peers = Peers.connect()
        started = {thread.id for thread in psutil.Process().threads()} - before
        policies = set(map(os.sched_getscheduler, before)), set(map(os.sched_getscheduler, started))
        peers.gather(None)
        return policies

    assert run_ranks(2, rank) == [({os.SCHED_OTHER}, {os.SCHED_BATCH})] * 2
