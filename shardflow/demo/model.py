"""A language model small enough to train on a laptop's CPU in seconds."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional

import shardflow as sf


class ByteModel(nn.Module):
    """Predicts each byte from the `context` bytes before it."""

    def __init__(self, width: int = 64, context: int = 6) -> None:
        super().__init__()
        self.context = context
        self.embed = nn.Embedding(256, width // 4)
        self.layers = nn.Sequential(nn.Linear(context * (width // 4), width), nn.ReLU(), nn.Linear(width, 256))

    def forward(self, tokens: Tensor) -> Tensor:
        windows = functional.pad(tokens, (self.context - 1, 0)).unfold(1, self.context, 1)
        return self.layers(self.embed(windows).flatten(2))


def train_step(
    model: nn.Module, optimizer: torch.optim.Optimizer, batch: Mapping[str, Tensor], stats: sf.EpochStats
) -> None:
    """Learn from a padded batch, and add its `loss` and `accuracy` by token and its `padding` by cell to `stats`."""
    tokens, is_real = batch["input_ids"].long(), batch["input_ids_mask"]
    logits, targets = model(tokens)[:, :-1][is_real[:, 1:]], tokens[:, 1:][is_real[:, 1:]]
    losses = functional.cross_entropy(logits, targets, reduction="none")
    optimizer.zero_grad()
    losses.mean().backward()
    optimizer.step()
    stats.update({"loss": losses.detach(), "accuracy": logits.argmax(1) == targets})
    stats.update({"padding": ~is_real.flatten()})
