"""How many records each share gives, and each rank gets, in the coming steps.

A step depends only on what the shares have left, never on how far ahead anyone has read, and takes each share's
*next* records. So all ranks work out the same steps, a resume goes on with the same steps, and a cursor for each share
is the whole state. With more or fewer ranks than shares, after a resize, the same rules finish the epoch.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardflow.block import Indices
from shardflow.errors import UnevenError

UNEVEN = ("balance", "drop", "pad", "keep")
_PLENTY = 1 << 40


class Steps(NamedTuple):
    """`repeat` steps, in each of which share s gives `takes[s]` records and rank r gets `sizes[r]` of them, and then
    repeats of the step's first record up to `pad_to`."""

    repeat: int
    takes: Indices
    sizes: Indices
    pad_to: int = 0


class Route(NamedTuple):
    """In each step, records `start` to `stop` of those that `sender`'s shares give go to `receiver`."""

    sender: int
    receiver: int
    start: int
    stop: int
    is_repeat: bool = False


@dataclass(frozen=True)
class Rule:
    """`size` records make a step. `divisible` says that they are batches, which can be cut to even out the tail."""

    ranks: int
    size: int
    uneven: str
    drop_last: bool = False
    divisible: bool = False

    @property
    def global_size(self) -> int:
        return self.ranks * self.size

    @property
    def tail(self) -> int:
        """With this many records left or fewer, the end of the epoch decides the steps."""
        if self.uneven == "balance" and not self.drop_last:
            return 2 * self.global_size + (min(14 * self.ranks, 256) if self.divisible else 0)
        return self.global_size

    def takes_over(self, shares: int) -> bool:
        return shares != self.ranks or self.uneven in ("balance", "pad")

    def count(self, lengths: Indices, rank: int) -> int:
        """The steps that `rank` takes in a whole epoch of as many shares as ranks."""
        records, size = int(lengths.sum()), self.global_size
        if not self.takes_over(len(lengths)):
            records, size = int(lengths[rank] if self.uneven == "keep" else lengths.min()), self.size
        return records // size if self.drop_last else -(-records // size)

    def require_balance(self, records: int, divisible_into: int) -> None:
        """Raise if `records` are left and no cut gives every rank something in each of their steps."""
        steps = -(-records // self.global_size)
        if self.uneven == "balance" and not self.drop_last and divisible_into < steps * self.ranks:
            raise UnevenError(
                f"{self.ranks} ranks cannot take equal steps: {divisible_into} records are left for {steps} more"
                f" step(s) on each. Choose DataLoader2(uneven='drop') to leave some out, uneven='pad' to repeat some,"
                " or uneven='keep' for unequal steps"
            )


class Schedule:
    """`left` counts the records that each share is known to have; those that have not `ended` may have more."""

    def __init__(self, rule: Rule, left: Indices, ended: NDArray[np.bool_], taken: Indices) -> None:
        self.rule, self.left, self.ended, self.taken = rule, left.copy(), ended, taken.copy()
        self.is_over = False

    @property
    def _optimistic(self) -> Indices:
        return np.where(self.ended, self.left, _PLENTY)

    def lookahead(self) -> int:
        """How many records each share must show, unless it ends, for the next step to be certain."""
        if not self.rule.takes_over(len(self.left)):
            return self.rule.size
        return level(self._optimistic, self.rule.tail + 1)

    def pace(self) -> int:
        """The most that a share gives to one step at present."""
        return (
            level(self._optimistic, self.rule.global_size) if self.rule.takes_over(len(self.left)) else self.rule.size
        )

    @property
    def in_tail(self) -> bool:
        return bool(self._optimistic.sum() <= self.rule.tail)

    def extra_cuts(self, members: Indices) -> Indices:
        """How many more batches each share must make of its last ones, for all ranks to get equally many."""
        self.rule.require_balance(int(self.left.sum()), int(members.sum()))
        return spread_cuts(members - self.left, -int(self.left.sum()) % self.rule.ranks)

    def advance(self, most: int) -> Iterator[Steps]:
        """Up to `most` steps, as far as they are certain."""
        while most and not self.is_over:
            lookahead = self.lookahead()
            if (self.left[~self.ended] < lookahead).any():
                return
            steps = self._next(lookahead) if self.rule.takes_over(len(self.left)) else self._own()
            if steps is None:
                return
            steps = steps._replace(repeat=min(most, steps.repeat))
            self.left -= steps.repeat * steps.takes
            self.taken += steps.repeat * steps.takes
            self.is_over = not self._optimistic.any()
            most -= steps.repeat
            yield steps

    def _own(self) -> Steps | None:
        """Each rank keeps to its own share."""
        rule, left = self.rule, self.left
        takes = np.minimum(left, rule.size)
        if rule.drop_last:
            takes[takes < rule.size] = 0
        self.is_over = not (takes.any() if rule.uneven == "keep" else takes.all())
        return None if self.is_over else Steps(int((left[takes > 0] // takes[takes > 0]).min()), takes, takes)

    def _next(self, lookahead: int) -> Steps | None:
        rule, left = self.rule, self.left
        full = np.full(rule.ranks, rule.size)
        if not self.in_tail:
            takes = fill(self._optimistic, rule.global_size, -self.taken)
            giving = left > 0
            is_steady = (takes[giving] == takes.max()).all()
            return Steps(
                max(1, (int(left[giving].min()) - lookahead) // int(takes.max()) + 1) if is_steady else 1, takes, full
            )

        records = int(left.sum())
        if rule.divisible and rule.uneven == "balance" and not rule.drop_last and records % rule.ranks:
            return None  # the caller makes the extra cuts first
        steps = -(-records // rule.global_size)
        too_few = rule.global_size if rule.drop_last else rule.ranks if rule.uneven == "drop" else 1
        self.is_over = records < too_few
        if self.is_over:
            return None
        if steps > 2 or (steps == 2 and records < 2 * rule.ranks):
            return Steps(1, fill(left, rule.global_size, left), full)
        rule.require_balance(records, records)
        stays = len(left) == rule.ranks and steps <= left.min() and left.max() <= steps * rule.size
        if stays and rule.uneven == "balance":
            takes = np.minimum(rule.size, left - (steps - 1))
            return Steps(1, takes, takes)
        total = min(rule.global_size, records - (steps - 1) * rule.ranks)
        takes = fill(left, total, left)
        sizes = fill(full, total, owned(takes, rule.ranks))
        return Steps(1, takes, sizes, int(sizes.max()) if rule.uneven == "pad" else 0)


def level(left: Indices, total: int) -> int:
    """The least L for which taking up to L from each gives `total`; more than any has, if they have too few."""
    ascending = np.sort(left)
    below = np.cumsum(ascending) - ascending
    others = np.arange(len(left), 0, -1)
    first = min(len(left) - 1, int(np.searchsorted(below + ascending * others, total)))
    return -((int(below[first]) - total) // int(others[first]))


def fill(left: Indices, total: int, priority: Indices) -> Indices:
    """`total` taken as evenly as `left` allows. The odd ones come from those of the highest `priority`."""
    most = level(left, total)
    takes = np.minimum(left, most)
    fullest = np.flatnonzero(takes == most)
    yielding = fullest[np.argsort(-priority[fullest], kind="stable")][::-1]
    takes[yielding[: takes.sum() - total]] -= 1
    return takes


def spread_cuts(slack: Indices, cuts: int) -> Indices:
    """`cuts` among shares that have room for `slack` each, the first shares first."""
    return np.diff(np.minimum(np.cumsum(slack), cuts), prepend=0)


def owned(takes: Indices, ranks: int) -> Indices:
    """What each rank's shares give. Rank r reads shares r, r + ranks and so on."""
    return np.bincount(np.arange(len(takes)) % ranks, takes, ranks).astype(np.int64)


def routes(steps: Steps) -> list[Route]:
    """What moves between ranks. Each first keeps as many of its own records as it can use."""
    own = owned(steps.takes, len(steps.sizes))
    found = []
    senders = iter(np.flatnonzero(own > steps.sizes).tolist())
    sender = start = stop = 0
    for receiver in np.flatnonzero(own < steps.sizes).tolist():
        missing = int(steps.sizes[receiver] - own[receiver])
        while missing:
            if start == stop:
                sender = next(senders)
                start, stop = int(steps.sizes[sender]), int(own[sender])
            count = min(missing, stop - start)
            found.append(Route(sender, receiver, start, start + count))
            start, missing = start + count, missing - count
    donor = int(np.argmax(own > 0))
    return found + [Route(donor, rank, 0, 1, True) for rank in np.flatnonzero(steps.sizes < steps.pad_to).tolist()]
