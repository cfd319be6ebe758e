"""Run by test_hosts.py under torchrun: a sort across hosts, then one during which the last host loses its network."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

import shardflow as sf
from shardflow.distributed.exchange import Exchange
from shardflow.distributed.peers import Peers
from shardflow.meter import Meter

data, scratch, reports = map(Path, sys.argv[1:])
dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
records = sf.read_parquet(data).sharding_filter()
means = {"memory_limit": 1 << 20, "scratch": scratch}

report = {"neighbours": sorted(Exchange(Peers.connect(), Meter(), share_memory=True).neighbours)}
report["values"] = sf.sample_sort(torch.arange(rank, 30, size)).tolist()
with sf.DataLoader2(records.global_sort("key", layout="interleaved", **means)) as loader:
    report["ids"] = [record["id"] for record in loader]


class Unplugging(int):
    """A key that is first compared once the input has been read, and then cuts the last host off."""

    armed = rank == size - 1

    def __lt__(self, other):
        if Unplugging.armed:
            Unplugging.armed = False
            subprocess.run(["ip", "link", "set", "eth0", "down"], check=True)
        return int(self) < int(other)


dist.barrier()
try:
    list(sf.DataLoader2(records.global_sort(lambda record: Unplugging(record["key"]), **means), timeout=8))
except Exception as error:
    report["error"] = type(error).__name__
report["scratch"] = os.listdir(scratch)
(reports / f"{rank}.partial").write_text(json.dumps(report))
(reports / f"{rank}.partial").rename(reports / f"{rank}.json")
time.sleep(600)  # until the test ends the host: torchrun's own shutdown would wait for the one that is cut off
