"""Sort records that are spread over ranks. Run it alone, or with `torchrun --nproc-per-node 2`."""

import os

import torch.distributed as dist

import shardflow as sf

if "RANK" in os.environ:
    dist.init_process_group("gloo")

numbers = sf.IterableWrapper([7, 2, 9, 4, 0, 5, 8, 1, 6, 3]).sharding_filter()

for layout in "contiguous", "interleaved":
    with sf.DataLoader2(numbers.global_sort(layout=layout)) as loader:
        print(f"{layout} on rank {os.environ.get('RANK', 0)}: {list(loader)}")

if dist.is_initialized():
    dist.destroy_process_group()
