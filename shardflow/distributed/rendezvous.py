"""How the members of a group, and only they, find each other and open a gloo connection of their own.

Rank 0 offers a fresh token in the group's store, the others answer under it with a nonce, and rank 0 confirms the
nonces. So keys left by an earlier connection, or by a job that torchrun restarted, are never taken for this one's.
"""

import os
import secrets
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from shardflow.distributed.group import disconnected, gloo_backend, name_ranks
from shardflow.errors import PeerError

_PROBE_SECONDS = 0.5


def ticks(timeout: float) -> Iterator[bool]:
    """Paces a polling loop, fast at first, until `timeout`. True now and then: time to look for dead ranks."""
    start = probed = time.monotonic()
    yield False
    while (now := time.monotonic()) - start < timeout:
        time.sleep(min(0.05, 1e-4 + (now - start) / 16))
        if due := now - probed > _PROBE_SECONDS:
            probed = now
        yield due


def open_backend(group: Any, timeout: float) -> Any:
    """A new gloo backend over the members of `group`, which all call this."""
    rank, size = group.rank(), group.size()
    store = dist.PrefixStore(f"shardflow/{dist.get_global_rank(group, 0)}", group.get_group_store())
    try:
        token = (_answer if rank else _offer)(store, group, timeout)
        # This call cannot be interrupted, but every rank is known to be about to make it.
        patience = timedelta(seconds=min(timeout, 30 + size / 4))
        with _threads_that_do_not_preempt():
            return dist.ProcessGroupGloo(dist.PrefixStore(token, store), rank, size, patience)
    except PeerError:
        raise
    except RuntimeError as error:
        _require_alive(group)
        raise PeerError(f"could not connect to the other ranks; one of them may have died: {error}") from error


@contextmanager
def _threads_that_do_not_preempt() -> Iterator[None]:
    """Threads that start in here inherit Linux's batch policy. Gloo's socket thread spins while a sender holds its
    lock, so one that took that sender's core would stall both ranks for a whole time slice."""
    with ExitStack() as restore:
        with suppress(OSError):  # sandboxes may refuse
            if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                restore.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def _offer(store: Any, group: Any, timeout: float) -> str:
    token = secrets.token_hex(8)
    answers = [f"{token}/answer/{rank}" for rank in range(1, group.size())]
    store.set("offer", token)
    for probe in ticks(timeout):
        if store.check(answers):
            store.set("confirmed", b" ".join(store.multi_get(answers)))
            for key in answers:
                store.delete_key(key)
            return token
        if probe:
            _require_alive(group)
    absent = [rank for rank, key in enumerate(answers, 1) if not store.check([key])]
    raise _too_late(name_ranks(absent), timeout)


def _answer(store: Any, group: Any, timeout: float) -> str:
    nonce, token = secrets.token_hex(8), ""
    for probe in ticks(timeout):
        if token and nonce in _read(store, "confirmed"):
            return token
        if (offered := _read(store, "offer")) != token:
            token = offered
            store.set(f"{token}/answer/{group.rank()}", nonce)
        if probe:
            _require_alive(group)
    raise _too_late("another rank", timeout)


def _read(store: Any, key: str) -> str:
    return store.get(key).decode() if store.check([key]) else ""


def _require_alive(group: Any) -> None:
    backend = gloo_backend(group)
    others = (rank for rank in range(group.size()) if rank != group.rank())
    if backend is not None and (gone := disconnected(backend, others)):
        raise PeerError(f"{name_ranks(gone)} died or exited before joining the others")


def _too_late(who: str, timeout: float) -> PeerError:
    return PeerError(
        f"{who} did not join within {timeout:g} s. Every rank of the group must iterate the same loaders in the "
        "same order; if a rank is only slow, raise `timeout`"
    )
