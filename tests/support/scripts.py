"""Run a program as a user would, alone or as torchrun's ranks, in processes that need not import torch again."""

import os
import runpy
import socket
import sys
import tempfile
import traceback
from pathlib import Path
from typing import NamedTuple

import torch.distributed as dist

from tests.support.ranks import run_ranks

ROOT = Path(__file__).parents[2]


class Ran(NamedTuple):
    status: int
    out: str
    err: str


def run_script(path, *arguments, ranks=None):
    """What `python path arguments` printed or, with `ranks`, what each did in the environment that torchrun sets."""

    def script():
        sys.argv[:] = map(str, [path, *arguments])
        sys.path.insert(0, str(Path(path).parent))
        runpy.run_path(str(path), run_name="__main__")

    results = run_program(script, ranks=ranks)
    assert not any(result.status for result in results), "\n".join(result.err for result in results)
    return "".join(result.out for result in results)


def run_program(program, *, ranks=None, timeout=180):
    """Each process's `Ran`. `program()` starts with no process group, and returns its exit status."""
    port = free_port()
    return run_ranks(ranks or 1, _as_program, program, ranks and port, fresh=True, timeout=timeout)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def _as_program(program, port):
    dist.barrier()
    dist.destroy_process_group()
    if port:
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    else:
        for name in "RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE":
            del os.environ[name]
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        os.dup2(out.fileno(), 1)
        os.dup2(err.fileno(), 2)
        try:
            status = program() or 0
        except SystemExit as exit:
            status = exit.code or 0
        except Exception:
            traceback.print_exc()
            status = 1
        for stream in sys.stdout, sys.stderr, out, err:
            stream.flush()
        out.seek(0)
        err.seek(0)
        return Ran(status, out.read(), err.read())
