"""Sort and reduce a tensor of which each rank holds a piece. Run it alone, or with torchrun."""

import os

import torch
import torch.distributed as dist

import shardflow as sf

if "RANK" in os.environ:
    dist.init_process_group("gloo")
rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))

piece = torch.tensor([3.0, 1.0, 4.0, 0.0, 2.0]).tensor_split(ranks)[rank]

print(f"sorted range of rank {rank}: {sf.sample_sort(piece).tolist()}")
print(f"mean {sf.sharded.mean(piece):.1f}, variance {sf.sharded.var(piece):.1f}")
print(f"softmax adds up to {sf.sharded.sum(sf.sharded.softmax(piece, 0)):.3f}")

if dist.is_initialized():
    dist.destroy_process_group()
