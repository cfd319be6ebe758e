"""Train a click model on a Parquet log in time order, with features normalised across all ranks.

    python pipelines/click_model.py
    torchrun --nproc-per-node 2 pipelines/click_model.py --data s3://bucket/clicks --time time --label label

Float columns are dense features, and other integer columns are categories. Each batch is scored before the model
learns from it, so the first epoch's loss is on unseen events. With no --data it trains on a synthetic log.
"""

import argparse
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import job
import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn
from torch.nn import functional

import shardflow as sf

BUCKETS = 4096
EVENTS_A_PART = 5000

Batch = Mapping[str, Tensor]


def synthetic_events(parts: list[int]) -> pa.Table:
    """Events in no order, whose features differ in scale by a factor of a million."""
    random, count = np.random.default_rng(parts), EVENTS_A_PART * len(parts)
    signals, site = random.normal(size=(3, count)), random.integers(50, size=count)
    odds = np.exp(signals[0] - signals[1] + 0.5 * signals[2] + np.sin(site) - 1.5)
    return pa.table(
        {
            "time": np.datetime64("2025-01-01", "ms") + random.integers(7 * 86_400_000, size=count),
            "label": (random.random(count) < odds / (1 + odds)).astype(np.int8),
            "price": 5000 + 1000 * signals[0],
            "distance": 40 + 10 * signals[1],
            "rate": 0.01 + 0.001 * signals[2],
            "site": site,
        }
    )


def write_log(folder: Path, parts: int) -> None:
    events = sf.IterableWrapper(range(parts)).sharding_filter().map_batches(synthetic_events, 1)
    events.write_parquet(folder, overwrite=True)


class ClickModel(nn.Module):
    """It keeps each dense feature's mean and deviation, so that they are saved with its weights."""

    mean: Tensor
    std: Tensor

    def __init__(self, moments: Mapping[str, tuple[float, float]], categories: Sequence[str], width: int = 8) -> None:
        super().__init__()
        self.dense, self.categories = list(moments), categories
        self.register_buffer("mean", torch.tensor([mean for mean, _ in moments.values()], dtype=torch.float64))
        self.register_buffer("std", torch.tensor([std or 1 for _, std in moments.values()], dtype=torch.float64))
        self.embeddings = nn.ModuleList(nn.Embedding(BUCKETS, width) for _ in categories)
        self.layers = nn.Sequential(nn.Linear(len(moments) + width * len(categories), 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, batch: Batch) -> Tensor:
        features = [
            ((batch[name] - mean) / std).nan_to_num(0, 0, 0).float()[:, None]  # a missing value becomes the mean
            for name, mean, std in zip(self.dense, self.mean, self.std, strict=True)
        ]
        features += [
            embed(batch[name].long() % BUCKETS) for name, embed in zip(self.categories, self.embeddings, strict=True)
        ]
        return self.layers(torch.cat(features, 1)).squeeze(1)


def feature_columns(data: str | Path, args: argparse.Namespace) -> tuple[list[str], list[str]]:
    features = [column for column in sf.read_parquet(data).schema or [] if column.name not in (args.time, args.label)]
    dense = [column.name for column in features if pa.types.is_floating(column.type)]
    return dense, [column.name for column in features if pa.types.is_integer(column.type)]


def measure(data: str | Path, dense: Sequence[str]) -> dict[str, tuple[float, float]]:
    """Each feature's mean and deviation over the whole log, of which each rank reads a part."""
    if not dense:
        return {}
    stats = sf.EpochStats()
    shares = sf.read_parquet(data, columns=dense).sharding_filter(contiguous=True)
    with sf.DataLoader2(shares.batch(65_536).collate(fill_null=np.nan), uneven="keep") as loader:
        for batch in loader:
            for name, values in batch.items():
                stats.update({name: values[values.isfinite()]})
    totals = stats.reduce()
    return {name: (totals[name].mean, totals[name].std) for name in dense if name in totals}


def train_step(
    model: nn.Module, optimizer: torch.optim.Optimizer, batch: Batch, stats: sf.EpochStats, *, label: str
) -> None:
    clicks = batch[label].float()
    losses = functional.binary_cross_entropy_with_logits(model(batch), clicks, reduction="none")
    optimizer.zero_grad()
    losses.mean().backward()
    optimizer.step()
    stats.update({"loss": losses.detach(), "clicks": clicks})


def main() -> None:
    parser = job.options("click_model", __doc__, epochs=1, learning_rate=0.01)
    parser.add_argument("--time", default="time", help="the column to order by (%(default)s)")
    parser.add_argument("--label", default="label", help="the column that is 1 for a click (%(default)s)")
    parser.add_argument("--batch-size", type=int, default=512, help="for each rank (%(default)s)")
    parser.add_argument("--parts", type=int, default=40, help="of 5,000 events, in the default data (%(default)s)")
    args = parser.parse_args()

    with job.join_ranks() as device:
        data = args.data or job.default_data(args, partial(write_log, parts=args.parts))
        dense, categories = feature_columns(data, args)
        batches = (
            sf.read_parquet(data, columns=[args.time, args.label, *dense, *categories])
            .sharding_filter()
            .global_sort(args.time, layout="interleaved")  # each step takes the next events of the whole log
            .batch(args.batch_size)
            .collate(fill_null=dict.fromkeys(dense, np.nan) | dict.fromkeys(categories, 0))
        )
        torch.manual_seed(args.seed)
        model = ClickModel(measure(data, dense), categories).to(device)
        job.train(model, batches, partial(train_step, label=args.label), args)


if __name__ == "__main__":
    main()
