"""The pipe: a description of records, with a method for each stage. Nothing is read until it is iterated."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import wraps
from operator import index
from os import PathLike
from typing import Any, Literal, Self

import pyarrow as pa
import torch
from torch.utils.data import DataChunk, IterDataPipe

from shardflow import retired, sinks
from shardflow.block import Block
from shardflow.distributed.peers import Peers
from shardflow.engine import writing
from shardflow.errors import whole
from shardflow.opaque.foreign import Foreign, share_a_fork
from shardflow.opaque.torch_stages import from_last_batch
from shardflow.pipe_base import PipeBase
from shardflow.plan import ops
from shardflow.plan.node import Op
from shardflow.plan.sources import ReadOpaque
from shardflow.sharding import DEFAULT, Sharding
from shardflow.sinks.folder import DEFAULT_FILE_BYTES
from shardflow.sort.options import Key, Layout, SortOptions
from shardflow.stages.base import RecordStage
from shardflow.stages.collate import Collate
from shardflow.stages.decode import Decode
from shardflow.stages.functions import Column, Filter, FlatMap, Map, Unbatch
from shardflow.stages.map_batches import MapBatches
from shardflow.streams.tokens import Measure


class Pipe(PipeBase):
    """Each method returns a new pipe and leaves this one as it is.

    Iterating a pipe runs it in this process, with the sharding that was applied to it, and counts as one epoch.
    """

    # Built on the loader, and so attached by `registry.offer`.
    as_dataset: Callable[..., torch.utils.data.IterableDataset[Any]]
    as_node: Callable[..., Any]

    def __init__(self, op: Op, *inputs: IterDataPipe) -> None:
        super().__init__(op, *map(as_pipe, inputs))

    def apply(self, stage: RecordStage) -> Pipe:
        """Add a stage that works on blocks."""
        return Pipe(ops.Apply(stage), self)

    def map(self, fn: Callable[..., Any], input_col: Column = None, output_col: Column = None) -> Pipe:
        """`fn` of each record or, as in torch, of its `input_col`, stored in `output_col`."""
        return self.apply(Map(fn, input_col, output_col))

    def filter(self, filter_fn: Callable[..., Any], input_col: Column = None) -> Pipe:
        """The records for which `filter_fn` returns True. Columns stay columns."""
        return self.apply(Filter(filter_fn, input_col))

    def flatmap(self, fn: Callable[..., Iterable[Any]] | None = None, input_col: Column = None) -> Pipe:
        """All that `fn` yields for each record, however much that is. With no `fn`, each record's own items."""
        return self.apply(FlatMap(fn or iter, input_col))

    def map_batches(
        self,
        fn: Callable[[Any], Any],
        batch_size: int,
        input_col: Column = None,
        *,
        format: Literal["list", "arrow", "numpy"] = "list",
    ) -> Pipe:
        """Call `fn` on `batch_size` records at a time: a list, a RecordBatch or a dict of arrays.

        It returns any number of records, as a list, an Arrow table or batch, or a dict of columns.
        """
        return self.apply(MapBatches(fn, whole("batch_size", batch_size), format, input_col))

    def decode(
        self,
        image: Literal["pil", "numpy", "torch"] = "pil",
        size: int | None = None,
        *,
        allow_pickle: bool = False,
        on_error: Literal["raise", "skip"] = "raise",
    ) -> Pipe:
        """Decode WebDataset fields by their extension. `size` resizes an image's shorter side and crops its centre.

        Pickles stay bytes unless `allow_pickle`. `on_error="skip"` drops and counts samples that do not decode.
        """
        return self.apply(Decode(image, size, allow_pickle=allow_pickle, on_error=on_error))

    def sharding_filter(self, sharding_group_filter: int | None = None, *, contiguous: bool = False) -> ShardingFilter:
        """Deal record i to instance `i % n`, or with `contiguous` one run of the same length.

        Before a shuffle or a sort, runs are dealt instead, so that each rank reads only its share.
        """
        return ShardingFilter(self, sharding_group_filter, contiguous=contiguous)

    def global_sort(
        self,
        key: Key = None,
        *,
        descending: bool = False,
        layout: Layout = "contiguous",
        memory_limit: int | None = None,
        scratch: str | PathLike[str] | None = None,
        cache: bool | str | PathLike[str] | None = None,
    ) -> Pipe:
        """Sort the records of all ranks together, stably, with NaN and then None last.

        `key` is a column, a list of columns or `(column, "descending")` pairs, a function, or None for the record.
        With `layout="contiguous"` rank 0 gets the smallest keys; with `"interleaved"` position p goes to rank `p % W`.
        Past `memory_limit` bytes a rank it spills to `scratch`. `cache=True` reuses the result in later epochs even
        where user code comes before it; a folder keeps it across runs.
        """
        options = SortOptions(key, descending, layout, memory_limit, scratch, cache)
        return Pipe(ops.Sort(options, options.key_stage()), self)

    def shuffle(self, *, buffer_size: int | None = None, seed: int | None = None, unbatch_level: int = 0) -> Shuffler:
        """A new order each epoch, decided by the seed (the loader's, unless given), the epoch and the number of ranks.

        Files are permuted by row group or shard over the whole data set, and mixed about 128 MB at a time, or at least
        `buffer_size` records. A sequence is shuffled perfectly.
        """
        return Shuffler(self, buffer_size=buffer_size, seed=seed, unbatch_level=unbatch_level)

    def batch(self, batch_size: int, drop_last: bool = False, wrapper_class: type = DataChunk) -> Pipe:
        """Lists of `batch_size` records. Under DataLoader2 the last ones are cut so that all ranks take equal steps."""
        return Pipe(ops.BatchOp(whole("batch_size", batch_size), bool(drop_last), wrapper_class), self)

    def batch_by_tokens(self, max_tokens: int, length: str | Callable[[Any], int]) -> Pipe:
        """Batches whose rows x longest row fits `max_tokens`. `length` is a function, or a column of lengths or lists.

        Right after an interleaved sort it cuts whole global steps, which a `shuffle` then permutes alike on all ranks.
        """
        return Pipe(ops.BatchByTokens(Measure(length, whole("max_tokens", max_tokens))), self)

    def unbatch(self, unbatch_level: int = 1) -> Pipe:
        """The records in each batch, through this many levels of lists; -1 for all."""
        return self.apply(Unbatch(unbatch_level))

    def collate(  # type: ignore[override]
        self,
        collate_fn: Callable[[Any], Any] | None = None,
        *,
        pad: Any = None,
        fill_null: Any = None,
        format: Literal["torch", "numpy", "arrow"] = "torch",
        conversion: Callable[[Any], Any] | None = None,
    ) -> Pipe:
        """Each batch as a dict of tensors, of arrays, or as a RecordBatch; or as `collate_fn` makes it.

        Lists of numbers become 2-D tensors; `pad` pads them and adds a boolean `<name>_mask`. `pad` and `fill_null`
        are one value or a dict by column. `conversion` is torch's name for `collate_fn`.
        """
        if (function := collate_fn or conversion) is None:
            return self.apply(Collate(pad, fill_null, format))
        if (pad, fill_null, format) != (None, None, "torch"):
            raise ValueError("collate(): pad, fill_null and format do not apply to a collate_fn of your own")
        return self.map(function)

    def pack(self, length: int, column: str, *, eos: int | None = None, pad: int = 0) -> Pipe:
        """Rows of exactly `length` tokens from `column`, with `position_ids` and `segment_ids`.

        Documents are split over rows, and only a share's last row is padded. Segments count from 1 in each row, and
        padding is segment 0.
        """
        return Pipe(ops.PackOp(whole("length", length), column, eos if eos is None else index(eos), index(pad)), self)

    def header(self, limit: int | None = 10) -> Pipe:
        """The first `limit` records: of all the data before a `sharding_filter`, of each rank's after one."""
        return self if limit is None else Pipe(ops.Header(whole("limit", limit, 0)), self)

    def cycle(self, count: int | None = None) -> Pipe:
        """`count` passes, or endless ones. A shuffle before it gives a new order in each."""
        return Pipe(ops.CycleOp(None if count is None else whole("count", count, 0)), self)

    def enumerate(self, starting_index: int = 0) -> Pipe:
        """`(number, record)` pairs."""
        return Pipe(ops.Enumerate(index(starting_index)), self)

    def concat(self, *datapipes: IterDataPipe) -> Pipe:
        """These records, then each other pipe's."""
        return combine(ops.ConcatOp(), self, *datapipes)

    def zip(self, *datapipes: IterDataPipe) -> Pipe:
        """Tuples of one record from each pipe, until the shortest ends."""
        return combine(ops.ZipOp(), self, *datapipes)

    def fullsync(self, timeout: float | None = None) -> Pipe:
        """Make `uneven="drop"` the loader's default: all ranks stop when the first runs out."""
        return Pipe(ops.FullSync(), self)

    def prefetch(self, buffer_size: int = 10) -> Pipe:
        """Let an opaque part run ahead, so that the stages behind it can run in workers. Others read ahead anyway."""
        return Pipe(ops.Prefetch(), self)

    def write_parquet(
        self,
        url: str | PathLike[str],
        *,
        num_workers: int = 0,
        max_file_bytes: int = DEFAULT_FILE_BYTES,
        overwrite: bool = False,
        storage_options: Mapping[str, Any] | None = None,
        schema: pa.Schema | None = None,
    ) -> list[str]:
        """Write this rank's records and return their files. Sorted file names follow rank order, then record order.

        A folder that is not empty is refused unless `overwrite`, and an unfinished write is never read as whole.
        """
        options: Any = {"max_file_bytes": max_file_bytes, "overwrite": overwrite, "storage_options": storage_options}

        def sink(blocks: Iterable[Block], peers: Peers, inputs: Any, known: pa.Schema | None) -> list[str]:
            return sinks.write_parquet(blocks, url, peers, schema=schema or known, inputs=inputs, **options)

        return writing.write(self, whole("num_workers", num_workers, 0), sink)

    def write_webdataset(
        self,
        url: str | PathLike[str],
        *,
        num_workers: int = 0,
        max_file_bytes: int = DEFAULT_FILE_BYTES,
        overwrite: bool = False,
        storage_options: Mapping[str, Any] | None = None,
    ) -> list[str]:
        """As `write_parquet`, for dict records with a `__key__`."""
        options: Any = {"max_file_bytes": max_file_bytes, "overwrite": overwrite, "storage_options": storage_options}

        def sink(blocks: Iterable[Block], peers: Peers, inputs: Any, known: pa.Schema | None) -> list[str]:
            return sinks.write_webdataset(blocks, url, peers, inputs=inputs, **options)

        return writing.write(self, whole("num_workers", num_workers, 0), sink)

    def __getattr__(self, name: str) -> Any:
        """Stages registered with `functional_datapipe`, whose results are opaque, and an opaque pipe's attributes."""
        if name in IterDataPipe.functions:
            register = IterDataPipe.functions[name]
            return wraps(register, ("__doc__",))(lambda *args, **kwargs: adopted(register(self, *args, **kwargs)))
        retired.refuse_stage(name)
        # With an `apply_sharding` of its own, torch would take the wrapper for a second sharding point.
        if not name.startswith(("_", "apply_sharding")) and (wrapped := vars(self).get("wrapped")) is not None:
            return getattr(wrapped, name)
        if isinstance(member := getattr(type(self), name, None), property):  # it raised AttributeError itself
            return member.__get__(self)
        raise AttributeError(f"a pipe has no stage or attribute {name!r}")


