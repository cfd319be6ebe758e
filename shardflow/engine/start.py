"""The start of an epoch: checking that the ranks agree, and choosing the cheapest feed that keeps them in step."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np

from shardflow.distributed.peers import Peers
from shardflow.engine.feeds import CountedFeed, Feed, OwnFeed, Progress
from shardflow.engine.lane import Lane, Mark
from shardflow.engine.schedule import Rule, Schedule, Steps, routes
from shardflow.engine.state import Position, State, first_difference
from shardflow.engine.votes import VotedFeed
from shardflow.errors import PeerError, StateError
from shardflow.plan.delivery import Delivery
from shardflow.plan.ops import ShuffleOp
from shardflow.plan.plan import Plan
from shardflow.seeds import digest
from shardflow.streams.stream import Run

_ALL_STEPS = 1 << 62


class Start(NamedTuple):
    """`is_own` says that positions are this rank's alone. Ranks that `end_together` wait there for others' errors."""

    feed: Feed
    is_own: bool
    end_together: bool


def rule_for(plan: Plan, delivery: Delivery, ranks: int, uneven: str | None) -> Rule:
    drop_last = delivery.batch is not None and delivery.batch.drop_last
    divisible = delivery.batched and delivery.batch is None
    return Rule(ranks, delivery.step_size, uneven or plan.default_uneven(delivery), drop_last, divisible)


def require_agreement(peers: Peers, plan: Plan, state: State, rule: Rule, limit: int | None) -> None:
    position = state.position
    if position is None:
        where = "the start of the epoch"
    elif position.rank is None:
        where = f"step {position.step} ({digest(position.marks)})"
    else:
        where = "a place of its own"
    ours = {
        "seed": [str(state.seed)],
        "epoch": [str(state.epoch)],
        "position": [where],
        "shuffle seed": [str(op.seed) for op, *_ in plan.nodes if isinstance(op, ShuffleOp)],
        "files or data": [line for lines in state.signature.data.values() for line in (*lines[1:], lines[0])],
        "choice of uneven": [rule.uneven],
        "batch size or number of steps": [] if rule.uneven == "keep" else [f"{rule.size} (limit {limit})"],
    }
    if len(set(peers.gather(digest(ours)))) == 1:
        return
    first, *others = peers.gather(ours)
    for subject, expected in first.items():
        for rank, theirs in enumerate(others, 1):
            if difference := first_difference(expected, theirs[subject]):
                raise PeerError(
                    f"the ranks disagree on the {subject}: rank 0 has {difference[0]}, rank {rank} has {difference[1]}"
                )


def open_feed(
    deliveries: Mapping[int, Delivery],
    shape: Delivery,
    rule: Rule,
    position: Position,
    run: Run,
    peers: Peers,
    cleanup: ExitStack,
) -> Start:
    """`deliveries` are those of this rank's shares; `shape` is any share's."""
    rank, shares = peers.rank, position.shares
    if position.rank is not None and rule.uneven != "keep":
        raise StateError(f"the state was saved with uneven='keep', and this loader has uneven={rule.uneven!r}")
    marks = list(position.marks) if position.rank is None else [position.marks[0]] * shares
    lanes = {share: cleanup.enter_context(Lane(each.stream, run, marks[share])) for share, each in deliveries.items()}
    start = Progress(position.step, marks)

    def own() -> Feed:
        return OwnFeed(shape, rule, start, run.meter, lanes[rank])

    if shares == peers.size == 1 and rule.uneven != "pad":
        return Start(own(), False, False)

    traits = [each.stream.traits for each in deliveries.values()]
    gathered = peers.gather([(each.length, each.members, each.seekable) for each in traits])
    known: list[Any] = [gathered[share % peers.size][share // peers.size] for share in range(shares)]
    lengths, members, seekable = zip(*known, strict=True)
    goes_alone = rule.uneven == "keep" and shares == peers.size
    if None not in lengths:
        left = np.array(lengths) - [mark.taken for mark in marks]
        steps = _ALL_STEPS if shape.limit is None else max(0, shape.limit - position.step)
        if goes_alone and not (shape.batched and all(seekable) and position.rank is None):
            feed = own()
            feed.last_step = position.step + min(steps, rule.count(left, rank))
            return Start(feed, True, np.ptp(lengths) <= 1)
        if position.step == 0 and left.sum() <= steps * rule.global_size and not (rule.divisible and None in members):
            rule.require_balance(int(left.sum()), sum(members) if rule.divisible else int(left.sum()))
        if shares == peers.size and all(seekable) and (runs := _silent_runs(rule, left, marks, steps)) is not None:
            together = not goes_alone or np.ptp(left) <= 1
            return Start(CountedFeed(shape, rule, start, run.meter, lanes[rank], rank, runs), False, together)
    if goes_alone:
        return Start(own(), True, False)
    return Start(VotedFeed(shape, rule, start, run.meter, lanes, peers), False, True)


def _silent_runs(rule: Rule, left: Any, marks: list[Mark], steps: int) -> list[Steps] | None:
    """All the steps that are left, if they move no record and cut no batch."""
    if rule.uneven == "pad" or any(mark.inner for mark in marks) or (rule.takes_over(len(left)) and np.ptp(left) > 1):
        return None
    schedule = Schedule(rule, left, np.ones(len(left), np.bool_), np.array([mark.taken for mark in marks]))
    runs = list(schedule.advance(steps))
    is_whole = schedule.is_over or sum(run.repeat for run in runs) == steps
    return runs if is_whole and not any(map(routes, runs)) else None
