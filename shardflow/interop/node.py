"""A chain as a source for `torchdata.nodes`."""

from collections.abc import Iterator
from typing import Any

from torch.utils.data import IterDataPipe
from torchdata.nodes import BaseNode

from shardflow.interop.passes import Passes


class PipeNode(BaseNode[Any]):
    """A node over `DataLoader2(datapipe, **options)`. Each `reset()` starts the next epoch, or goes to a state."""

    def __init__(self, datapipe: IterDataPipe, **options: Any) -> None:
        super().__init__()
        self._passes = Passes(datapipe, **options)
        self._items: Iterator[Any] = iter(())
        self._next_epoch = 0

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch that the next `reset()` starts."""
        self._next_epoch = epoch

    def reset(self, initial_state: dict[str, Any] | None = None) -> None:
        super().reset(initial_state)
        if initial_state is not None:
            self._passes.load_state_dict(initial_state)
        self._items = self._passes.start(self._next_epoch)
        self._next_epoch = self._passes.epoch + (initial_state is not None)

    def next(self) -> Any:
        # Counted here, since a loader may reset its nodes more than once before it reads.
        self._next_epoch = max(self._next_epoch, self._passes.epoch + 1)
        return next(self._items)

    def get_state(self) -> dict[str, Any]:
        return self._passes.state_dict()
