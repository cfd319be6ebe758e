"""A rank's piece of a tensor that is cut across ranks, and the sums that gradients can pass through."""

import hashlib
import math
import operator
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch
import torch.distributed as dist

from shardflow.distributed.collectives import gather_rows, gather_values, reduce_tensor
from shardflow.distributed.group import membership

Dims = int | Sequence[int] | None


class Piece:
    """This rank's part of `x`, for an operation over `dim`.

    The one rule: the operation is local unless one of its dims is cut, and then it is combined over the groups that
    cut those dims. A plain tensor has one cut; a DTensor has one for each mesh dim that shards it.
    """

    def __init__(self, name: str, x: torch.Tensor, dim: Dims, shard_dim: int, group: Any) -> None:
        if not isinstance(x, torch.Tensor):
            raise TypeError(f"sharded.{name} takes a tensor, got {type(x).__name__}")
        self._name = name
        self._ndim = x.ndim
        named = dim if isinstance(dim, Sequence) else () if dim is None else (dim,)
        self.dims = tuple(sorted(self._position(each, "dim") for each in named)) or tuple(range(x.ndim))
        if len(set(self.dims)) < len(self.dims):
            raise ValueError(f"sharded.{name}: dim={dim} names a dim twice")
        self._dtensor: Any = None
        if hasattr(x, "device_mesh"):  # importing DTensor to ask would cost every user half a second
            self._dtensor = _only_sharded_or_replicated(x)
            self.local: torch.Tensor = self._dtensor.to_local()
            placements = enumerate(self._dtensor.placements)
            cuts = [(each.dim, x.device_mesh.get_group(axis)) for axis, each in placements if each.is_shard()]
        else:
            self.local = x
            cuts = [(self._position(shard_dim, "shard_dim"), group)]
        self._cuts = [(cut, group) for cut, group in cuts if membership(group)[1] > 1 and cut in self.dims]

    @property
    def is_local(self) -> bool:
        return not self._cuts

    @property
    def count(self) -> int:
        """How many of this rank's elements go into each result."""
        return math.prod(self.local.shape[dim] for dim in self.dims)

    def agree(self) -> int:
        """`count` over all ranks. Raises on all if their pieces do not fit together, where gloo would abort."""
        count, cut_dims = self.count, [cut for cut, _ in self._cuts]
        shape = ", ".join("*" if dim in cut_dims else str(size) for dim, size in enumerate(self.local.shape))
        call = f"sharded.{self._name} over dims {self.dims} of a {self.local.dtype} piece of shape ({shape})"
        digest = int.from_bytes(hashlib.blake2b(call.encode(), digest_size=7).digest())
        for _, group in self._cuts:
            digests, counts = gather_rows(np.array([digest, count], np.int64), group).T
            if (digests != digest).any():
                other = int(np.flatnonzero(digests != digest)[0])
                raise ValueError(
                    f"this rank called {call}, but rank {other} called {gather_values(call, group)[other]}; "
                    "pieces may differ only in their size along shard_dim"
                )
            count = int(counts.sum())
        return count

    def add(self, partial: torch.Tensor) -> torch.Tensor:
        """The sum of the ranks' partial results."""
        for _, group in self._cuts:
            partial = Add.apply(partial, group)
        return partial

    def share(self, result: torch.Tensor) -> torch.Tensor:
        """A result that all ranks hold, made ready to meet this rank's elements."""
        for _, group in self._cuts:
            result = Share.apply(result, group)
        return result

    def extreme(self, partial: torch.Tensor, which: Literal["min", "max"]) -> torch.Tensor:
        """The minimum or maximum of the ranks' partial results, with no gradient."""
        for _, group in self._cuts:
            partial = reduce_tensor(partial, dist.ReduceOp.MIN if which == "min" else dist.ReduceOp.MAX, group)
        return partial

    def reduced(self, result: torch.Tensor, keepdim: bool) -> torch.Tensor:
        """What the caller gets for `result`, which still has `dims` at size one."""
        dropped = () if keepdim else self.dims
        result = result.squeeze(dropped)
        if self._dtensor is None:
            return result
        from torch.distributed.tensor import Replicate, Shard

        kept = [dim for dim in range(self._ndim) if dim not in dropped]
        placements = [
            Shard(kept.index(each.dim)) if each.is_shard() and each.dim not in self.dims else Replicate()
            for each in self._dtensor.placements
        ]
        return self._wrap(result, placements, [1 if dim in self.dims else self._dtensor.shape[dim] for dim in kept])

    def mapped(self, result: torch.Tensor) -> torch.Tensor:
        """What the caller gets for `result`, which has the shape of the piece."""
        return result if self._dtensor is None else self._wrap(result, self._dtensor.placements, self._dtensor.shape)

    def _wrap(self, result: torch.Tensor, placements: Sequence[Any], shape: Sequence[int]) -> torch.Tensor:
        whole = torch.empty(shape, device="meta")  # without the shape, DTensor takes all pieces to be equal
        mesh = self._dtensor.device_mesh
        return self._dtensor.from_local(result.contiguous(), mesh, placements, shape=whole.shape, stride=whole.stride())

    def _position(self, dim: int, argument: str) -> int:
        ndim = max(1, self._ndim)  # as in torch, a scalar has dims 0 and -1
        if not -ndim <= operator.index(dim) < ndim:
            raise IndexError(f"sharded.{self._name}: {argument}={dim} is out of range for {self._ndim} dims")
        return dim % ndim


class Add(torch.autograd.Function):
    """Sums over ranks. Every rank goes on to compute the same loss from the sum, so each has the whole gradient."""

    @staticmethod
    def forward(ctx: Any, partial: torch.Tensor, group: Any) -> torch.Tensor:
        ctx.group = group
        return reduce_tensor(partial, dist.ReduceOp.SUM, group)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return Share.apply(gradient, ctx.group), None


class Share(torch.autograd.Function):
    """Hands a value that all ranks hold to each rank's own elements, so each rank gets only a part of its gradient."""

    @staticmethod
    def forward(ctx: Any, value: torch.Tensor, group: Any) -> torch.Tensor:
        ctx.group = group
        return value.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return Add.apply(gradient, ctx.group), None


def _only_sharded_or_replicated(x: Any) -> Any:
    from torch.distributed.tensor import Replicate, Shard

    placements = [each if type(each) is Shard else Replicate() for each in x.placements]
    return x if tuple(placements) == x.placements else x.redistribute(placements=placements)
