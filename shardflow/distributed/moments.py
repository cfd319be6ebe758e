"""Centred moments, and the one rule that merges them: over records, over batches and over ranks."""

from collections.abc import Callable
from typing import NamedTuple

import torch


class Moments(NamedTuple):
    """A set of values, as their total weight, their weighted sum, and their squared distances from their mean."""

    weight: torch.Tensor
    total: torch.Tensor
    squares: torch.Tensor


def merge(parts: Moments, add: Callable[[torch.Tensor], torch.Tensor]) -> Moments:
    """The moments of the union of `parts`. `add` sums a tensor over the parts, wherever they are.

    Squares are taken of differences only, so a variance stays accurate beside a far larger mean. Parts may be empty.
    """
    weight, total = add(parts.weight), add(parts.total)
    mean = _mean(weight, total)
    centre = mean.detach()
    squares = add(parts.squares + parts.weight * square(_mean(parts.weight, parts.total) - centre))
    # The last term is zero, and so is its gradient; it keeps second derivatives right although `centre` is detached.
    return Moments(weight, total, squares - weight * square(mean - centre))


def square(values: torch.Tensor) -> torch.Tensor:
    """The squared magnitude, of complex values too."""
    return (values * values.conj()).real


def _mean(weight: torch.Tensor, total: torch.Tensor) -> torch.Tensor:
    return total / weight.where(weight != 0, 1)
