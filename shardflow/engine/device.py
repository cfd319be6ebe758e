"""Batches copied to a device ahead of their use."""

import copy
from collections.abc import Callable, MutableMapping
from dataclasses import fields, is_dataclass
from typing import Any

import torch

from shardflow.block import Objects
from shardflow.streams.piece import Piece


def map_tensors(value: Any, convert: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """`value` with each tensor converted, through dicts, lists, tuples, dataclasses and their subclasses."""
    if isinstance(value, torch.Tensor):
        return convert(value)
    if isinstance(value, list | tuple):
        items = [map_tensors(item, convert) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, MutableMapping):
        value = copy.copy(value)
        value.update({name: map_tensors(item, convert) for name, item in value.items()})
    elif is_dataclass(value) and not isinstance(value, type):
        value = copy.copy(value)
        for field in fields(value):
            object.__setattr__(value, field.name, map_tensors(getattr(value, field.name), convert))
    return value


class DeviceCopier:
    """It stays one piece ahead of its reader. An accelerator is copied to from pinned memory, on a side stream."""

    def __init__(self, source: Callable[[], Piece | None], device: torch.device) -> None:
        self._source = source
        accelerator = torch.accelerator.current_accelerator()
        has_streams = accelerator is not None and accelerator.type == device.type != "mps"
        if has_streams and device.index is None:
            device = torch.device(device.type, torch.accelerator.current_device_index())
        self._device = device
        self._stream = torch.Stream(device) if has_streams else None
        self._ahead: tuple[Piece, list[torch.Tensor], Any] | None = None

    def next(self) -> Piece | None:
        current = self._ahead or self._begin_copy()
        if current is None:
            return None
        piece, tensors, copied = current
        if self._stream is not None:
            trainers = torch.accelerator.current_stream(self._device)
            trainers.wait_event(copied)
            for tensor in tensors:  # else its memory could be reused for a copy while a kernel still reads it
                tensor.record_stream(trainers)
        self._ahead = self._begin_copy()
        return piece

    def _begin_copy(self) -> tuple[Piece, list[torch.Tensor], Any] | None:
        if (piece := self._source()) is None:
            return None
        records, tensors = piece.block.records(), []

        def copy_ahead(tensor: torch.Tensor) -> torch.Tensor:
            tensors.append((tensor.pin_memory() if tensor.is_cpu else tensor).to(self._device, non_blocking=True))
            return tensors[-1]

        if self._stream is None:
            return Piece(Objects(map_tensors(records, lambda tensor: tensor.to(self._device))), piece.after), [], None
        with self._stream:
            records = map_tensors(records, copy_ahead)
        return Piece(Objects(records), piece.after), tensors, self._stream.record_event()