class ShardingFilter(Pipe):
    op: ops.Shard

    def __init__(
        self, source_datapipe: IterDataPipe, sharding_group_filter: int | None = None, *, contiguous: bool = False
    ) -> None:
        only = None if sharding_group_filter is None else index(sharding_group_filter)
        super().__init__(ops.Shard(Sharding(only), contiguous), as_pipe(source_datapipe))

    def apply_sharding(self, num_of_instances: int, instance_id: int, sharding_group: int = DEFAULT) -> None:
        """Record one group. DISTRIBUTED and MULTIPROCESSING combine as `rank * K + worker`; DEFAULT stands alone."""
        self.op = replace(self.op, sharding=self.op.sharding.apply(num_of_instances, instance_id, sharding_group))

    @property
    def sharding_group_filter(self) -> int | None:
        return self.op.sharding.only

    @property
    def num_of_instances(self) -> int:
        return self.op.sharding.place()[0]

    @property
    def instance_id(self) -> int:
        return self.op.sharding.place()[1]


class Shuffler(Pipe):
    op: ops.ShuffleOp

    def __init__(
        self, datapipe: IterDataPipe, *, buffer_size: int | None = None, seed: int | None = None, unbatch_level: int = 0
    ) -> None:
        source = as_pipe(datapipe)
        buffer_size = None if buffer_size is None else whole("buffer_size", buffer_size)
        op = ops.ShuffleOp(buffer_size, None if seed is None else index(seed))
        super().__init__(op, source.unbatch(unbatch_level) if unbatch_level else source)

    def set_shuffle(self, shuffle: bool = True) -> Self:
        self.op = replace(self.op, enabled=bool(shuffle))
        return self


