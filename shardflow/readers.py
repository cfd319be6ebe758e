"""What starts a chain."""

import math
from collections.abc import Iterable, Mapping, MappingView, Sequence, Sized
from operator import index as as_int
from typing import Any, Literal

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, IterDataPipe

from shardflow.opaque.foreign import Foreign
from shardflow.pipe import Pipe, as_pipe, combine
from shardflow.plan.ops import MixOp
from shardflow.plan.sources import ReadFiles, ReadOpaque, ReadSequence
from shardflow.sources.parquet import ParquetFiles
from shardflow.sources.webdataset import WebDatasetFiles

OnError = Literal["raise", "skip"]


class IterableWrapper(Pipe):
    """Any iterable. A sequence, array, tensor or map-style Dataset is planned like a file; anything else is opaque.

    With `deepcopy`, a stage that changes a sequence's record in place leaves the sequence as it was.
    """

    def __init__(self, iterable: Iterable[Any], deepcopy: bool = True) -> None:
        if isinstance(iterable, set | frozenset):  # their order differs between processes, so ranks would overlap
            iterable = sorted(
                iterable, key=lambda item: (0, item) if isinstance(item, int | float) else (1, repr(item))
            )
        elif isinstance(iterable, dict | MappingView):
            iterable = list(iterable)
        is_map_style = (
            isinstance(iterable, Dataset) and isinstance(iterable, Sized) and not isinstance(iterable, IterableDataset)
        )
        if is_map_style or isinstance(iterable, Sequence | np.ndarray | torch.Tensor):
            super().__init__(ReadSequence(iterable, deepcopy))
        elif isinstance(iterable, Iterable) or hasattr(iterable, "__getitem__"):
            super().__init__(ReadOpaque(Foreign(iterable)))
        else:
            raise TypeError(f"IterableWrapper takes an iterable, not {type(iterable).__name__}")


def read_parquet(
    paths: Any = None,
    *,
    columns: Sequence[str] | None = None,
    filters: Any = None,
    index: Any = None,
    storage_options: Mapping[str, Any] | None = None,
    cache: Any = None,
    on_error: OnError = "raise",
) -> Pipe:
    """Dict records from Parquet files, read where they lie.

    `paths` is a path, URL, folder, glob or brace range, or a list of them. `filters` are pyarrow's, and Hive folders
    become columns. `index` is a file made by `shardflow index`, and `cache` a local folder for remote bytes.
    `on_error="skip"` passes over corrupt data and counts it.
    """
    options: Any = {"index": index, "storage_options": storage_options, "cache": cache, "on_error": on_error}
    return Pipe(ReadFiles(ParquetFiles(paths, columns=columns, filters=filters, **options)))


def read_webdataset(
    paths: Any = None,
    *,
    fields: Sequence[str] | None = None,
    index: Any = None,
    storage_options: Mapping[str, Any] | None = None,
    cache: Any = None,
    on_error: OnError = "raise",
) -> Pipe:
    """Samples from tar shards: dicts of bytes by extension, with `__key__` and `__url__`.

    The arguments are `read_parquet`'s. With no `index` the length is unknown, and ranks get whole shards.
    """
    options: Any = {"index": index, "storage_options": storage_options, "cache": cache, "on_error": on_error}
    return Pipe(ReadFiles(WebDatasetFiles(paths, fields=fields, **options)))


def mix(
    pipes: Iterable[IterDataPipe],
    weights: Iterable[float] | None = None,
    *,
    stop: Literal["all", "first"] = "all",
    seed: int | None = None,
) -> Pipe:
    """Interleave pipes at random, in proportion to `weights` by records. A pipe of weight 0 is left out.

    With `stop="all"` the others go on when one ends, so nothing is repeated or dropped. `"first"` ends there.
    """
    branches = list(map(as_pipe, pipes))
    shares = [1.0] * len(branches) if weights is None else list(map(float, weights))
    if stop not in ("all", "first"):
        raise ValueError(f"mix(): stop is 'all' or 'first', not {stop!r}")
    if len(shares) != len(branches):
        raise ValueError(f"mix(): there are {len(branches)} pipes but {len(shares)} weights")
    if not (all(0 <= share < math.inf for share in shares) and any(shares)):
        raise ValueError(f"mix(): weights must be finite, not negative and not all 0, but are {shares}")
    drawn = [(branch, share / sum(shares)) for branch, share in zip(branches, shares, strict=True) if share]
    op = MixOp(tuple(share for _, share in drawn), stop, None if seed is None else as_int(seed))
    return combine(op, *(branch for branch, _ in drawn))
