"""An epoch's batches brought to a GPU by `device="cuda"`, beside the ways to do it by hand.

    python -m benchmarks.device

Times are the best of five alternating runs, with no model, until the last copy has ended.
"""

import time

import numpy as np
import torch

import shardflow as sf
from benchmarks.data import shards_of
from benchmarks.paths import DATA, unchanged
from shardflow.engine.device import map_tensors


def moved(batches):
    return (map_tensors(batch, lambda tensor: tensor.to("cuda", non_blocking=True)) for batch in batches)


def pinned_by_torch(dp):
    return moved(torch.utils.data.DataLoader(dp.as_dataset(), batch_size=None, collate_fn=unchanged, pin_memory=True))


WAYS = {
    "left on the CPU": sf.DataLoader2,
    '`device="cuda"`': lambda dp: sf.DataLoader2(dp, device="cuda"),
    "`.to(device)` in the loop": lambda dp: moved(sf.DataLoader2(dp)),
    "torch's `pin_memory=True`": pinned_by_torch,
}


def chains():
    clicks, tokens, images = (shards_of(name, DATA, 0, 0.5) for name in ("clicks", "tokens", "images"))
    return {
        "`clicks`, 41 tensors a batch": sf.read_parquet(clicks).shuffle().batch(1024).collate(),
        "`tokens`, padded": sf.read_parquet(tokens, columns=["id", "input_ids"]).batch(64).collate(pad=0),
        "`images`, 9.6 MB a batch": sf.read_webdataset(images).decode("numpy", size=224).batch(64).collate(),
    }


def seconds(way, dp):
    start = time.perf_counter()
    for _ in way(dp):
        pass
    torch.cuda.synchronize()
    return time.perf_counter() - start


if __name__ == "__main__":
    print(f"| Batches | {' | '.join(WAYS)} |\n{'|---' * (1 + len(WAYS))}|")
    for name, dp in chains().items():
        times = np.min([[seconds(way, dp) for way in WAYS.values()] for _ in range(5)], axis=0)
        print(f"| {name} | {' | '.join(f'{each:.2f} s' for each in times)} |", flush=True)
