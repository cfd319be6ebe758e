"""Metrics over all ranks, right even when they saw unequal counts. Run it alone, or with torchrun."""

import os

import torch.distributed as dist

import shardflow as sf

if "RANK" in os.environ:
    dist.init_process_group("gloo")

stats = sf.EpochStats()
with sf.DataLoader2(sf.IterableWrapper(range(101)).sharding_filter().batch(16).collate()) as loader:
    for batch in loader:
        stats.update({"value": batch})  # one entry a record, so a short last batch counts for less

value = stats.reduce()["value"]
print(f"count {value.count:.0f}, mean {value.mean:.1f}, std {value.std:.2f}, max {value.max:.0f}")

if dist.is_initialized():
    dist.destroy_process_group()
