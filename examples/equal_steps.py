"""A filter leaves ranks with unequal shares, yet they take equal steps and lose nothing.

Run it alone, or with `torchrun --nproc-per-node 2`.
"""

import os

import torch.distributed as dist

import shardflow as sf

if "RANK" in os.environ:
    dist.init_process_group("gloo")

# On two ranks this keeps 50 records of rank 0 and 5 of rank 1.
kept = sf.IterableWrapper(range(100)).sharding_filter().filter(lambda n: n % 2 == 0 or n < 10)

with sf.DataLoader2(kept.batch(8)) as loader:
    sizes = [len(batch) for batch in loader]
print(f"{len(sizes)} steps on this rank, {sf.all_reduce(sum(sizes), 'sum')} records on all")

if dist.is_initialized():
    dist.destroy_process_group()
