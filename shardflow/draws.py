"""An iterable with global generators of its own. Instances can deal a stream only if it is the same in all of them."""

from collections.abc import Iterable, Iterator
from itertools import chain, count
from typing import Any

from shardflow.seeds import GlobalState, seed_globals

_END = object()
_TRIAL = 64


class _State(GlobalState):
    def equals(self, other: "_State") -> bool:
        return self._python == other._python and self._numpy == other._numpy and self._torch.equal(other._torch)


class DrawingApart:
    """While `items` works out an item, `random`, NumPy and torch draw from `seed`, whatever was drawn in between.

    Swapping generators costs more than a cheap item does, so it stops if the first `_TRIAL` items drew nothing. With
    `wary`, it stops only if their consumer drew nothing either, and then both go on from `seed`.
    """

    def __init__(self, items: Iterable[Any], seed: int, *, wary: bool) -> None:
        self.items, self._seed, self._wary = items, seed, wary

    def __len__(self) -> int:
        return len(self.items)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        items = chain.from_iterable([self.items])  # even `iter()` may draw
        return chain(self._swapping(items), items)

    def _swapping(self, items: Iterator[Any]) -> Iterator[Any]:
        consumers = consumers_first = _State()
        seed_globals(self._seed)
        own_first = _State()
        for number in count(1):
            try:
                item = next(items, _END)
            finally:
                own = _State()
                consumers.restore()
            if item is _END:
                return
            yield item
            consumers = _State()
            is_over = number == _TRIAL and own.equals(own_first)
            if is_over and not self._wary:
                return
            own.restore()
            if is_over and consumers.equals(consumers_first):
                return
