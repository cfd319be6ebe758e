"""One epoch of a plan on one rank."""

from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from operator import length_hint
from typing import Any

import torch

from shardflow.distributed.peers import Peers
from shardflow.engine.device import DeviceCopier
from shardflow.engine.feeds import Feed, Progress
from shardflow.engine.lane import Mark
from shardflow.engine.prepare import Preparation, SortResults
from shardflow.engine.start import Start, open_feed, require_agreement, rule_for
from shardflow.engine.state import Position, Signature, State
from shardflow.plan.delivery import Delivery
from shardflow.plan.plan import Plan
from shardflow.streams.piece import Piece
from shardflow.streams.stream import Run
from shardflow.streams.tasks import Chunking
from shardflow.streams.transform import Transformer

_PIECE_RECORDS = 4096
_LINGER_SECONDS = 2.0
WAITED = "waited"


@dataclass
class Epoch:
    """`saved` is the state to resume from. Call `open`, then take `item_runs` or `pieces`."""

    plan: Plan
    run: Run
    sorts: SortResults
    uneven: str | None = None
    saved: State | None = None

    def __post_init__(self) -> None:
        self.is_finished = False
        self._progress: Callable[[], Progress | None] = lambda: None

    @contextmanager
    def open(self, peers: Peers) -> Iterator[None]:
        """Agree with the other ranks and sort. On leaving, stop all reading."""
        with ExitStack() as cleanup:
            with self.run.meter.timed(WAITED):
                self._prepare(peers, cleanup)
            try:
                yield
            finally:
                progress = self._progress()
                self._progress = lambda: progress
                del self._start, self._next_piece

    def _prepare(self, peers: Peers, cleanup: ExitStack) -> None:
        plan, run, saved = self.plan, self.run, self.saved
        if peers.size > 1:
            plan.require_sharded_files()
        prepared = plan.open(run.meter, refresh=True)
        shares = saved.position.shares if saved and saved.position else peers.size
        shape = Delivery.of(plan.stream(prepared, shares, 0))
        rule = rule_for(plan, shape, peers.size, self.uneven)
        if peers.size > 1 or plan.setting.in_loader:
            signature = Signature.of(plan, prepared, peers.size)
            self.start_state = State(run.seed, run.epoch, saved.position if saved else None, signature)
            require_agreement(peers, plan, self.start_state, rule, shape.limit)
            if saved:
                saved.require_chain(signature)
                saved.require_resumable(plan, signature, shape, peers.rank, peers.size)

        Preparation(plan, prepared, shares, peers, run).carry_out(self.sorts, cleanup)
        own = range(peers.rank, shares, peers.size)
        deliveries = {share: Delivery.of(plan.stream(prepared, shares, share)) for share in own}
        shape = next(iter(deliveries.values()), shape)
        position = (saved and saved.position) or Position(0, shares, [Mark()] * shares)
        self._peers, self._position = peers, position
        self._start: Start = open_feed(deliveries, shape, rule, position, run, peers, cleanup)
        self._owner = peers.rank if self._start.is_own else None
        self._delivering = [WAITED, *(step.label for step in shape.finishing[-1:])]  # the last stage may defer work
        self._next_piece = self._finisher(self._start.feed, shape, cleanup)

    def _finisher(self, feed: Feed, shape: Delivery, cleanup: ExitStack) -> Callable[[], Piece | None]:
        if not shape.finishing:
            draw = partial(feed.draw, 0, 1 + _PIECE_RECORDS // shape.step_size)
            return lambda: piece if len((piece := draw()).block) else None
        salt = (*self.plan.setting.salt, *shape.stream.traits.salt, self._peers.rank)
        transformer = Transformer(shape.finishing, self.run, salt, Chunking(), feed.draw, self._position.step)
        cleanup.enter_context(closing(transformer))

        def finished() -> Piece | None:
            if (piece := transformer.next()) is None:
                return None
            after = piece.after
            return Piece(piece.block, lambda n: after(n)[0][0])

        return finished

    def pieces(self) -> Iterator[Piece]:
        """For a chain that is read with `uneven="keep"` and never saved."""
        return iter(self._next_piece, None)

    def item_runs(self, device: torch.device | None = None) -> Generator[Iterator[Any]]:
        """The steps, in runs that must each be used up: a generator between them and the loop would slow each step."""
        peers, meter, (feed, _, end_together) = self._peers, self.run.meter, self._start
        next_piece = DeviceCopier(self._next_piece, device).next if device else self._next_piece
        made, has_arrived = self._position.step, False
        waiting: list[Piece] = []

        def before_step() -> None:
            if feed.votes:
                with meter.timed(WAITED):
                    feed.before_step()

        def voting(items: Iterator[Any]) -> Iterator[Any]:
            for item in items:
                yield item
                before_step()

        before_step()
        while True:
            with meter.timed(WAITED):
                peers.check()
                if (piece := waiting.pop(0) if waiting else next_piece()) is None:
                    break
                made += len(piece.block)
                if end_together and not has_arrived and feed.last_step is not None and made >= feed.last_step - 1:
                    # A rank with one step fewer waits for this one at its end, so the last step is made early.
                    waiting, has_arrived = list(iter(next_piece, None)), True
                    peers.arrive()
                runs = self._track(piece)
                del piece
            yield from map(voting, runs) if feed.votes else runs
        with meter.timed(WAITED):
            feed.count_dropped()
            if not has_arrived:
                peers.arrive()
            if end_together:
                peers.wait_for_all()
            elif self.uneven is None:
                # Ranks with more steps may be waiting for this one in the trainer's collectives, so not for long.
                peers.linger(_LINGER_SECONDS)
        self.is_finished = True

    def _track(self, piece: Piece) -> Iterator[Iterator[Any]]:
        """The piece's items in runs. How far the latest has been iterated is asked only when a state is wanted."""
        before, after, made = self._progress(), piece.after, 0

        def progress(items: Iterator[Any], made: int) -> Progress | None:
            return after(taken) if (taken := made - length_hint(items)) else before

        for items in map(iter, self.run.meter.timed_each(piece.block.record_runs(), *self._delivering)):
            made += length_hint(items)
            self._progress = partial(progress, items, made)
            yield items

    def progress(self) -> Progress:
        return self._progress() or Progress(self._position.step, ())

    def state(self) -> State:
        """Counts what was delivered, whatever has been read ahead."""
        if (progress := self._progress()) is None:
            return self.start_state
        workers = self.plan.setting.workers if self.plan.is_opaque else None
        position = Position(progress.step, self._position.shares, progress.marks, self._owner, workers)
        return replace(self.start_state, position=position)
