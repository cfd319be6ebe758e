"""Collectives on the user's own group, gloo or NCCL, for tensors of any dtype and of different lengths."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from shardflow.distributed.group import membership


class TensorExchange:
    """Tensors travel as bytes, since backends refuse some dtypes, and on `device` if the group can carry them there."""

    def __init__(self, group: Any, device: torch.device) -> None:
        self.rank, self.size = membership(group)
        self._group = group
        self._device = device
        if self.size > 1:
            backends = dict(entry.split(":") for entry in dist.get_backend_config(group).split(","))
            if backends.get(device.type, "gloo") == "gloo":  # whose all-to-all is for the CPU
                self._device = torch.device("cpu" if "cpu" in backends else next(iter(backends)))

    def gather(self, own: torch.Tensor, lengths: Sequence[int]) -> torch.Tensor:
        """All ranks' 1-D tensors end to end. Rank r's has `lengths[r]` elements."""
        whole = torch.zeros(sum(lengths) * own.itemsize, dtype=torch.uint8, device=self._device)
        start = sum(lengths[: self.rank]) * own.itemsize
        whole[start : start + own.nbytes] = _bytes_of(own)
        dist.all_reduce(whole, group=self._group)  # an all-gather would pad every rank's part to the longest
        return whole.to(own.device).view(own.dtype)

    def all_to_all(self, sent: torch.Tensor, lengths: Sequence[int], into: torch.Tensor, due: Sequence[int]) -> None:
        """Sends rank r the next `lengths[r]` elements of `sent`, and fills `into` with `due[r]` elements from each."""
        target = _bytes_of(into)
        received = target if into.device.type == self._device.type else torch.empty_like(target, device=self._device)
        incoming, outgoing = ([count * sent.itemsize for count in counts] for counts in (due, lengths))
        dist.all_to_all_single(received, _bytes_of(sent).to(self._device), incoming, outgoing, group=self._group)
        if received is not target:
            target.copy_(received)


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_strided((len(tensor),), (1,)).view(torch.uint8)  # torch leaves any stride on one element or none
