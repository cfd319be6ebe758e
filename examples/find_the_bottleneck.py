"""Ask a loader where its time went. `shardflow profile examples/find_the_bottleneck.py:batches` does the same."""

import time

import shardflow as sf


def augment(number: int) -> int:
    time.sleep(0.002)
    return number


batches = sf.IterableWrapper(range(200)).sharding_filter().map(abs).map(augment).batch(20)

if __name__ == "__main__":
    with sf.DataLoader2(batches) as loader:
        for _ in loader:
            pass
        print(loader.explain(), loader.stats(), sep="\n\n")
