"""Python objects as an Arrow column of pickles, which moves, spills and is gathered like any other column."""

import io
import pickle
from collections.abc import Sequence
from typing import Any, Self

import cloudpickle
import numpy as np
import pyarrow as pa

from shardflow import wire
from shardflow.block import Block, Indices, joined_positions
from shardflow.collector import collector_paused


class Pickled(Block):
    """Records that are rebuilt at each call of `records`, so that no consumer can change what another will get."""

    def __init__(self, pickles: pa.Array, positions: Indices | None = None) -> None:
        self.pickles = pickles
        self.positions = positions

    def __len__(self) -> int:
        return len(self.pickles)

    @property
    def nbytes(self) -> int:
        return int(self.pickles.nbytes)

    def records(self) -> list[Any]:
        return unpickle_all(self.pickles)

    def slice(self, start: int, stop: int) -> Self:
        return type(self)(self.pickles[start:stop], self.positions_at(np.s_[start:stop]))

    def take(self, indices: Indices) -> Self:
        return type(self)(self.pickles.take(indices), self.positions_at(indices))

    @classmethod
    def join(cls, blocks: Sequence[Self]) -> Block:
        return cls(pa.concat_arrays([block.pickles for block in blocks]), joined_positions(blocks))

    def __reduce__(self) -> tuple[Any, ...]:
        # Arrow's own pickle of a slice carries the whole parent.
        return type(self), (pa.concat_arrays([self.pickles]), self.positions)


def pickle_all(values: Sequence[Any]) -> pa.Array:
    body, ends = io.BytesIO(), [0]
    pickler = wire.Pickler(body, 5)
    for value in values:
        try:
            pickler.dump(value)
        except pickle.PicklingError, AttributeError, TypeError:  # lambdas and local classes
            body.seek(ends[-1])
            body.write(_pickle_with_code(value))
        pickler.clear_memo()
        ends.append(body.tell())
    buffers = [None, pa.py_buffer(np.array(ends, np.int64)), pa.py_buffer(body.getbuffer()[: ends[-1]])]
    return pa.Array.from_buffers(pa.large_binary(), len(values), buffers)


@collector_paused()
def unpickle_all(pickles: pa.Array) -> list[Any]:
    return list(map(pickle.loads, pickles.to_numpy(zero_copy_only=False)))


def _pickle_with_code(value: Any) -> bytes:
    try:
        return bytes(cloudpickle.dumps(value, 5))
    except (pickle.PicklingError, TypeError) as error:
        raise TypeError(
            f"global_sort moves records between ranks and to disk, but {value!r:.200} cannot be pickled ({error}); "
            "map it to plain data before the sort"
        ) from error
