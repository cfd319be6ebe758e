"""Promise 6: no hang, and nothing left behind."""

import gc
import os
import signal
import subprocess
import sys
import time
import traceback
from itertools import islice

import psutil
import pytest
import torch
import torch.distributed as dist

import shardflow as sf
from tests.support.ranks import Died, run_ranks

CHAINS = {
    "counted": lambda dp: dp.batch(4),
    "voted": lambda dp: dp.filter(lambda _: True).batch(4),
    "unbatched": lambda dp: dp,
    "uncounted": lambda dp: dp.filter(lambda _: True),
    "sorted": lambda dp: dp.global_sort().batch(4),
}


def fail_on_41(x):
    if x == 41:
        raise ZeroDivisionError("no such record")
    return x


def die_on_41(x):
    return os.kill(os.getpid(), signal.SIGKILL) if x == 41 else x


def source(count=42):
    return sf.IterableWrapper(range(count)).sharding_filter()


@pytest.mark.parametrize("workers", [0, 2])
def test_an_error_comes_in_order_with_its_traceback_stage_and_record(workers):
    seen = []
    with pytest.raises(ZeroDivisionError, match=r"no such record.*map\(fail_on_41\).*record 41") as caught:
        seen.extend(sf.DataLoader2(source(99).map(fail_on_41), num_workers=workers))
    assert 'raise ZeroDivisionError("no such record")' in "".join(traceback.format_exception(caught.value))
    assert seen == list(range(41))


@pytest.mark.parametrize("chain", CHAINS)
@pytest.mark.parametrize(("fault", "error"), [(fail_on_41, ZeroDivisionError), (die_on_41, sf.WorkerError)])
def test_one_ranks_error_is_raised_on_all_and_the_state_still_answers(chain, fault, error):
    def rank():
        with sf.DataLoader2(CHAINS[chain](source().map(fault)), num_workers=1) as loader:
            for _ in range(2):
                with pytest.raises(error, match=r"no such record|killed by SIGKILL"):
                    list(loader)
                assert loader.state_dict()["version"] == 1
                dist.barrier()  # the failed rank is alive, and the user's group unharmed

    run_ranks(2, rank, timeout=30)


def test_a_missing_file_on_one_rank_is_raised_on_all(tmp_path):
    from tests.support.chains import make_rows, write_rows

    paths = write_rows(tmp_path, make_rows(9), []), tmp_path / "absent.parquet"

    def rank():
        with pytest.raises(FileNotFoundError, match=r"absent\.parquet"):
            list(sf.DataLoader2(sf.read_parquet(paths[dist.get_rank()]).sharding_filter().batch(2)))
        dist.barrier()

    run_ranks(2, rank, timeout=30)


@pytest.mark.parametrize("chain", ["counted", "voted"])
def test_a_rank_that_breaks_is_an_error_on_those_that_wait_and_the_next_epoch_works(chain):
    def rank():
        loader = sf.DataLoader2(CHAINS[chain](source(100_000)))
        if dist.get_rank():
            next(iter(loader))
        else:
            with pytest.raises(sf.PeerError, match="rank 1"):
                list(loader)
        dist.barrier()
        return len(list(loader))

    assert run_ranks(2, rank, timeout=30) == [12_500, 12_500]


@pytest.mark.parametrize("chain", ["counted", "voted"])
def test_a_killed_rank_is_an_error_on_the_others_and_its_workers_go(chain, tmp_path):
    def rank():
        loader = sf.DataLoader2(CHAINS[chain](source(100_000).map(abs)), num_workers=2)
        for step, _ in enumerate(loader):
            if step == 2 and dist.get_rank() == 1:
                (tmp_path / "workers").write_text(" ".join(str(each.pid) for each in psutil.Process().children()))
                os.kill(os.getpid(), signal.SIGKILL)

    survivor, victim = run_ranks(2, rank, fresh=True, errors="return", timeout=30)
    assert isinstance(survivor, sf.PeerError) and victim == Died(1)
    assert_gone(map(int, (tmp_path / "workers").read_text().split()))


