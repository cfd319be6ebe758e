"""The feed for ranks that must tell each other what they have: lengths are unknown, or records change rank.

A vote settles many steps at once. It falls on a step that all ranks know beforehand, so it cannot cross with the
trainer's own collectives, and before the agreed steps run out, so the workers never run dry.
"""

from collections import deque
from collections.abc import Mapping, Sequence
from time import perf_counter
from typing import Any

import numpy as np
import pyarrow as pa

from shardflow import wire
from shardflow.block import Batches, Block, Columns, Objects, concat, offsets_of
from shardflow.collector import collector_paused
from shardflow.distributed.peers import Peers
from shardflow.engine.feeds import NOTHING, Feed, Progress, drain
from shardflow.engine.lane import Lane, Mark, count_members
from shardflow.engine.schedule import Route, Rule, Schedule, Steps, routes
from shardflow.meter import Meter
from shardflow.plan.delivery import Delivery
from shardflow.streams.piece import Piece

VALID = "__valid__"
_MIN_ROUND_STEPS, _ROUND_STEPS = 128, 4096
_ROUND_BYTES = 64 << 20
_ROUND_SECONDS = 10.0  # a vote is nothing beside this, and longer rounds would only read further ahead
_READ_SECONDS = 0.01


class VotedFeed(Feed):
    votes = True

    def __init__(
        self, delivery: Delivery, rule: Rule, start: Progress, meter: Meter, lanes: Mapping[int, Lane], peers: Peers
    ) -> None:
        super().__init__(delivery, rule, start, meter)
        self._lanes, self._peers = lanes, peers
        taken = np.array([mark.taken for mark in start.marks], np.int64)
        self._schedule = Schedule(rule, np.zeros_like(taken), np.zeros(len(taken), np.bool_), taken)
        self._ready: deque[Piece] = deque()
        self._current = self._next_vote = start.step
        self._pace, self._wanted, self._most_wanted = 0, self._schedule.lookahead(), 0
        self._last_vote = start.step, perf_counter()

    def draw(self, index: int, wanted: int) -> Piece:
        if not self._ready:
            return NOTHING
        piece = self._ready.popleft()
        if wanted < len(piece.block):
            self._ready.appendleft(piece.slice(wanted, len(piece.block)))
        return piece.slice(0, min(wanted, len(piece.block)))

    def count_dropped(self) -> None:
        if self._steps_allowed and not self._delivery.stream.traits.endless:
            self._meter.count("dropped", sum(map(drain, self._lanes.values())))

    def before_step(self) -> None:
        if self.last_step is None:
            self._read_ahead()
            if self._current == self._next_vote:
                self._hold_round()
        self._current += 1

    def _read_ahead(self) -> None:
        """Two steps' worth for each step delivered, or more if that is quick, lets rounds grow with no long stall."""
        deadline = perf_counter() + _READ_SECONDS
        while self._wanted < self._most_wanted:
            self._wanted += 2 * self._pace
            self._fill()
            if perf_counter() > deadline:
                return

    def _fill(self) -> None:
        for lane in self._lanes.values():
            lane.fill(self._wanted)

    def _hold_round(self) -> None:
        runs: list[Steps] = []
        while not (runs or self._schedule.is_over) and self._steps_allowed:
            self._fill()
            with self._meter.timed("other ranks"):
                runs = self._vote()
            self._pace, self._wanted = self._schedule.pace(), self._schedule.lookahead()
        record_bytes = max((lane.record_bytes() for lane in self._lanes.values() if lane.buffered), default=1)
        self._most_wanted = self._wanted + min(self._steps_a_round() * self._pace, _ROUND_BYTES // record_bytes)
        if runs:
            with self._meter.timed("other ranks"):
                self._carry_out(runs)
        self._next_vote = self._step - sum(run.repeat for run in runs) // 2
        if self._schedule.is_over or not self._steps_allowed:
            self.last_step = self._step

    def _steps_a_round(self) -> int:
        """As many as the trainer has lately taken in `_ROUND_SECONDS`."""
        (step, then), now = self._last_vote, perf_counter()
        self._last_vote = self._current, now
        return min(_ROUND_STEPS, max(_MIN_ROUND_STEPS, int((self._current - step) * _ROUND_SECONDS / (now - then))))

    def _vote(self) -> list[Steps]:
        rule, lanes = self._rule, self._lanes
        own = [
            (lane.buffered, lane.ended, lane.members() if rule.divisible and lane.ended else 0)
            for lane in lanes.values()
        ]
        left, ended, members = np.array(self._by_share(own), np.int64).T
        schedule = self._schedule = Schedule(rule, left, ended.astype(np.bool_), self._schedule.taken)
        if rule.divisible and rule.uneven == "balance" and schedule.in_tail:
            cuts = schedule.extra_cuts(members)
            schedule.left += cuts
            for share, lane in lanes.items():
                if cuts[share]:
                    lane.cut_more(int(cuts[share]))
        return list(schedule.advance(min(_ROUND_STEPS, self._steps_allowed)))

    def _by_share(self, own: Sequence[Any]) -> list[Any]:
        """From every rank one value for each of its shares."""
        ranks, gathered = self._peers.size, self._peers.gather(own)
        return [gathered[share % ranks][share // ranks] for share in range(len(self._schedule.taken))]

    @collector_paused()
    def _carry_out(self, runs: list[Steps]) -> None:
        rank = self._peers.rank
        marks: dict[int, list[Any]] = {share: [] for share in self._lanes}
        outgoing: list[list[Block]] = [[] for _ in range(self._peers.size)]
        moves = list(map(routes, runs))
        plans = []
        for run, moving in zip(runs, moves, strict=True):
            parts = []
            for share, lane in self._lanes.items():
                width = int(run.takes[share])
                block, mark = lane.take(run.repeat * width)
                marks[share] += [tuple(mark(step * width)) for step in range(1, run.repeat + 1)]
                parts.append(block)
            own = _by_step(parts, run.repeat)
            kept = Route(rank, rank, 0, min(len(own) // run.repeat, int(run.sizes[rank])))
            for route in kept, *moving:
                if route.sender == rank:
                    outgoing[route.receiver].append(_part_of_each_step(own, run.repeat, route))
            plans.append([kept, *(route for route in moving if route.receiver == rank)])

        incoming = {rank: deque(outgoing[rank])}
        if any(moves):
            payloads = [wire.pack(blocks) if blocks and to != rank else None for to, blocks in enumerate(outgoing)]
            received = enumerate(self._peers.exchange(payloads))
            incoming |= {sender: deque(wire.decode(payload)) for sender, payload in received if len(payload)}
        all_marks, first = self._by_share(list(marks.values())), self._step
        for run, arriving in zip(runs, plans, strict=True):
            parts = [incoming[route.sender].popleft() for route in arriving]
            padded = count_members(parts[-1]) if arriving[-1].is_repeat else 0
            if self._rule.uneven == "pad":
                parts = [_flagged(part, not route.is_repeat) for part, route in zip(parts, arriving, strict=True)]
            if len(records := _by_step(parts, run.repeat)):
                self._queue(self._as_steps(records), all_marks, self._step - first, padded)

    def _queue(self, steps: Block, marks: list[list[Any]], offset: int, padded: int) -> None:
        first, delivered = self._step, self._tally(steps)

        def progress(n: int) -> Progress:  # only an epoch's last step is padded
            return Progress(first + n, [Mark(*share[offset + n - 1]) for share in marks], delivered(n) - padded, padded)

        self._ready.append(Piece(steps, progress))


def _by_step(parts: Sequence[Block], steps: int) -> Block:
    """Each part holds equally many records for each step. The result has all of the first step's first."""
    parts = [part for part in parts if len(part)]
    if len(parts) <= 1 or steps == 1:
        return concat(parts)
    starts = offsets_of(list(map(len, parts)))
    return concat(parts).take(
        np.hstack([np.arange(*starts[i : i + 2]).reshape(steps, -1) for i in range(len(parts))]).ravel()
    )


def _part_of_each_step(block: Block, steps: int, route: Route) -> Block:
    if (route.stop - route.start) * steps == len(block):
        return block
    return block.take(np.arange(len(block)).reshape(steps, -1)[:, route.start : route.stop].ravel())


def _flagged(block: Block, valid: bool) -> Block:
    if isinstance(block, Batches):
        return Batches(_flagged(block.members, valid), block.offsets, block.wrapper)
    if isinstance(block, Columns):
        return Columns(block.table.append_column(VALID, pa.repeat(valid, len(block))))
    return Objects([{**record, VALID: valid} if isinstance(record, Mapping) else record for record in block.records()])
