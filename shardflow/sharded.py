"""Reductions of a tensor that is cut across ranks, with torch's results and gradients on the whole tensor.

`x` is this rank's piece of a tensor cut along `shard_dim` over the ranks of `group`; pieces may have any size, or be
empty. A DTensor brings its own mesh and placements in place of those two arguments, and gives a DTensor.

An operation over other dims sends nothing and stays sharded. One over `shard_dim` sends partial results, never the
data, and every rank must call it. A reduced result is then the same on all ranks, and counts once: when every rank
calls `backward` on the same function of it, each piece gets its slice of the whole tensor's gradient. See `share`
for a result that is combined with the pieces again.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch

from shardflow.distributed.group import membership
from shardflow.distributed.moments import Moments, merge, square
from shardflow.distributed.pieces import Dims, Piece, Share

__all__ = ["all", "mean", "share", "softmax", "sum", "var"]


def sum(
    x: torch.Tensor, dim: Dims = None, *, keepdim: bool = False, shard_dim: int = 0, group: Any = None
) -> torch.Tensor:
    """`torch.sum` of the whole tensor. Integers stay exact, and half precision is added up in float32."""
    piece = Piece("sum", x, dim, shard_dim, group)
    if piece.is_local:
        return piece.reduced(piece.local.sum(piece.dims, keepdim=True), keepdim)
    piece.agree()
    total = _total(piece)
    return piece.reduced(total.to(x.dtype) if _is_inexact(x) else total, keepdim)


def mean(
    x: torch.Tensor, dim: Dims = None, *, keepdim: bool = False, shard_dim: int = 0, group: Any = None
) -> torch.Tensor:
    """`torch.mean` of the whole tensor: every element counts equally, whatever the size of its piece."""
    piece = Piece("mean", x, dim, shard_dim, group)
    if piece.is_local:
        return piece.reduced(piece.local.mean(piece.dims, keepdim=True), keepdim)
    count = piece.agree()
    dtype = torch.zeros(1, dtype=x.dtype, device="cpu").mean().dtype  # torch's own refusal of integers
    return piece.reduced((_total(piece) / count).to(dtype), keepdim)


def var(
    x: torch.Tensor,
    dim: Dims = None,
    *,
    correction: float = 1,
    keepdim: bool = False,
    shard_dim: int = 0,
    group: Any = None,
) -> torch.Tensor:
    """`torch.var` of the whole tensor, from centred moments in double precision."""
    piece = Piece("var", x, dim, shard_dim, group)
    if piece.is_local:
        return piece.reduced(piece.local.var(piece.dims, correction=correction, keepdim=True), keepdim)
    count = piece.agree()
    dtype = torch.zeros(2, dtype=x.dtype, device="cpu").var().dtype
    values = piece.local.to(torch.promote_types(x.dtype, torch.float64))
    total = values.sum(piece.dims, keepdim=True)
    squares = square(values - total / max(1, piece.count)).sum(piece.dims, keepdim=True)
    whole = merge(Moments(squares.new_full((), piece.count), total, squares), piece.add)
    return piece.reduced((whole.squares / max(0, count - correction)).to(dtype), keepdim)


def all(
    x: torch.Tensor, dim: Dims = None, *, keepdim: bool = False, shard_dim: int = 0, group: Any = None
) -> torch.Tensor:
    """`torch.all` of the whole tensor."""
    piece = Piece("all", x, dim, shard_dim, group)
    if isinstance(dim, Sequence) and not dim:  # here alone, torch takes no dims to mean none and not all
        return piece.mapped(piece.local.all(()))
    result = piece.local.all(piece.dims, keepdim=True)
    if not piece.is_local:
        piece.agree()
        result = piece.extreme(result.to(torch.uint8), "min").to(result.dtype)
    return piece.reduced(result, keepdim)


def softmax(x: torch.Tensor, dim: int, *, shard_dim: int = 0, group: Any = None) -> torch.Tensor:
    """This rank's piece of `torch.softmax` of the whole tensor. Over `shard_dim`, all ranks must also run backward."""
    if not isinstance(dim, int):
        raise TypeError(f"sharded.softmax: dim must be one integer, got {dim!r}")
    piece = Piece("softmax", x, dim, shard_dim, group)
    if piece.is_local:
        return piece.mapped(piece.local.softmax(dim))
    piece.agree()
    dtype = torch.zeros(1, dtype=x.dtype, device="cpu").softmax(0).dtype
    values = piece.local.to(_accumulator(x))
    fixed = values.detach()
    largest = fixed.amax(dim, keepdim=True) if piece.count else fixed.sum(dim, keepdim=True) - math.inf
    powers = (values - piece.extreme(largest, "max")).exp()
    return piece.mapped((powers / piece.share(piece.add(powers.sum(dim, keepdim=True)))).to(dtype))


def share(result: torch.Tensor, *, group: Any = None) -> torch.Tensor:
    """A reduced result, unchanged, for use with this rank's own piece: `x - share(mean(x))`.

    There each rank sees only its piece's part of the result's gradient, so backward adds the parts up over `group`.
    A plain tensor cannot tell that it is used so. A DTensor can, and is returned as it is.
    """
    if hasattr(result, "device_mesh") or membership(group)[1] == 1:
        return result
    return Share.apply(result, group)


def _total(piece: Piece) -> torch.Tensor:
    return piece.add(piece.local.sum(piece.dims, keepdim=True, dtype=_accumulator(piece.local)))


def _accumulator(x: torch.Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32) if _is_inexact(x) else torch.int64


def _is_inexact(x: torch.Tensor) -> bool:
    return x.is_floating_point() or x.is_complex()
