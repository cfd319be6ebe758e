"""What votes add to an epoch whose length is unknown, on two ranks with no model.

    python -m benchmarks.vote_cost

One rank's time in votes includes waiting for the other, so the smaller of the two is taken for each vote.
"""

import numpy as np
import torch.distributed as dist

import shardflow as sf
from benchmarks.data import shards_of
from benchmarks.paths import DATA, is_even
from shardflow.distributed.launch import on_ranks


def epoch(files):
    dp = sf.read_parquet(files).sharding_filter().shuffle().filter(is_even).batch(256).collate()
    loader = sf.DataLoader2(dp)
    for _ in loader:
        pass
    stats, waits = loader.stats(), [None, None]
    dist.all_gather_object(waits, [span.seconds for span in stats.spans if span.stage == "other ranks"])
    voting = np.min(waits, axis=0).sum()
    return f"{stats.steps:,} steps in {stats.elapsed:.2f} s, of which votes took {voting / stats.elapsed:.1%}"


if __name__ == "__main__":
    files = shards_of("records", DATA, 0, 1.0)
    print(on_ranks(lambda: epoch(files), 2))
