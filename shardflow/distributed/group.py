"""Questions about the user's process group that need no other rank to answer."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

_PROBE_TAG = 0x5F10_0001


def is_initialised() -> bool:
    """Whether this process has a default process group."""
    return dist.is_available() and dist.is_initialized()


def membership(group: Any = None) -> tuple[int, int]:
    """This process's rank in `group` and the group's size; (0, 1) with no process group."""
    if not is_initialised():
        return 0, 1
    rank = dist.get_rank(group)
    if rank < 0:
        raise ValueError(f"rank {dist.get_rank()} is not a member of `group`; only its members may use it")
    return rank, dist.get_world_size(group)


def resolve(group: Any) -> Any:
    """The group that None stands for."""
    return dist.group.WORLD if group is None else group


def carrier(group: Any, device: torch.device) -> torch.device:
    """`device` if `group` can send tensors from it, or else the current device of a kind that it can."""
    kinds = [entry.partition(":")[0] for entry in dist.get_backend_config(group).split(",")]
    if device.type in kinds:
        return device
    return resolve(group).bound_device_id or torch.device(kinds[0])


def gloo_backend(group: Any) -> Any:
    """The gloo backend that carries the CPU tensors of `group`, or None."""
    if "cpu:gloo" not in dist.get_backend_config(group):
        return None
    return group._get_backend(torch.device("cpu"))


def disconnected(backend: Any, ranks: Iterable[int]) -> list[int]:
    """Those of `ranks` whose connection to this rank has closed. It does not wait, or disturb a collective."""
    gone = []
    for rank in ranks:
        try:  # gloo has no way to ask, but refuses a receive on a closed connection. Nothing is sent with this tag.
            backend.recv([torch.empty(0, device="cpu")], rank, _PROBE_TAG)
        except RuntimeError:
            gone.append(rank)
    return gone


def name_ranks(ranks: list[int]) -> str:
    """The words for `ranks` in a message."""
    if len(ranks) == 1:
        return f"rank {ranks[0]}"
    return "ranks " + ", ".join(map(str, ranks[:8])) + (f" and {len(ranks) - 8} more" if len(ranks) > 8 else "")
