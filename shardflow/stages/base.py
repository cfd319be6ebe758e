"""The interface of a stage that turns each block into blocks."""

import pickle
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextvars import ContextVar
from multiprocessing.context import get_spawning_popen
from typing import Any, SupportsIndex

import cloudpickle

from shardflow.block import Block, concat

_is_being_pickled = ContextVar("is_being_pickled", default=False)


class RecordStage(ABC):
    """A step with no memory of earlier blocks, so that any worker can run it on any block. It can be pickled."""

    name: str
    """The method that adds the stage."""

    one_to_one: bool = True
    """Each record gives exactly one, so lengths stay known."""

    multiplies: bool = False
    """A record may give several."""

    keeps_records: bool = False
    """What comes out is some of what went in, unchanged."""

    runs_user_code: bool = False
    """It may draw from the global generators, and its result cannot be reused in another epoch."""

    in_workers: bool = True
    """It can cost more than sending its records to a worker and back."""

    reads_records: bool = False
    """It asks a block for nothing but its `records`."""

    group_size: int = 1
    """The stage must see its input in runs of this many records."""

    @abstractmethod
    def apply(self, block: Block) -> Iterator[Block]:
        """The block's results in order, with their `positions`."""

    def apply_whole(self, block: Block) -> Block:
        """All of `apply`'s results in one block. Only for a stage that does not multiply records."""
        return concat(list(self.apply(block)))

    def begin(self, block: Block) -> Block | None:
        """Start on the block in threads, if it can. `apply` then takes the result, or parts of it, for the block."""
        return None

    def pays_to_send(self, block: Block) -> bool:
        """Whether it does for this block."""
        return self.in_workers

    def identity(self) -> str:
        """The name and the arguments that decide the result, the same in every process. Checkpoints compare it."""
        return self.name

    def __repr__(self) -> str:
        return self.identity()

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """torch's DataLoader starts its workers with a plain pickle of the pipe, which cannot hold a lambda."""
        if get_spawning_popen() and not _is_being_pickled.get():
            with _is_being_pickled.set(True):
                try:
                    pickle.dumps(self)
                except pickle.PicklingError:
                    return pickle.loads, (cloudpickle.dumps(self),)
        return super().__reduce_ex__(protocol)
