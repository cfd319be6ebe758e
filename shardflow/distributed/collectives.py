"""Collectives on the user's own group, gloo or NCCL, of more than one rank."""

import pickle
import time
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from shardflow.distributed.group import carrier, resolve
from shardflow.distributed.link import finishes_soon
from shardflow.distributed.peers import check_channels
from shardflow.errors import PeerError

_LENGTH_BYTES = 8
_GRACE_SECONDS = 2.0  # for a rank whose loader failed to catch the error and join this collective after all


def gather_rows(row: np.ndarray, group: Any) -> np.ndarray:
    """Every rank's `row`, stacked. All rows must have one size."""
    size = dist.get_world_size(group)
    # Sent straight to each rank: gloo's all-gather passes it round a ring, which takes a step for each rank.
    sent = torch.from_numpy(row[None].repeat(size, 0)).to(carrier(group, torch.device("cpu")))
    received = torch.empty_like(sent)
    _finish(dist.all_to_all_single(received, sent, group=group, async_op=True), received, group)
    return received.cpu().numpy()


def gather_values(value: Any, group: Any) -> list[Any]:
    """Every rank's picklable `value`: one message if all are small, and a second for the rest if not.

    The first has a size that depends on the group alone, since a rank that sends more than expected aborts gloo.
    """
    body = pickle.dumps(value)
    message = len(body).to_bytes(_LENGTH_BYTES, "little") + body
    first = 1024 * min(16, max(2, 64 // dist.get_world_size(group)))
    rows = gather_rows(_padded(message[:first], first), group)
    rest = _LENGTH_BYTES + int(rows.view("<i8")[:, 0].max()) - first
    if rest > 0:
        rows = np.hstack([rows, gather_rows(_padded(message[first:], rest), group)])
    return [pickle.loads(row[_LENGTH_BYTES:].data) for row in rows]


def reduce_tensor(tensor: torch.Tensor, op: Any, group: Any) -> torch.Tensor:
    """The element-wise reduction of tensors of one shape and dtype, as a new tensor."""
    result = tensor.detach().to(carrier(group, tensor.device), copy=True, memory_format=torch.contiguous_format)
    _finish(dist.all_reduce(result, op, group, async_op=True), result, group)
    return result.to(tensor.device)


def _padded(data: bytes, length: int) -> np.ndarray:
    return np.frombuffer(data.ljust(length, b"\0"), np.uint8)


def _finish(work: Any, result: torch.Tensor, group: Any) -> None:
    """Waits for `work`. On the CPU, Ctrl-C and the failure of another rank's loader end the wait."""
    started = time.monotonic()
    while result.is_cpu and not finishes_soon(work):
        if time.monotonic() - started > _GRACE_SECONDS:
            check_channels(resolve(group))
    try:
        work.wait()
    except RuntimeError as error:
        check_channels(resolve(group))
        raise PeerError(f"another rank died, exited or did not join this collective in time: {error}") from error
