"""A block whose records are made only when they are wanted."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import chain
from typing import Any

from shardflow.block import Block, Indices, Objects
from shardflow.collector import collector_paused

type Maker = Callable[[], list[Any]]


class Unmade(Block):
    """Each of `makers` gives the next run of records. Anything but `record_runs` makes them all, once."""

    def __init__(self, makers: Sequence[Maker], length: int, nbytes: int, positions: Indices | None) -> None:
        self._makers, self._length, self._nbytes = makers, length, nbytes
        self.positions = positions

    def __len__(self) -> int:
        return self._length

    @property
    def nbytes(self) -> int:
        return self._nbytes

    def record_runs(self) -> Iterator[list[Any]]:
        return (make() for make in self._makers)

    @cached_property
    def _records(self) -> list[Any]:
        with collector_paused():
            return list(chain.from_iterable(self.record_runs()))

    def records(self) -> list[Any]:
        return self._records

    def slice(self, start: int, stop: int) -> Any:
        return self if stop - start == len(self) else Objects(self._records, self.positions).slice(start, stop)

    def take(self, indices: Indices) -> Any:
        return Objects(self._records, self.positions).take(indices)

    def __reduce__(self) -> tuple[Any, ...]:
        return Objects, (self._records, self.positions)
