"""torch by itself."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data.datapipes.iter import IterableWrapper

from benchmarks.contenders import work
from benchmarks.job import Job


def sort_one_piece(job: Job) -> Iterator[Any]:
    return map(torch.sort, [work.piece_to_sort(job, 0)])


def sort_both_pieces(job: Job) -> Iterator[Any]:
    return map(np.sort, [np.concatenate([work.piece_to_sort(job, rank) for rank in range(2)])])


def python_chain(job: Job) -> Iterator[Any]:
    pipe = IterableWrapper(work.integers(job)).shuffle().sharding_filter()
    yield from pipe.map(work.triple).filter(work.is_even).batch(256)


def _summed(values: Any) -> Any:
    dist.all_reduce(tensor := torch.tensor(values, dtype=torch.float64))
    return tensor.tolist()


def reduce_each(job: Job) -> Iterator[Any]:
    values = work.scalars(dist.get_rank())
    return (list(map(_summed, values)) for _ in range(work.REDUCTIONS))


def reduce_packed(job: Job) -> Iterator[Any]:
    values = work.scalars(dist.get_rank())
    return (_summed(values) for _ in range(work.REDUCTIONS))
