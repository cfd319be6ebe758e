"""A check of shardflow's promises on your own chain, where your functions could break them."""

import hashlib
import pickle
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch.utils.data import IterDataPipe

from shardflow.dataloader2 import DataLoader2, MultiProcessingReadingService
from shardflow.distributed.launch import on_ranks
from shardflow.distributed.peers import Peers, membership
from shardflow.meter import Meter
from shardflow.pipe import Pipe, as_pipe
from shardflow.plan import ops
from shardflow.plan.node import Setting
from shardflow.plan.plan import Plan
from shardflow.stages.functions import brief

__all__ = ["check"]


def check(
    pipe: IterDataPipe, *, world_sizes: Sequence[int] = (2, 3), num_workers: int = 2, resumes: int = 3, **options: Any
) -> str:
    """Raise AssertionError unless the chain delivers each record once, ignores the number of workers, keeps ranks in
    step and resumes exactly. Return a summary of what was checked.

    It runs whole epochs, alone and on local ranks of each of `world_sizes` (under a process group, on its ranks), so
    give it a small data set. `options` go to DataLoader2.
    """
    chain = as_pipe(pipe)
    plan = Plan(chain, Setting())
    traits = plan.stream(plan.open(Meter(), refresh=True), 1, 0).traits
    if traits.endless:
        raise ValueError("check() runs whole epochs; end the cycle() with a count or a header()")
    checker = _Checker(chain, plan.is_opaque, traits.batched, num_workers, resumes, options)
    joined = membership()[1]
    sizes = [joined] if joined > 1 else [size for size in world_sizes if size > 1]
    checker.workers_and_resume(alone=True)
    witness, expected = checker.witness()
    for size in sizes:
        work = partial(checker.on_each_rank, witness, expected)
        work() if joined > 1 else on_ranks(work, size)
    compared = f"{expected.total()} records of {witness!r} came once" if witness else "no records could be compared"
    return f"On {[1, *sizes]} rank(s), with 0 and {num_workers} workers, steps and resumes matched, and {compared}."


class _Seen(NamedTuple):
    """Enough of an item to compare it and to name it."""

    digest: bytes
    text: str


@dataclass
class _Checker:
    chain: Pipe
    is_opaque: bool
    batched: bool
    workers: int
    resumes: int
    options: dict[str, Any]

    def loader(self, chain: Pipe, workers: int, alone: bool, **changes: Any) -> DataLoader2:
        service = MultiProcessingReadingService(workers) if alone else None
        return DataLoader2(chain, reading_service=service, num_workers=workers, **{**self.options, **changes})

    def epoch(self, workers: int, alone: bool, state: Any = None) -> tuple[list[_Seen], list[Any]]:
        with self.loader(self.chain, workers, alone) as loader:
            if state:
                loader.load_state_dict(state)
            items, states = [], [loader.state_dict()]
            for item in loader:
                items.append(_Seen(_digest(item), brief(item)))
                states.append(loader.state_dict())
            return items, states

    def workers_and_resume(self, alone: bool) -> None:
        items, states = self.epoch(self.workers, alone)
        if self.is_opaque:
            _require_same(items, self.epoch(self.workers, alone)[0], "a second run with the same seed")
        else:
            _require_same(items, self.epoch(0, alone)[0], f"0 workers instead of {self.workers}")
        for number in range(1, self.resumes + 1):
            step = len(items) * number // (self.resumes + 1) or min(1, len(items))
            rest, _ = self.epoch(self.workers if self.is_opaque else 0, alone, states[step])
            _require_same(items[step:], rest, f"a resume after step {step}", step)

    def records(self, chain: Pipe, workers: int, alone: bool, **changes: Any) -> Counter[_Seen]:
        is_batched = isinstance(chain.op, ops.BatchOp | ops.BatchByTokens)
        with self.loader(chain, workers, alone, uneven=None if is_batched else "keep", **changes) as loader:
            records = (record for item in loader for record in (item if is_batched else [item]))
            return Counter(_Seen(_digest(record), brief(record)) for record in records)

    def witness(self) -> tuple[Pipe | None, Counter[_Seen]]:
        """The longest start of the chain whose records owe nothing to chance or to how they were shared out."""
        for candidate in _comparable_starts(self.chain):
            records = self.records(candidate, 0, True, seed=0)
            if _counts(records) == _counts(self.records(candidate, 0, True, seed=1)):
                return candidate, records
        return None, Counter()

    def on_each_rank(self, witness: Pipe | None, expected: Counter[_Seen]) -> None:
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
        with closing(Peers.connect()) as peers, peers.guard():
            if witness:
                found = sum(peers.gather(self.records(witness, self.workers, False)), Counter[_Seen]())
                _require_once(expected, found, peers.size)
            steps = peers.gather(len(self.epoch(self.workers, False)[0]))
            if self.batched and self.options.get("uneven") != "keep" and len(set(steps)) > 1:
                raise AssertionError(f"the ranks took {steps} steps")
            if min(steps):  # a rank with no records has no position to resume from
                self.workers_and_resume(alone=False)


