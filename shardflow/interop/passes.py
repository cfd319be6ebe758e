"""A DataLoader2 whose epochs are started by someone else."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from torch.utils.data import IterDataPipe

from shardflow.dataloader2 import DataLoader2
from shardflow.engine.state import State
from shardflow.errors import StateError
from shardflow.plan.node import Setting


class _Salted(DataLoader2):
    salt: tuple[int, ...] = ()

    @property
    def _setting(self) -> Setting:
        return replace(super()._setting, salt=self.salt)


class Passes:
    """An epoch that has run out stays so in the state: the caller may hold records of it, or have others that go on.

    `salt` sets this process's random draws apart from those of others that run the same chain.
    """

    def __init__(self, datapipe: IterDataPipe, salt: tuple[int, ...] = (), **options: Any) -> None:
        self._loader = _Salted(datapipe, **options)
        self._loader.salt = salt
        self.epoch = 0
        self._ended = self._is_loaded = False

    def start(self, epoch: int) -> Iterator[Any]:
        """The rest of the epoch that was just loaded, or else all of this one."""
        if not self._is_loaded:
            self.epoch, self._ended = epoch, False
            self._loader.set_epoch(epoch)
        self._is_loaded = False
        return iter(()) if self._ended else self._items()

    def _items(self) -> Iterator[Any]:
        yield from self._loader
        self._ended = True

    def state(self) -> dict[str, Any]:
        return {**self._loader.state_dict(), "ended": self._ended}

    def load(self, state: Mapping[str, Any]) -> None:
        epoch = State.from_dict(state).epoch
        if "ended" not in state:
            raise StateError("this is a DataLoader2's state; load it into a DataLoader2")
        self._loader.load_state_dict(state)
        self._ended, self._is_loaded = bool(state["ended"]), True
        self.epoch = epoch - self._ended
