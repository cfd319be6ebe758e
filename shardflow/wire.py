"""Any value as one buffer, for other processes of the same job. Arrays and tensors are rebuilt in place."""

import ctypes
import io
import math
import os
import pickle
import sys
import tempfile
from typing import Any

import cloudpickle
import numpy as np
import pyarrow as pa
import torch

from shardflow.collector import collector_paused

_ALIGNMENT = 64
_PADDING = memoryview(bytes(_ALIGNMENT))
_CLOSE_ON_EXEC = 1
_libc = ctypes.CDLL(None, use_errno=True)

# glibc keeps twice as much free memory as the largest block that was ever freed. Without this one, which is never
# touched, it would return each block's records and NumPy's temporaries to the system, and fault them in again.
np.empty(16 << 20, np.uint8)


def is_plain_tensor(value: Any) -> bool:
    """Whether it is a tensor with values in host memory, which its dtype, shape and strides describe in full."""
    if type(value) is not torch.Tensor or value.requires_grad or not value.is_cpu:
        return False
    return value.layout is torch.strided and not (value.is_quantized or value.is_nested) and value.numel() > 0


def in_memory_order(tensor: torch.Tensor) -> torch.Tensor:
    """The values in the order in which `empty_like` lays them out, so that channels-last stays so."""
    if tensor.is_contiguous():
        return tensor if tensor.ndim == 1 else tensor.flatten()  # each call into torch gives up the GIL
    has_gaps_or_repeats = torch.empty_like(tensor, device="meta").stride() != tensor.stride()
    return (tensor.clone() if has_gaps_or_repeats else tensor).as_strided((tensor.numel(),), (1,))


def _tensor_from_bytes(
    data: np.ndarray, dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...] = ()
) -> torch.Tensor:
    """Sort caches name this function and hold its arguments."""
    values = torch.from_numpy(data).view(dtype)
    return values.as_strided(shape, strides) if strides else values.reshape(shape)


class Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # torch's own pickle of a tensor takes 100 µs and carries the whole storage of a view.
        if not is_plain_tensor(value):
            return NotImplemented
        value = value.resolve_conj().resolve_neg()
        strides = () if value.is_contiguous() else torch.empty_like(value, device="meta").stride()
        dense = in_memory_order(value) if strides else value
        data = dense.as_strided((value.numel(),), (1,)).view(torch.uint8).numpy()
        return _tensor_from_bytes, (data, value.dtype, tuple(value.shape), strides)


def encode(value: Any) -> list[memoryview]:
    """Parts that `decode` reads once they are laid end to end. Large buffers are not copied."""
    buffers: list[pickle.PickleBuffer] = []
    body = io.BytesIO()
    try:
        Pickler(body, 5, buffer_callback=buffers.append).dump(value)
    except pickle.PicklingError, AttributeError:  # lambdas and local classes
        buffers.clear()
        body = io.BytesIO(cloudpickle.dumps(value, 5, buffers.append))
    views = [body.getbuffer(), *(buffer.raw() for buffer in buffers)]
    header = np.array([len(views), *map(len, views)], np.int64)
    parts = []
    for view in (memoryview(header.view(np.uint8).data), *views):
        parts += [view, _PADDING[: -len(view) % _ALIGNMENT]]
    return [part for part in parts if len(part)]


@collector_paused()
def decode(buffer: Any) -> Any:
    """The value in `buffer`. Its arrays point into the buffer, and are writable if the buffer is."""
    view = memoryview(buffer).cast("B")
    count = int(np.frombuffer(view, np.int64, 1)[0])
    views, end = [], 8 * (count + 1)
    for size in np.frombuffer(view, np.int64, count, 8).tolist():
        start = end + -end % _ALIGNMENT
        end = start + size
        views.append(view[start:end])
    return pickle.loads(views[0], buffers=views[1:])


def allocate(nbytes: int) -> memoryview:
    """A writable buffer from Arrow's pool, which reuses pages: touching fresh ones costs more than the copy."""
    return memoryview(pa.allocate_buffer(nbytes)).cast("B")


def allocate_array(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """`np.empty`, from the same pool."""
    return np.ndarray(shape, dtype, allocate(math.prod(shape) * dtype.itemsize))


def anonymous_file(label: str) -> int:
    """The descriptor of a file with no name, which on Linux is memory. `label` shows in /proc."""
    if sys.platform != "linux":
        with tempfile.TemporaryFile() as file:
            return os.dup(file.fileno())
    descriptor = _libc.memfd_create(label.encode(), _CLOSE_ON_EXEC)  # conda's Python has no `os.memfd_create`
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(descriptor)


def pack(value: Any) -> memoryview:
    """`encode` into a single buffer."""
    parts = encode(value)
    buffer, start = allocate(sum(map(len, parts))), 0
    for part in parts:
        buffer[start : start + len(part)] = part
        start += len(part)
    return buffer
