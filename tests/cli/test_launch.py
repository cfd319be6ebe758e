import os
import signal
import tempfile
import time
from pathlib import Path

import psutil
import pytest
import torch.distributed as dist

import shardflow as sf
from shardflow.distributed.launch import exit_on_sigterm, on_ranks
from tests.support.scripts import run_program


def launched(work, folder):
    """What a launcher of three ranks returns or raises. It must leave no process and no file."""

    def launcher():
        tempfile.tempdir = str(folder)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            with exit_on_sigterm():
                print(on_ranks(work, 3))
        except BaseException as error:
            print(type(error).__name__, error)
        assert not psutil.Process().children(recursive=True)

    (ran,) = run_program(launcher)
    assert (ran.status, ran.err) == (0, "") and not list(folder.iterdir())
    return ran.out


def test_the_result_is_rank_0s(tmp_path):
    assert launched(lambda: (dist.get_rank(), sf.all_reduce(dist.get_rank(), "sum")), tmp_path) == "(0, 3)\n"


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        (lambda: int("x"), "ValueError invalid literal"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "RuntimeError rank 2 was killed by SIGKILL"),
    ],
)
def test_the_first_fault_is_raised_and_not_what_it_did_to_the_others(fault, expected, tmp_path):
    def work():
        dist.barrier()  # gloo logs a line of its own if a rank dies while another is still connecting
        return fault() if dist.get_rank() == 2 else dist.barrier()

    assert launched(work, tmp_path).startswith(expected)


@pytest.mark.parametrize(("number", "expected"), [(signal.SIGINT, "KeyboardInterrupt"), (signal.SIGTERM, "SystemExit")])
def test_a_signal_lets_every_rank_clean_up(number, expected, tmp_path):
    def work():
        with tempfile.TemporaryDirectory():
            dist.barrier()
            if dist.get_rank() == 0:
                os.kill(os.getppid(), number)
            time.sleep(100)

    assert launched(work, tmp_path).startswith(expected)


def test_ranks_end_with_a_killed_launcher(tmp_path):
    def work():
        Path(tmp_path, f"{os.getpid()}.pid").touch()
        dist.barrier()
        if dist.get_rank() == 0:
            os.kill(os.getppid(), signal.SIGKILL)
        time.sleep(100)

    def is_running(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    def outlive_a_launcher():
        tempfile.tempdir = str(tmp_path)
        if not (launcher := os.fork()):
            on_ranks(work, 2)
        os.waitpid(launcher, 0)
        pids = [int(file.stem) for file in tmp_path.glob("*.pid")]
        while any(map(is_running, pids)):
            time.sleep(0.05)
        print(len(pids))

    assert run_program(outlive_a_launcher, timeout=60)[0].out == "2\n"
