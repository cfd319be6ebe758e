"""An iterable with global generators of its own. Instances can deal a stream only if it is the same in all of them."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice, repeat
from typing import Any

from shardflow.seeds import GlobalState, seed_globals


class DrawingApart:
    """While `items` works out an item, `random`, NumPy and torch draw from `seed`, whatever was drawn in between.

    Swapping generators costs more than a cheap item does. So for a sharding filter, which keeps items `first::step`,
    it swaps only around those, and gives None for the others.
    """

    def __init__(self, items: Iterable[Any], seed: int, first: int = 0, step: int = 1) -> None:
        self.items, self._seed, self._first, self._step = items, seed, first, step

    def __len__(self) -> int:
        return len(self.items)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        items = chain.from_iterable([self.items])  # even `iter()` may draw
        consumers, own, count = GlobalState(), None, self._first + 1
        seed_globals(self._seed)
        while True:
            try:
                kept = list(islice(items, count - 1, count))
            finally:
                own = GlobalState(own)
                consumers.restore()
            if not kept:
                return
            yield from chain(repeat(None, count - 1), kept)
            consumers, count = GlobalState(consumers), self._step
            own.restore()
