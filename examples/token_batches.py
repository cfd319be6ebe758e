"""Sort by length and batch by a token budget, so that almost no padding is left."""

import random

import shardflow as sf

lengths = random.Random(0).choices(range(1, 200), k=5000)
documents = sf.IterableWrapper([{"length": length, "tokens": [1] * length} for length in lengths])

chains = {
    "shuffled": documents.shuffle().batch(20),
    "sorted": documents.global_sort("length", layout="interleaved").batch_by_tokens(2048, "length").shuffle(),
}
for name, batches in chains.items():
    cells = sum(batch["tokens"].numel() for batch in batches.collate(pad=0))
    print(f"{name}: {1 - sum(lengths) / cells:.0%} padding")
