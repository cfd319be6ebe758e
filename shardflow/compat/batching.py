"""0.9's ways to form and reshape batches. The loader keeps ranks in step on all of them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from heapq import heappop, heappush
from typing import Any

from torch.utils.data import IterDataPipe

from shardflow.block import Batches, Objects, offsets_of
from shardflow.compat.base import Alias
from shardflow.errors import whole
from shardflow.pipe import Pipe, as_pipe
from shardflow.plan.node import Node, Op, Site
from shardflow.streams.batch import batches_of
from shardflow.streams.opaque import replaying
from shardflow.streams.piece import Piece, Pieces
from shardflow.streams.stream import Run, Stream, Traits


class BucketBatcher(Alias):
    """Batches cut from buckets of `batch_size * batch_num` records, each of which `sort_key` returns in order.

    Records are shuffled first if there is no `sort_key` or `bucket_num` is above 1.
    """

    def __init__(
        self,
        datapipe: IterDataPipe,
        batch_size: int,
        drop_last: bool = False,
        batch_num: int = 100,
        bucket_num: int = 1,
        sort_key: Callable[[list[Any]], Iterable[Any]] | None = None,
        use_in_batch_shuffle: bool = True,
    ) -> None:
        bucket = whole("batch_size", batch_size) * whole("batch_num", batch_num)
        pipe = as_pipe(datapipe)
        if whole("bucket_num", bucket_num) > 1 or sort_key is None:
            pipe = pipe.shuffle(buffer_size=bucket * bucket_num)
        pipe = (pipe.map_batches(sort_key, bucket) if sort_key else pipe).batch(batch_size, drop_last)
        if sort_key and (window := bucket_num if use_in_batch_shuffle else bucket) > 1:
            pipe = pipe.shuffle(buffer_size=window).prefetch()  # not last, so that it stays a pipe with `set_shuffle`
        super().__init__(pipe)


class MaxTokenBucketizer(Pipe):
    """Batches of up to `max_token_count` tokens, filled with the shortest of the next `buffer_size` records.

    Records outside `min_len` and `max_len` are left out, and counted as filtered. A resume reads the epoch again up
    to its position, which `batch_by_tokens` does not.
    """

    def __init__(
        self,
        datapipe: IterDataPipe,
        max_token_count: int,
        len_fn: Callable[[Any], int] = len,
        min_len: int = 0,
        max_len: int | None = None,
        buffer_size: int = 1000,
        include_padding: bool = False,
    ) -> None:
        max_len = max_token_count if max_len is None else max_len
        if not 0 <= min_len <= max_len <= whole("max_token_count", max_token_count):
            raise ValueError(
                "max_token_bucketize() needs 0 <= min_len <= max_len <= max_token_count,"
                f" but they are {min_len}, {max_len} and {max_token_count}"
            )
        measured = as_pipe(datapipe).map(partial(with_length, len_fn)).filter(partial(fits, min_len, max_len))
        super().__init__(_Bucketize(max_token_count, whole("buffer_size", buffer_size), include_padding), measured)


def with_length(len_fn: Callable[[Any], int], record: Any) -> tuple[int, Any]:
    return len_fn(record), record


def fits(least: int, most: int, measured: tuple[int, Any]) -> bool:
    return bool(least <= measured[0] <= most)


@dataclass(frozen=True, repr=False)
class _Bucketize(Op):
    max_tokens: int
    buffer_size: int
    include_padding: bool
    name = "max_token_bucketize"

    def identity(self) -> str:
        return f"{self.name}({self.max_tokens}, buffer_size={self.buffer_size}, include_padding={self.include_padding})"

    def size(self) -> int:
        return self.max_tokens

    def build(self, node: Node, site: Site) -> Stream:
        return Bucketize(site.inputs_of(node)[0], self)


class _Waiting(float):
    """A length with its record. Only lengths are compared, so ties fall as they did in 0.9."""

    __slots__ = ("record",)
    record: Any


@dataclass(frozen=True)
class Bucketize(Stream):
    """A long record can wait through the whole epoch, so there is no anchor but the start."""

    upstream: Stream
    op: _Bucketize

    def describe(self) -> Traits:
        return replace(batches_of(self.upstream.traits, None, 1), record_bytes=16 * self.op.max_tokens)

    def produce(self, run: Run, anchor: Any) -> Pieces:
        budget, padded = self.op.max_tokens, self.op.include_padding
        batch: list[Any] = []
        tokens, longest, delivered = 0.0, 0.0, 0
        for shortest, is_last in self._shortest_first(run):
            full = []
            for length in shortest:
                tokens, longest = tokens + length, max(longest, length)
                if ((len(batch) + 1) * longest if padded else tokens) > budget:
                    full.append(batch)
                    batch, tokens, longest = [], length, length
                batch.append(length.record)
            full += [batch] if is_last and batch else []
            members = Objects([record for each in full for record in each])
            yield Piece(Batches(members, offsets_of(list(map(len, full)))), replaying(delivered))
            delivered += len(full)

    def _shortest_first(self, run: Run) -> Iterator[tuple[list[_Waiting], bool]]:
        heap: list[_Waiting] = []
        with self.upstream.reader(run) as reader:
            while reader.fill(1):
                shortest = []
                for length, record in reader.take(reader.buffered).block.records():
                    waiting = _Waiting(length)
                    waiting.record = record
                    heappush(heap, waiting)
                    if len(heap) == self.op.buffer_size:
                        shortest.append(heappop(heap))
                yield shortest, False
        yield [heappop(heap) for _ in range(len(heap))], True


class Rows2Columnar(Alias):
    """Each batch as a dict of lists. `column_names` picks from dict rows, and names the items of other rows."""

    def __init__(self, source_datapipe: IterDataPipe, column_names: Sequence[str] | None = None) -> None:
        super().__init__(as_pipe(source_datapipe).map(partial(rows2columnar, list(column_names or ()))))


def rows2columnar(names: list[str], rows: Iterable[Any]) -> dict[str, list[Any]]:
    columns = defaultdict(list)
    for row in rows:
        if isinstance(row, Mapping):
            cells: Iterable[tuple[str, Any]] = ((name, row[name]) for name in names or row)
        elif len(row) == len(names):
            cells = zip(names, row, strict=True)
        else:
            raise ValueError(f"rows2columnar(): a row has {len(row)} items, and column_names has {len(names)}")
        for name, value in cells:
            columns[name].append(value)
    return columns
