"""An iterable with global generators of its own. Instances can deal a stream only if it is the same in all of them."""

import random
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from shardflow.seeds import derive

_END = object()


class DrawingApart:
    """While `items` works out an item, `random`, NumPy and torch draw from `seed`, whatever was drawn in between.

    That takes some microseconds an item. With `patience`, it stops if nothing was drawn for that many first items.
    """

    def __init__(self, items: Iterable[Any], seed: int, patience: int | None = None) -> None:
        self.items, self._patience = items, patience
        self._python = random.Random(seed).getstate()
        self._numpy: np.random.BitGenerator = np.random.MT19937(derive(seed, "numpy"))
        self._torch = torch.Generator().manual_seed(derive(seed, "torch")).get_state()

    def __len__(self) -> int:
        return len(self.items)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        untouched, count = self._snapshot(), 0
        items = (item for source in [self.items] for item in source)  # even `iter()` may draw
        while count != self._patience or self._snapshot() != untouched:
            self._swap()
            try:
                item = next(items, _END)
            finally:
                self._swap()
            if item is _END:
                return
            count += 1
            yield item
        yield from items

    def _snapshot(self) -> tuple[Any, ...]:
        numpy = self._numpy.state["state"]
        return self._python, numpy["pos"], numpy["key"].tobytes(), self._torch.numpy().tobytes()

    def _swap(self) -> None:
        outer = random.getstate(), np.random.get_bit_generator(), torch.default_generator.get_state()
        random.setstate(self._python)
        np.random.set_bit_generator(self._numpy)
        torch.default_generator.set_state(self._torch)
        self._python, self._numpy, self._torch = outer
