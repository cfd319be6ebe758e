"""`pin_memory`. Memory must be pinned by the process that uses it, but a stage may run in a worker."""

import multiprocessing
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch.utils.data import IterDataPipe
from torch.utils.data._utils.pin_memory import pin_memory

from shardflow.block import Block, Indices, concat
from shardflow.compat.base import Alias
from shardflow.pipe import as_pipe
from shardflow.stages.base import RecordStage

PinFn = Callable[[Any, Any], Any]


class PinMemory(Alias):
    """Pin each item as it is delivered, or do nothing where there is no accelerator. Put it last in the chain.

    `DataLoader2(device=...)` does more: it also copies ahead.
    """

    def __init__(self, source_datapipe: IterDataPipe, device: Any = None, pin_memory_fn: PinFn | None = None) -> None:
        source = as_pipe(source_datapipe)
        super().__init__(source.apply(_Pin(device, pin_memory_fn, torch.accelerator.is_available())))


@dataclass(repr=False)
class _Pin(RecordStage):
    device: Any
    function: PinFn | None
    is_possible: bool
    name = "pin_memory"
    in_workers = False

    def apply(self, block: Block) -> Iterator[Block]:
        yield _ToPin(block, self) if self.is_possible else block

    def pin(self, item: Any) -> Any:
        return self.function(item, self.device) if self.function else pin_memory(item)


class _ToPin(Block):
    """Records that are pinned when they are taken out, in any process but a worker."""

    def __init__(self, inner: Block, stage: _Pin) -> None:
        self._inner, self._stage, self.positions = inner, stage, inner.positions

    def __len__(self) -> int:
        return len(self._inner)

    @property
    def nbytes(self) -> int:
        return self._inner.nbytes

    def records(self) -> list[Any]:
        records = self._inner.records()
        return records if multiprocessing.current_process().daemon else list(map(self._stage.pin, records))

    def slice(self, start: int, stop: int) -> Self:
        return type(self)(self._inner.slice(start, stop), self._stage)

    def take(self, indices: Indices) -> Self:
        return type(self)(self._inner.take(indices), self._stage)

    @classmethod
    def join(cls, blocks: Sequence[Self]) -> Block:
        return cls(concat([block._inner for block in blocks]), blocks[0]._stage)
