"""How close default batches come to a perfect shuffle's, on data stored one label a file.

    python -m benchmarks.shuffle_quality

A batch's distance is half the summed difference between its label shares and the data set's: 0 for exactly the data
set's mix, near 1 for a single label. Sampling noise alone gives a perfect shuffle some distance.
"""

import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import shardflow as sf

BATCH = 256
# labels, records a label, bytes a record, records a row group
LAYOUTS = [(10, 20_000, 100, 20_000), (8, 100_000, 1000, 16_000), (10, 100_000, 1000, 1000), (100, 10_000, 1000, 1000)]


def distance(labels: np.ndarray, count: int) -> float:
    batches = labels[: len(labels) // BATCH * BATCH].reshape(-1, BATCH)
    shares = np.array([np.bincount(batch, minlength=count) for batch in batches]) / BATCH
    return float(np.abs(shares - 1 / count).sum(1).mean() / 2)


def measure(folder: Path, labels: int, records: int, width: int, row_group: int) -> tuple[float, float, float]:
    rng = np.random.default_rng(0)
    payload = pa.FixedSizeBinaryArray.from_buffers(
        pa.binary(width), records, [None, pa.py_buffer(rng.bytes(records * width))]
    )
    for label in range(labels):
        table = pa.table({"label": np.full(records, label), "payload": payload})
        pq.write_table(table, folder / f"{label:03}.parquet", row_group, compression="none", use_dictionary=False)
    batches = sf.read_parquet(folder).shuffle().batch(BATCH).collate(format="arrow")
    shuffled = np.concatenate([batch["label"].to_numpy().copy() for batch in batches])
    return distance(np.sort(shuffled), labels), distance(shuffled, labels), distance(rng.permutation(shuffled), labels)


def main() -> None:
    print("| Labels (files) | Data | Row group | Unshuffled | `shuffle()` | Perfect |\n|---|---|---|---|---|---|")
    for labels, records, width, row_group in LAYOUTS:
        with tempfile.TemporaryDirectory() as folder:
            figures = " | ".join(f"{each:.3f}" for each in measure(Path(folder), labels, records, width, row_group))
        print(f"| {labels} | {labels * records * width / 1e6:,.0f} MB | {row_group * width / 1e6:g} MB | {figures} |")


if __name__ == "__main__":
    main()
