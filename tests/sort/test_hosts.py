"""`torchrun --nnodes` on hosts that share a cable and a host name, but no processes, shared memory or scratch."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.sort.oracle import dealt

UNSHARE = ["unshare", "--net", "--mount", "--ipc", "--pid", "--fork", "--mount-proc", "--kill-child"]
BOOT = 'mount -t tmpfs -o size=64m none /dev/shm && mount -t tmpfs none "$1" && shift && echo && read _ && exec "$@"'


def can_make_hosts():
    probe = [*UNSHARE, "ip", "link", "add", "eth0", "type", "veth", "peer", "name", "eth1"]
    tools = all(map(shutil.which, ["unshare", "nsenter", "ip"]))
    return tools and subprocess.run(probe, capture_output=True).returncode == 0


def ip(host, command):
    subprocess.run(["nsenter", "--target", str(host.pid), "--net", "ip", *command.split()], check=True)


@contextlib.contextmanager
def host(number, ranks, folder):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--node-rank={number}"]
    torchrun += [f"--nproc-per-node={ranks}", "--master-addr=192.0.2.1", "--master-port=29500"]
    job = [Path(__file__).with_name("hosts_job.py"), folder / "data.parquet", folder / "scratch", folder]
    command = [*UNSHARE, "sh", "-c", BOOT, "sh", folder / "scratch", *torchrun, *job]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "eth0", "TMPDIR": "/dev/shm"}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment) as process:
        try:
            assert process.stdout.readline() == b"\n"
            yield process
        finally:
            process.kill()


@pytest.fixture
def job(tmp_path):
    """The keys, and what each of three ranks reports: two on one host and one on another."""
    if not can_make_hosts():
        pytest.skip("needs util-linux, iproute2 and the right to make namespaces")
    folder = tmp_path
    (folder / "scratch").mkdir()
    keys = np.random.default_rng(0).integers(0, 500, 12_000)
    table = pa.table({"key": keys, "id": np.arange(len(keys)), "pad": [bytes(200)] * len(keys)})
    pq.write_table(table, folder / "data.parquet", row_group_size=500)
    with host(0, 2, folder) as first, host(1, 1, folder) as second:
        ip(first, f"link add eth0 type veth peer name eth0 netns {second.pid}")
        for number, each in enumerate([first, second], 1):
            for command in (f"address add 192.0.2.{number}/24 dev eth0", "link set eth0 up", "link set lo up"):
                ip(each, command)
        for each in (first, second):
            os.write(each.stdin.fileno(), b"\n")
        deadline = time.monotonic() + 200
        while len(list(folder.glob("*.json"))) < 3:
            assert time.monotonic() < deadline and first.poll() is None and second.poll() is None
            time.sleep(0.1)
    return keys, [json.loads((folder / f"{rank}.json").read_text()) for rank in range(3)]


def test_hosts_sort_together_and_a_host_that_is_cut_off_is_an_error_on_all(job):
    keys, reports = job
    assert [report["neighbours"] for report in reports] == [[0, 1], [0, 1], [2]]
    assert [report["ids"] for report in reports] == dealt(np.argsort(keys, kind="stable").tolist(), 3, "interleaved")
    assert [report["values"] for report in reports] == dealt(list(range(30)), 3)
    assert [(report.get("error"), report["scratch"]) for report in reports] == [("PeerError", [])] * 3
