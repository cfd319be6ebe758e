"""Pack documents into rows of one length, with the positions and segments that attention masks need."""

import shardflow as sf

documents = sf.IterableWrapper([{"tokens": [11, 12, 13]}, {"tokens": [21, 22, 23, 24, 25]}, {"tokens": [31]}])

for batch in documents.pack(8, "tokens", eos=99).batch(2).collate():
    for name, rows in batch.items():
        print(f"{name}: {rows.tolist()}")
