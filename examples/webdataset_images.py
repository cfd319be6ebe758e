"""Write images as WebDataset shards, and read them back as shuffled batches of tensors."""

import tempfile

from PIL import Image

import shardflow as sf

samples = [{"__key__": f"{n:03}", "jpg": Image.new("RGB", (64 + n, 48), (n, 0, 0)), "cls": n % 10} for n in range(96)]

with tempfile.TemporaryDirectory() as folder:
    sf.IterableWrapper(samples).write_webdataset(folder, max_file_bytes=64_000)

    batches = sf.read_webdataset(folder).sharding_filter().shuffle().decode("torch", size=32).batch(48).collate()
    with sf.DataLoader2(batches, num_workers=2) as loader:
        for batch in loader:
            print(batch["jpg"].shape, batch["jpg"].dtype, batch["cls"].shape)
