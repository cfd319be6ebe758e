"""A DataLoader2 whose epochs are started by someone else."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from shardflow.dataloader2 import DataLoader2
from shardflow.plan.node import Setting


class Passes(DataLoader2):
    """An epoch that has run out stays in the state: the caller may hold records of it, or have workers that go on."""

    salt: tuple[int, ...] = ()
    """Sets this process's random draws apart from those of others that run the same chain."""
    epoch = 0
    _is_loaded = False

    def start(self, epoch: int) -> Iterator[Any]:
        """The rest of the epoch that was just loaded, or else all of this one."""
        if not self._is_loaded:
            self.epoch = epoch
            self._bookmark.restart(epoch)
        self._is_loaded = False
        return iter(self)

    def state_dict(self) -> dict[str, Any]:
        current = self._bookmark.current
        return current.state().to_dict() if current else super().state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self.epoch, self._is_loaded = self._bookmark.next_epoch, True

    @property
    def _setting(self) -> Setting:
        return replace(super()._setting, salt=self.salt)
