"""Batches copied to a device ahead of their use."""

import copy
from collections import defaultdict
from collections.abc import Callable, MutableMapping
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import fields, is_dataclass
from functools import cache, partial
from typing import Any, NoReturn

import torch

from shardflow.block import Objects
from shardflow.streams.piece import Piece
from shardflow.wire import in_memory_order, is_plain_tensor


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
    """It stays one piece ahead of its reader, whose thread makes no copy on the host."""

    def __init__(self, source: Callable[[], Piece | None], device: torch.device) -> None:
        self._source = source
        accelerator = torch.accelerator.current_accelerator()
        has_streams = accelerator is not None and accelerator.type == device.type != "mps"
        if has_streams and device.index is None:
            device = torch.device(device.type, torch.accelerator.current_device_index())
        self._device = device
        self._stream = _side_stream(device) if has_streams else None
        self._thread = ThreadPoolExecutor(1, "shardflow-device")
        self._ahead: Callable[[], Piece] | None = None

    def next(self) -> Piece | None:
        if (finish := self._ahead or self._begin_copy()) is None:
            return None
        try:
            self._ahead = self._begin_copy()  # first, so that making it overlaps the sending of this one
        except Exception as error:  # it is due after the batches before it
            self._ahead = partial(_raise, error)
        return finish()

    def _begin_copy(self) -> Callable[[], Piece] | None:
        if (piece := self._source()) is None:
            return None
        records, parcels = piece.block.records(), {}
        if self._stream is not None:
            by_dtype: dict[torch.dtype, list[torch.Tensor]] = defaultdict(list)

            def collect(tensor: torch.Tensor) -> torch.Tensor:
                if is_plain_tensor(tensor):
                    by_dtype[tensor.dtype].append(tensor)
                return tensor

            map_tensors(records, collect)
            parcels = {dtype: _Parcel(tensors, self._stream, self._thread) for dtype, tensors in by_dtype.items()}

        def finish() -> Piece:
            copies = {dtype: iter(parcel.unpack()) for dtype, parcel in parcels.items()}

            def arrived(tensor: torch.Tensor) -> torch.Tensor:
                return next(copies[tensor.dtype]) if copies and is_plain_tensor(tensor) else tensor.to(self._device)

            return Piece(Objects(map_tensors(records, arrived)), piece.after)

        return finish


def _raise(error: Exception) -> NoReturn:
    raise error


class _Parcel:
    """Tensors of one dtype, sent end to end from pinned memory: a copy of its own costs a tensor 14 microseconds."""

    def __init__(self, tensors: list[torch.Tensor], stream: torch.Stream, thread: Executor) -> None:
        self._tensors, self._sizes = tensors, [tensor.numel() for tensor in tensors]
        # Both are allocated here, since an allocation on another thread would break the capture of a CUDA graph.
        self._pinned = torch.empty(sum(self._sizes), dtype=tensors[0].dtype, device="cpu", pin_memory=True)
        with stream:
            self._joined = torch.empty_like(self._pinned, device=stream.device)
        self._sending = thread.submit(self._send, stream)

    @torch.inference_mode()  # the caller may have been in it, which leaves the buffers unwritable outside it
    def _send(self, stream: torch.Stream) -> torch.Event:
        torch.cat(list(map(in_memory_order, self._tensors)), out=self._pinned)
        torch.accelerator.set_stream(stream)
        self._joined.copy_(self._pinned, non_blocking=True)
        return stream.record_event()

    def unpack(self) -> list[torch.Tensor]:
        """The tensors on the device. They are no views, or one label that is kept would hold a piece's images."""
        device = self._joined.device
        trainers = torch.accelerator.current_stream(device)
        trainers.wait_event(self._sending.result())
        self._joined.record_stream(trainers)  # else the next parcel could take its memory while this one is read
        copies = [torch.empty_like(tensor, device=device) for tensor in self._tensors]
        torch.split_with_sizes_copy(self._joined, self._sizes, out=list(map(in_memory_order, copies)))
        return copies


@cache
def _side_stream(device: torch.device) -> torch.Stream:
    """One for all epochs, since torch keeps each stream's freed memory for that stream alone."""
    return torch.Stream(device)
