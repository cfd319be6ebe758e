"""Running a chain with no DataLoader2: in a plain loop, in torch's DataLoader, or inside an opaque part."""

from collections.abc import Generator
from contextlib import closing
from math import prod
from typing import Any

from torch.utils.data import IterDataPipe, get_worker_info

from shardflow.distributed.peers import Peers, membership
from shardflow.engine.epoch import Epoch
from shardflow.engine.prepare import SortResults
from shardflow.opaque.foreign import Foreign, Host
from shardflow.plan.node import Setting
from shardflow.plan.ops import Shard, Sort
from shardflow.plan.plan import Chain, Plan
from shardflow.plan.sources import ReadOpaque
from shardflow.sharding import DEFAULT
from shardflow.streams.stream import Run


def plan_for(chain: Chain, host: Host | None) -> Plan:
    """The chain keeps the sharding that was applied to it. Only a sort makes it talk to other ranks."""
    plan, worker, (rank, ranks) = Plan(chain, Setting()), get_worker_info(), membership()
    sorts = any(isinstance(node.op, Sort) for node in plan.nodes)
    if host:
        distributed = sorts and host.ranks is not None
        setting = Setting(distributed, host.replaces_sharding, seeds_agree=True, group=host.group, salt=host.salt)
        return Plan(chain, setting)
    refuse_sort_in_worker(sorts)
    if sorts and ranks > 1:
        instances = _instances_applied(plan)
        if instances not in (None, 1, ranks):
            raise ValueError(
                f"global_sort(): the chain is sharded {instances} ways but the process group has {ranks} ranks;"
                " name the ranks that share the data with DataLoader2(group=...)"
            )
        if instances != 1:
            return Plan(chain, Setting(distributed=True, replaces_sharding=True, seeds_agree=True))
    shardings = [node.op.sharding for node in plan.nodes if isinstance(node.op, Shard)]
    in_torch_loader = worker or (ranks > 1 and any(each.applied == ((DEFAULT, ranks, rank),) for each in shardings))
    if not in_torch_loader:
        return plan
    dataset: Any = getattr(worker.dataset, "_datapipe", worker.dataset) if worker else None
    if worker and worker.num_workers > 1 and (source := _unsharded_source(dataset)) is not None:
        raise ValueError(
            f"{source!r} has no sharding_filter(), so each of the DataLoader's workers would yield every record;"
            " add one"
        )
    # Records that a later pipe deals must first come alike in all instances.
    is_last = dataset is chain or all(Foreign(chain).heeded())  # type: ignore[arg-type]
    salt = (rank, worker.id if worker else 0) if is_last else ()
    return Plan(chain, Setting(seeds_agree=worker is not None, heeds_default=True, salt=salt))


def refuse_sort_in_worker(sorts: bool) -> None:
    if sorts and get_worker_info():
        raise RuntimeError(
            "global_sort() cannot run inside a worker of torch's DataLoader, which sees only a part of the data and"
            " cannot talk to other ranks; use shardflow.DataLoader2"
        )


def _unsharded_source(dataset: Any) -> Any | None:
    return Foreign(dataset).unsharded_source() if isinstance(dataset, IterDataPipe) else None


def _instances_applied(plan: Plan) -> int | None:
    """How many ways the user has sharded the chain, if at all."""
    counts = []
    for op, *_ in plan.nodes:
        if isinstance(op, Shard) and op.sharding.applied:
            counts.append(op.sharding.place()[0])
        elif isinstance(op, ReadOpaque):
            groups = (getattr(pipe, "groups", None) for pipe in op.foreign.pipes() if hasattr(pipe, "instance_id"))
            counts += [prod(instances for instances, _ in each.values()) for each in groups if each]
    return max(counts, default=None)


def ranks_of(plan: Plan) -> tuple[int, int]:
    return membership(plan.setting.group) if plan.setting.distributed else (0, 1)


def connect(plan: Plan) -> Peers:
    return Peers.connect(plan.setting.group) if plan.setting.distributed else Peers.alone()


def record_runs(plan: Plan, run: Run, sorts: SortResults) -> Generator[list[Any]]:
    epoch = Epoch(plan, run, sorts, "keep")
    with closing(connect(plan)) as peers, peers.guard(), epoch.open(peers):
        for piece in epoch.pieces():
            runs = piece.block.record_runs()
            del piece
            yield from runs
