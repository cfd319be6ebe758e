"""The class forms of `Pipe`'s methods, and the 0.9 pipes that only tell the plan something."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch.utils.data import IterDataPipe

from shardflow.compat.base import Alias
from shardflow.errors import whole
from shardflow.pipe import Pipe, as_pipe
from shardflow.plan.node import Node, Op, Site
from shardflow.plan.ops import Apart, Prefetch
from shardflow.readers import mix
from shardflow.sharding import MULTIPROCESSING
from shardflow.streams.stream import Stream, Traits


class FlatMapper(Alias):
    def __init__(self, datapipe: IterDataPipe, fn: Callable[..., Any] | None = None, input_col: Any = None) -> None:
        super().__init__(as_pipe(datapipe).flatmap(fn, input_col))


class BatchMapper(Alias):
    def __init__(self, datapipe: IterDataPipe, fn: Callable[..., Any], batch_size: int, input_col: Any = None) -> None:
        super().__init__(as_pipe(datapipe).map_batches(fn, batch_size, input_col))


class Header(Alias):
    def __init__(self, source_datapipe: IterDataPipe, limit: int | None = 10) -> None:
        source = as_pipe(source_datapipe)
        super().__init__(source.prefetch() if limit is None else source.header(limit))


class Cycler(Alias):
    def __init__(self, source_datapipe: IterDataPipe, count: int | None = None) -> None:
        super().__init__(as_pipe(source_datapipe).cycle(count))


class Enumerator(Alias):
    def __init__(self, source_datapipe: IterDataPipe, starting_index: int = 0) -> None:
        super().__init__(as_pipe(source_datapipe).enumerate(starting_index))


class Prefetcher(Alias):
    def __init__(self, source_datapipe: IterDataPipe, buffer_size: int = 10) -> None:
        super().__init__(as_pipe(source_datapipe).prefetch(whole("buffer_size", buffer_size)))


class FullSync(Alias):
    def __init__(self, datapipe: IterDataPipe, timeout: float | None = None) -> None:
        super().__init__(as_pipe(datapipe).fullsync(timeout))


class SampleMultiplexer(Alias):
    """`shardflow.mix` of the keys, weighted by the values. It ends when all have."""

    def __init__(self, pipes_to_weights_dict: Mapping[IterDataPipe, float], seed: int | None = None) -> None:
        weights = list(pipes_to_weights_dict.values())
        if min(weights, default=0) <= 0:
            raise ValueError(f"SampleMultiplexer takes one or more pipes with weights above 0, not weights {weights}")
        super().__init__(mix(pipes_to_weights_dict, weights, seed=seed))


class LengthSetter(Pipe):
    """Claim a length for `len()`. The records are the same whether or not it is true."""

    def __init__(self, source_datapipe: IterDataPipe, length: int) -> None:
        super().__init__(_SetLength(whole("length", length, 0)), as_pipe(source_datapipe))


@dataclass(frozen=True, repr=False)
class _SetLength(Op):
    length: int
    name = "set_length"
    ignores_order = True

    def build(self, node: Node, site: Site) -> Stream:
        (stream,) = site.inputs_of(node)
        return Claimed(stream, self.length) if site.prepared.trust_lengths else stream


@dataclass(frozen=True)
class Claimed(Apart):
    length: int

    def describe(self) -> Traits:
        return self.upstream.traits.counting(self.length, endless=False)


class ShardingRoundRobinDispatcher(Pipe):
    """No part of what comes before is copied into workers, so it runs once a rank. Stages behind it use the workers."""

    runs_once = True

    def __init__(self, source_datapipe: IterDataPipe, sharding_group_filter: int | None = None) -> None:
        if sharding_group_filter not in (None, MULTIPROCESSING):
            raise NotImplementedError(
                "sharding_round_robin_dispatch() deals to workers only; for ranks, put a sharding_filter() before it"
            )
        super().__init__(_Dispatch(), as_pipe(source_datapipe))


class _Dispatch(Prefetch):
    name = "sharding_round_robin_dispatch"

    def build(self, node: Node, site: Site) -> Stream:
        return super().build(node, replace(site, setting=replace(site.setting, workers=0)))