def as_pipe(datapipe: Any) -> Pipe:
    """Anyone's pipe as ours. torch's last `batch` and the stages behind it become ours, to keep ranks in step."""
    if isinstance(datapipe, Pipe) and type(datapipe).__iter__ is Pipe.__iter__:
        return datapipe
    if not isinstance(datapipe, torch.utils.data.IterableDataset | torch.utils.data.MapDataPipe):
        raise TypeError(f"expected a datapipe, not {type(datapipe).__name__}; wrap it in IterableWrapper")
    return from_last_batch(datapipe, as_pipe) or Pipe(ReadOpaque(Foreign(datapipe)))


def combine(op: Op, *datapipes: IterDataPipe) -> Pipe:
    """A pipe of several inputs, as one opaque part where they must run in one process or be dealt alike."""
    pipe = Pipe(op, *datapipes)
    zips_opaque = isinstance(op, ops.ZipOp) and any(each.foreign for each in pipe._chain())
    return Pipe(ReadOpaque(Foreign(pipe))) if zips_opaque or share_a_fork(pipe.inputs) else pipe


def adopted(result: Any) -> Any:
    """What a registered stage returned, with any pipes in it as ours."""
    if isinstance(result, list | tuple):
        return type(result)(map(adopted, result))
    return as_pipe(result) if isinstance(result, IterDataPipe) else result