def _comparable_starts(chain: Pipe) -> Iterator[Pipe]:
    plan = Plan(chain, Setting())
    kinds = [type(node.op) for node in plan.nodes]
    after_sharding = (
        plan.nodes[kinds.index(ops.Shard) :] if ops.Shard in kinds else plan.nodes if plan.is_opaque else []
    )
    if not any(_depends_on_share(node.op, is_last=node is plan.root) for node in after_sharding):
        yield chain
    if len(chain.inputs) == 1 and not isinstance(chain.op, ops.Shard):
        yield from _comparable_starts(chain.inputs[0])


def _depends_on_share(op: Any, is_last: bool) -> bool:
    if isinstance(op, ops.BatchOp | ops.BatchByTokens):
        return not is_last or getattr(op, "drop_last", False)
    if isinstance(op, ops.MixOp):
        return op.stop == "first"
    return isinstance(op, ops.PackOp | ops.Header | ops.Enumerate | ops.FullSync)


def _counts(records: Counter[_Seen]) -> Counter[bytes]:
    return Counter(seen.digest for seen in records.elements())


def _require_once(expected: Counter[_Seen], found: Counter[_Seen], ranks: int) -> None:
    wanted, got = _counts(expected), _counts(found)
    for digest, text in (*expected, *found):
        if wanted[digest] != got[digest]:
            raise AssertionError(
                f"not exactly once: {text} came {got[digest]} time(s) on {ranks} ranks and {wanted[digest]} on one."
                " Is there a sharding_filter() on every path, and does each function depend on its record alone?"
            )


def _require_same(expected: list[_Seen], found: list[_Seen], change: str, first: int = 0) -> None:
    for step, (ours, theirs) in enumerate(zip_longest(expected, found, fillvalue=_Seen(b"", "nothing")), first):
        if ours.digest != theirs.digest:
            raise AssertionError(
                f"{change} changed step {step} from {ours.text} to {theirs.text}. A function may keep state between"
                " records, or draw from a generator of its own instead of the global ones"
            )


def _digest(value: Any) -> bytes:
    digest = hashlib.blake2b(digest_size=16)
    _feed(value, digest.update)
    return digest.digest()


def _feed(value: Any, update: Callable[[bytes], None]) -> None:
    """Pickles of equal values differ, by which of their parts are one object."""
    update(type(value).__name__.encode())
    if isinstance(value, torch.Tensor):
        update(f"{value.dtype}{value.shape}".encode())
        update(value.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes())
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        update(f"{value.dtype}{value.shape}".encode() + value.tobytes())
    elif isinstance(value, pa.RecordBatch | pa.Table):
        _feed(value.to_pydict(), update)
    elif isinstance(value, Mapping):
        _feed(list(value.items()), update)
    elif isinstance(value, list | tuple | np.ndarray | set | frozenset):
        parts = list(map(_digest, value))
        update(b"".join(sorted(parts) if isinstance(value, set | frozenset) else parts))
    elif hasattr(value, "getbands"):
        _feed(np.asarray(value), update)
    else:
        _feed(vars(value), update) if getattr(value, "__dict__", None) else update(pickle.dumps(value))
