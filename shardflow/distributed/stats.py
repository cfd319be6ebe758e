"""Running statistics of an epoch, kept on each rank and reduced once at its end."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from shardflow.distributed.collectives import gather_values
from shardflow.distributed.group import membership
from shardflow.distributed.moments import Moments, merge
from shardflow.distributed.reduce import all_reduce

_CPU = torch.device("cpu")
_FOLD_UPDATES = 256
_FOLD_ENTRIES = 1 << 16


@dataclass(frozen=True)
class Summary:
    """One name's statistics over all ranks. `count` is the total weight; with none, all but `sum` are NaN."""

    count: float
    sum: float
    mean: float
    var: float
    std: float
    min: float
    max: float


class EpochStats:
    """Weighted count, sum, mean, population variance, minimum and maximum of named values, in constant memory."""

    def __init__(self) -> None:
        self._series: dict[tuple[str, torch.device], _Series] = {}

    def update(self, values: Mapping[str, Any], weight: Any = 1) -> None:
        """Adds each value: a number, or a 1-D tensor with one entry a record. It neither communicates nor waits.

        Every number and every entry counts `weight` times. So pass the batch size with a batch's mean, and leave the
        default with one entry a record. `weight` may be a tensor too, with one element or with one for each entry.
        """
        if not isinstance(values, Mapping):
            raise TypeError(f"EpochStats.update takes a dict such as {{'loss': loss}}, got {type(values).__name__}")
        weight = _entries(weight, "weight")
        if isinstance(weight, float):
            valid = 0 <= weight < math.inf
        else:  # looking at a device's tensor would wait for it; a bad weight there makes the statistics NaN
            valid = not weight.is_cpu or bool(((weight >= 0) & weight.isfinite()).all())
        if not valid:
            raise ValueError(f"EpochStats.update: weight must be finite and not negative, got {weight}")
        checked = {name: _entries(value, name) for name, value in values.items()}
        for name, value in checked.items():
            if _length(weight) not in (1, _length(value)):
                raise ValueError(
                    f"EpochStats.update: {name!r} has {_length(value)} entries, but weight has {_length(weight)}"
                )
        for name, value in checked.items():
            devices = (part.device for part in (value, weight) if isinstance(part, torch.Tensor) and not part.is_cpu)
            key = (name, next(devices, _CPU))
            if key not in self._series:
                self._series[key] = _Series(key[1])
            self._series[key].add(value, weight)

    def reduce(self, group: Any = None) -> dict[str, Summary]:
        """The statistics over the ranks of `group`, which all call this, for every name that any of them saw.

        It changes nothing here, so it may be called again after further updates.
        """
        names = list(dict.fromkeys(name for name, _ in self._series))
        if membership(group)[1] > 1:
            names = list(dict.fromkeys(name for theirs in gather_values(names, group) for name in theirs))
        if not names:
            return {}
        columns = {name: [_nothing(_CPU)] for name in names}
        for (name, _), series in self._series.items():
            columns[name].append(series.fold().cpu())
        local = torch.cat([_fold(torch.cat(parts, 1)) for parts in columns.values()], 1)

        def over_ranks(row: torch.Tensor, op: Any = "sum") -> torch.Tensor:
            return row.new_tensor(all_reduce(row.tolist(), op, group))

        moments = merge(Moments(*local[:3]), over_ranks)
        table = torch.stack([*moments, over_ranks(local[3], "min"), over_ranks(local[4], "max")])
        return {name: _summarise(*column) for name, column in zip(names, table.T.tolist(), strict=True)}


class _Series:
    """One name's values on one device. They wait in lists and are folded many at a time, so an update costs little."""

    def __init__(self, device: torch.device) -> None:
        self._folded = _nothing(device)
        self._numbers: list[tuple[float, float]] = []
        self._tensors: list[torch.Tensor] = []  # each a row of values above a row of weights
        self._entries = 0

    def add(self, value: float | torch.Tensor, weight: float | torch.Tensor) -> None:
        if isinstance(value, float) and isinstance(weight, float):
            self._numbers.append((value, weight))
        else:
            pairs = self._folded.new_empty(2, _length(value))
            for row, part in zip(pairs, (value, weight), strict=True):
                row.fill_(part) if isinstance(part, float) else row.copy_(part, non_blocking=True)
            self._tensors.append(pairs)
        self._entries += _length(value)
        if self._entries >= _FOLD_ENTRIES or len(self._numbers) + len(self._tensors) >= _FOLD_UPDATES:
            self.fold()

    def fold(self) -> torch.Tensor:
        """The statistics so far, as a column for `_fold`."""
        if self._numbers:
            self._tensors.append(self._folded.new_tensor(self._numbers).T)
        if self._tensors:
            values, weights = torch.cat(self._tensors, 1)
            weights = weights.where(weights >= 0, math.nan)
            entries = torch.stack([weights, weights * values, torch.zeros_like(values), values, values])
            entries = entries.where(weights != 0, _nothing(values.device))  # the mean of an empty batch is NaN
            self._folded = _fold(torch.cat([self._folded, entries], 1))
        self._numbers, self._tensors, self._entries = [], [], 0
        return self._folded


def _nothing(device: torch.device) -> torch.Tensor:
    """The column of no values. It is filled in on the device, because copying it there would wait."""
    column = torch.zeros(5, 1, dtype=torch.float64, device=device)
    column[3].fill_(math.inf)
    column[4].fill_(-math.inf)
    return column


def _fold(columns: torch.Tensor) -> torch.Tensor:
    """Columns of (weight, total, squares, minimum, maximum), merged into one."""
    return torch.stack([*merge(Moments(*columns[:3]), torch.sum), columns[3].min(), columns[4].max()])[:, None]


def _summarise(weight: float, total: float, squares: float, least: float, most: float) -> Summary:
    if not weight:
        return Summary(0, 0.0, *[math.nan] * 5)
    var = squares / weight
    return Summary(int(weight) if weight.is_integer() else weight, total, total / weight, var, var**0.5, least, most)


def _entries(value: Any, name: str) -> float | torch.Tensor:
    """A float, or a 1-D tensor outside autograd."""
    if isinstance(value, int | float):
        return float(value)
    if not isinstance(value, torch.Tensor) and (array := np.asarray(value)).dtype.kind in "biuf":
        value = torch.from_numpy(array.astype(np.float64))
    if not isinstance(value, torch.Tensor) or value.is_complex():
        raise TypeError(f"EpochStats.update: {name!r} must be a real number or a 1-D tensor, got {value!r:.80}")
    if value.ndim > 1:
        raise ValueError(
            f"EpochStats.update: {name!r} has shape {tuple(value.shape)}; "
            "pass a number or a 1-D tensor with one entry a record"
        )
    return float(value.item()) if value.is_cpu and value.numel() == 1 else value.detach().reshape(-1)


def _length(value: float | torch.Tensor) -> int:
    return 1 if isinstance(value, float) else len(value)
