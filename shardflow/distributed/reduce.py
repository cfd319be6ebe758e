"""`all_reduce` for the numbers of a training loop."""

import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, overload

import numpy as np
import torch

from shardflow.distributed.collectives import gather_values
from shardflow.distributed.group import membership
from shardflow.errors import Failure

Op = Literal["mean", "sum", "max", "min"]
Scalar = float | torch.Tensor | np.generic | np.ndarray

_OPS: dict[str, Callable[[Sequence[float]], float]] = {
    "mean": lambda values: sum(values) / len(values),
    "sum": sum,
    "max": max,
    "min": min,
}


@overload
def all_reduce(inputs: Scalar, op: Op = "mean", group: Any = None) -> float: ...
@overload
def all_reduce(inputs: Sequence[Scalar], op: Op = "mean", group: Any = None) -> tuple[float, ...]: ...
@overload
def all_reduce[Key](inputs: Mapping[Key, Scalar], op: Op = "mean", group: Any = None) -> dict[Key, float]: ...
def all_reduce(inputs: Any, op: Op = "mean", group: Any = None) -> Any:
    """The mean, sum, max or min over the ranks of `group`, as Python numbers that are the same on every rank.

    A number or one-element tensor gives a number, a tuple or list a tuple, and a dict a dict, whatever its key order
    on each rank. Integers stay exact unless they meet a float, floats are float64, and NaN propagates. Ranks that
    pass different keys, lengths or ops all get a ValueError. With no process group it acts as one rank.

    All values travel in one message that goes to every rank, so this is for metrics and not for tensors of data.
    """
    if not isinstance(op, str) or op not in _OPS:
        raise ValueError(f"all_reduce: op must be 'mean', 'sum', 'max' or 'min', got {op!r}")
    rank, size = membership(group)
    try:
        mine = _plain(inputs)
    except (TypeError, ValueError) as error:
        if size > 1:  # the others may be waiting already
            gather_values((op, Failure.of(error)), group)
        raise
    messages = gather_values((op, mine), group) if size > 1 else [(op, mine)]
    _require_agreement(messages, rank)
    everyone = [values for _, values in messages]
    if isinstance(mine, dict):
        return {key: _combine([values[key] for values in everyone], op) for key in mine}
    if isinstance(mine, tuple):
        return tuple(_combine(column, op) for column in zip(*everyone, strict=True))
    return _combine(everyone, op)


def _plain(inputs: Any) -> Any:
    if isinstance(inputs, Mapping):
        return {key: _number(value, key) for key, value in inputs.items()}
    if isinstance(inputs, tuple | list):
        return tuple(_number(value, index) for index, value in enumerate(inputs))
    return _number(inputs, None)


def _number(value: Any, key: Any) -> float:
    if type(value) is float or type(value) is int:
        return value
    where = "inputs" if key is None else f"inputs[{key!r}]"
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        if math.prod(value.shape) != 1:
            raise ValueError(
                f"all_reduce: {where} has shape {tuple(value.shape)}, but must have one element; "
                "reduce it on this rank first, or use shardflow.sharded"
            )
        value = value.item()
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value)
    raise TypeError(f"all_reduce: {where} must be a real number or a one-element tensor, got {value!r:.80}")


def _require_agreement(messages: list[tuple[str, Any]], rank: int) -> None:
    op, mine = messages[rank]
    for other, (their_op, theirs) in enumerate(messages):
        if isinstance(theirs, Failure):
            raise theirs.rebuild(f"rank {other}")
        if their_op != op:
            raise ValueError(f"all_reduce: rank {rank} passed op={op!r}, but rank {other} passed op={their_op!r}")
        if isinstance(mine, dict) and isinstance(theirs, dict):
            if mine.keys() != theirs.keys():
                odd = sorted(map(repr, mine.keys() ^ theirs.keys()))
                raise ValueError(
                    f"all_reduce: only one of ranks {rank} and {other} passed the keys {', '.join(odd[:10])}; "
                    "pass the same keys on every rank, or use EpochStats"
                )
        elif _form(mine) != _form(theirs):
            raise ValueError(f"all_reduce: rank {rank} passed {_form(mine)}, but rank {other} passed {_form(theirs)}")


def _form(values: Any) -> str:
    if isinstance(values, tuple):
        return f"a sequence of length {len(values)}"
    return "a dict" if isinstance(values, dict) else "a number"


def _combine(values: Sequence[float], op: str) -> float:
    if float not in map(type, values):
        return _OPS[op](values)
    return math.nan if any(map(math.isnan, values)) else float(_OPS[op](values))
