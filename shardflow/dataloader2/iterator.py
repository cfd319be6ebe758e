"""The iterator over one epoch."""

from collections.abc import Callable, Generator, Iterator
from typing import Any


class EpochIterator(Iterator[Any]):
    """Dropping it, as a `break` does, ends the epoch on this rank and tells the others."""

    def __init__(self, items: Generator[Any]) -> None:
        self._items = items
        self._next = self._step = items.__next__
        self._limit: int | None = None
        self._taken = 0

    def __next__(self) -> Any:
        return self._next()

    def limit(self, num_batches: int | None) -> None:
        """Pause after this many more batches, until `resume`. None lifts the limit."""
        self._limit, self._taken = num_batches, 0
        self._next = self._step if num_batches is None else self._next_within_limit

    def resume(self) -> None:
        """Go on for as many batches again."""
        self._taken = 0

    def before_each(self, callback: Callable[[], None]) -> None:
        """Call it before each step from now on."""
        items = self._items

        def step() -> Any:
            callback()
            return next(items)

        self._step = step
        self._next = step if self._limit is None else self._next

    def close(self) -> None:
        self._items.close()

    def invalidate(self, reason: str) -> None:
        """End the epoch. Going on with it is then an error, not a short epoch."""

        def refuse() -> None:
            raise RuntimeError(f"this iterator's epoch was ended by {reason}")

        if getattr(self._items, "gi_frame", None):
            self._next = refuse
        self.close()

    def _next_within_limit(self) -> Any:
        if self._taken == self._limit:
            raise StopIteration
        self._taken += 1
        return self._step()