def assert_gone(pids):
    def is_alive(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    pids, deadline = list(pids), time.monotonic() + 20
    assert len(pids) == 2
    while any(map(is_alive, pids)):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_a_late_rank_is_waited_for():
    def rank():
        time.sleep(2 * dist.get_rank())
        return list(sf.DataLoader2(source(6).global_sort(descending=True)))

    assert run_ranks(2, rank) == [[5, 4, 3], [2, 1, 0]]


def test_a_stuck_worker_is_an_error_at_the_timeout():
    with pytest.raises(sf.WorkerError, match=r"no result in 0\.3 s"):
        list(sf.DataLoader2(source().map(lambda _: time.sleep(60)), num_workers=1, timeout=0.3))


def test_breaking_and_alternating_loaders_leak_nothing():
    def rank():
        me, samples = psutil.Process(), []
        training = sf.DataLoader2(source(200).shuffle().filter(lambda x: x != 3).batch(4), num_workers=2)
        validation = sf.DataLoader2(source(50).map(lambda x: torch.full((999,), x)).batch(5).collate(), num_workers=1)
        for _ in range(20):
            assert len(list(islice(training, 2))) == 2
            assert (len(list(training)), len(list(validation))) == (25, 5)
            samples.append((len(me.children()), me.num_fds(), me.num_threads(), me.memory_info().rss))
        del training, validation
        gc.collect()
        return samples, len(me.children())

    for samples, children in run_ranks(2, rank, fresh=True):
        (processes, descriptors, threads, memory), late = samples[3], samples[-3:]
        assert processes == 3 == late[-1][0] and children == 0
        assert min(each[1] for each in late) <= descriptors + 2 and min(each[2] for each in late) <= threads + 2
        assert late[-1][3] < memory + (30 << 20)


def test_an_older_iterator_raises_rather_than_ending_short():
    loader = sf.DataLoader2(source())
    older, unused = iter(loader), iter(loader)
    next(older)
    assert len(list(loader)) == 42
    with pytest.raises(RuntimeError, match="newer iterator"):
        next(older)
    assert len(list(unused)) == 42


TRAINER = """
import os, signal, sys, time, psutil, shardflow as sf
signal.signal(signal.SIGINT, signal.default_int_handler)
loader = sf.DataLoader2(sf.IterableWrapper(range(99)).map(lambda x: time.sleep(60 * (x > 2)) or x), num_workers=2)
try:
    for x in loader:
        if x == 2:
            print(*(child.pid for child in psutil.Process().children()), flush=True)
except KeyboardInterrupt:
    print('"step":3' in loader.state_dict()["state"])
"""


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_ctrl_c_and_sigterm_leave_no_worker(stop):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen([sys.executable, "-c", TRAINER], **options) as trainer:
        workers = trainer.stdout.readline().split()
        (os.killpg if stop == signal.SIGINT else os.kill)(trainer.pid, stop)
        assert trainer.communicate(timeout=30) == ("True\n" if stop == signal.SIGINT else "", "")
    assert_gone(map(int, workers))


def test_workers_need_no_room_in_dev_shm():
    script = """
import numpy as np, shardflow as sf
dp = sf.IterableWrapper(range(24)).map(lambda i: np.full(1 << 20, i)).batch(12).collate()
print([batch.sum().item() >> 20 for batch in sf.DataLoader2(dp, num_workers=2)])
"""
    confined = ["unshare", "-m", "sh", "-c", 'mount -t tmpfs -o size=1m none /dev/shm && exec "$@"', "sh"]
    if sys.platform != "linux" or subprocess.run([*confined, "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    assert subprocess.check_output([*confined, sys.executable, "-c", script], text=True) == "[66, 210]\n"
