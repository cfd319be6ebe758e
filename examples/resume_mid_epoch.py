"""Stop in the middle of a shuffled epoch, and go on from a small JSON state with another number of workers."""

import json

import shardflow as sf

batches = sf.IterableWrapper(range(100)).shuffle().sharding_filter().map(lambda n: n * n).batch(10)

with sf.DataLoader2(batches, num_workers=2) as loader:
    epoch = iter(loader)
    done = [next(epoch) for _ in range(3)]
    saved = json.dumps(loader.state_dict())
    rest = list(epoch)

with sf.DataLoader2(batches) as loader:
    loader.load_state_dict(json.loads(saved))
    print(f"stopped after {len(done)} batches; the other {len(rest)} are the same:", list(loader) == rest)
