"""Train an image classifier on WebDataset shards, and report its accuracy on held-out ones.

    python pipelines/image_classifier.py
    torchrun --nproc-per-node 2 pipelines/image_classifier.py --data s3://bucket/train --test-data s3://bucket/test

With no --data it uses the 1,797 images that scikit-learn ships, and holds out every fifth. They are the test set of
"Optical Recognition of Handwritten Digits", created by E. Alpaydin (1998), in the UCI Machine Learning Repository.
"""

import argparse
from pathlib import Path
from typing import Any

import job
import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

import shardflow as sf


def write_digits(folder: Path) -> None:
    from sklearn.datasets import load_digits  # only the default data needs it

    digits = load_digits()
    images = (digits.images * (255 / 16)).round().astype(np.uint8)
    samples = [
        {"__key__": f"{number:04}", "png": Image.fromarray(image), "cls": int(label)}
        for number, (image, label) in enumerate(zip(images, digits.target, strict=True))
    ]
    splits = {"test": samples[::5], "train": [sample for number, sample in enumerate(samples) if number % 5]}
    for name, split in splits.items():
        shares = sf.IterableWrapper(split).sharding_filter(contiguous=True)
        shares.write_webdataset(folder / name, max_file_bytes=256 << 10, overwrite=True)


def batches_of(url: str | Path, args: argparse.Namespace, *, shuffle: bool) -> sf.Pipe:
    samples = sf.read_webdataset(url, fields=[args.image_field, "cls"]).sharding_filter()
    decoded = (samples.shuffle() if shuffle else samples).decode("torch", size=args.size)
    return decoded.map(lambda sample: (sample[args.image_field], sample["cls"])).batch(args.batch_size).collate()


def classifier(classes: int) -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 32, 3, padding=1), nn.ReLU()),
        *(nn.AdaptiveMaxPool2d(4), nn.Flatten(), nn.Linear(32 * 4 * 4, classes)),
    )


def score(model: nn.Module, batch: Any, stats: sf.EpochStats) -> Tensor:
    images, labels = batch
    logits = model(images / 255)
    losses = functional.cross_entropy(logits, labels, reduction="none")
    stats.update({"loss": losses.detach(), "accuracy": logits.argmax(1) == labels})
    return losses.mean()


def train_step(model: nn.Module, optimizer: torch.optim.Optimizer, batch: Any, stats: sf.EpochStats) -> None:
    optimizer.zero_grad()
    score(model, batch, stats).backward()
    optimizer.step()


def evaluate(model: nn.Module, batches: sf.Pipe, workers: int, device: torch.device) -> None:
    stats = sf.EpochStats()
    # No step waits for another rank here, so each may take its own number of them.
    with torch.no_grad(), sf.DataLoader2(batches, num_workers=workers, uneven="keep", device=device) as loader:
        for batch in loader:
            score(model, batch, stats)
    accuracy = stats.reduce()["accuracy"]
    job.report(f"test accuracy {accuracy.mean:.1%} on {accuracy.count:,.0f} images")


def main() -> None:
    parser = job.options("image_classifier", __doc__, epochs=8, learning_rate=0.01)
    parser.add_argument("--test-data", metavar="URL", help="held-out shards; needed with --data")
    parser.add_argument("--image-field", default="png", help="the images' extension (%(default)s)")
    parser.add_argument("--size", type=int, default=8, help="pixels a side, after resizing (%(default)s)")
    parser.add_argument("--classes", type=int, default=10, help="labels in the field cls (%(default)s)")
    parser.add_argument("--batch-size", type=int, default=32, help="for each rank (%(default)s)")
    args = parser.parse_args()
    if bool(args.data) != bool(args.test_data):
        parser.error("--data and --test-data go together")

    with job.join_ranks() as device:
        if not args.data:
            folder = job.default_data(args, write_digits)
            args.data, args.test_data = folder / "train", folder / "test"
        torch.manual_seed(args.seed)
        model = classifier(args.classes).to(device)
        job.train(model, batches_of(args.data, args, shuffle=True), train_step, args)
        evaluate(model.eval(), batches_of(args.test_data, args, shuffle=False), args.workers, device)


if __name__ == "__main__":
    main()
