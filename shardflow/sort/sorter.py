"""The sample sort: cut sorted runs into buckets that fit in memory, send each to one rank, and merge it there."""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from shardflow import arrow
from shardflow.block import Indices, offsets_of
from shardflow.distributed.exchange import Exchange, Parcel
from shardflow.distributed.peers import Peers
from shardflow.gather import take_rows
from shardflow.meter import Meter
from shardflow.sort.cuts import cuts_of
from shardflow.sort.memory import MemoryPlan, weigh
from shardflow.sort.rows import RowType
from shardflow.sort.sizes import bytes_between
from shardflow.sort.splitters import MAX_SAMPLES, SAMPLES_PER_BUCKET, sample_rows, splitter_places
from shardflow.sort.store import Deferred, Held, InMemory, Shelf

Deal = Callable[[int, int], Iterable[tuple[int, int, slice]]]

_MIN_PIECE_BYTES = 8 << 10
_MIN_SPILL_BYTES = 32 << 10
_MIN_FAN_OUT = 8
_MIN_SAMPLES_PER_BUCKET = 16
_ROUND_CHUNKS = 2
_BUCKET_CHUNKS, _MAX_BUCKET_CHUNKS = 1.25, 1.6
_NEARLY_ALL = 0.97


class Stock(NamedTuple):
    """Rows to sort: each of `runs` is in order, in parts. The buckets go on `shelf`, into the space they leave."""

    runs: list[list[Held]]
    loose: list[Held]
    shelf: Shelf


def rows_of(held: Iterable[Held]) -> int:
    return sum(part.rows for part in held)


def weight_of(held: Iterable[Held]) -> int:
    return sum(weigh(part.rows, part.nbytes) for part in held)


@dataclass(frozen=True)
class SampleSorter:
    """Every field but `exchange` and `new_shelf` is the same on all ranks. No two rows may have the same keys."""

    row_type: RowType
    memory: MemoryPlan
    chunk_bytes: int
    key_bytes: int
    """The mean size of a row's keys."""
    exchange: Exchange
    new_shelf: Callable[[], Shelf]

    def sort(self, stock: Stock, total: int, weight: int, deal: Deal) -> Iterator[tuple[int, int, Held]]:
        """This rank's pieces of the result, each with its share and its start there. Collective; it empties `stock`.

        `total` and `weight` are the rows and the `weight_of` of all ranks. `deal` cuts a sorted range into shares.
        """
        peers, shelf = self.exchange.peers, self.new_shelf()
        buckets = self._distribute(stock, total, weight)
        first = sum(peers.gather(sum(map(rows_of, buckets)))[: peers.rank])
        # Comparing Python objects can fail, and all ranks must hear of that before any delivers a record.
        may_defer = all(key.kind is not None for key in self.row_type.keys)
        leaving: deque[tuple[int, list[Held]]] = deque()
        for bucket in self._small_buckets(buckets):
            rows = rows_of(bucket)
            (share, start, _), *others = islice(deal(first, rows), 2)
            if may_defer and not others and share % peers.size == peers.rank:
                make = partial(_sorted_records, self.row_type, bucket)
                yield share, start, Deferred(make, rows, weight_of(bucket), shelf)
            else:
                leaving.append((first, bucket))
            first += rows
        for parcels in self._rounds(partial(self._deal_bucket, deal), _drained([leaving])):
            for sender, _, (share, start, batch) in parcels:
                yield share, start, shelf.keep(batch if sender == peers.rank else pa.concat_batches([batch]))

    def _distribute(self, stock: Stock, total: int, weight: int) -> deque[list[Held]]:
        """Sends every row to the rank that owns its bucket, and gives this rank's buckets in key order."""
        ranks, (runs, loose, shelf) = self.exchange.peers.size, stock
        samples = max(2, min(MAX_SAMPLES, self.memory.max_chunk_bytes // self.key_bytes, total // 4))
        # A bucket that these bounds leave too large is split again by its owner.
        most = max(_MIN_FAN_OUT, self.chunk_bytes // max(_MIN_SPILL_BYTES, _MIN_PIECE_BYTES * ranks))
        most = min(most, max(2, samples // (_MIN_SAMPLES_PER_BUCKET * ranks)))
        per_rank = min(most, math.ceil(weight / (ranks * _BUCKET_CHUNKS * self.chunk_bytes)))
        buckets: list[list[Held]] = [[] for _ in range(per_rank)]
        if ranks * per_rank == 1:
            buckets[0] += _drained([*runs, loose])
            return deque(buckets)
        samples = min(samples, SAMPLES_PER_BUCKET * ranks * per_rank)
        splitters = self._splitters([*chain(*runs), *loose], total, samples, ranks * per_rank)
        for parcels in self._rounds(partial(self._split_chunk, splitters, per_rank), self._chunks(runs, loose)):
            for bucket, piece in self._pieces(parcels, shelf):
                buckets[bucket].append(piece)
        return deque(buckets)

    def _splitters(self, held: list[Held], total: int, samples: int, buckets: int) -> pa.RecordBatch:
        peers = self.exchange.peers
        offsets = offsets_of([part.rows for part in held])
        rows = sample_rows(int(offsets[-1]), total, samples, peers.rank)
        picks = np.split(rows, np.searchsorted(rows, offsets[1:-1]))
        own = [
            part.read(partial(self._keys_at, pick - start))
            for part, pick, start in zip(held, picks, offsets, strict=False)
            if len(pick)
        ]
        gathered = peers.gather(pa.concat_batches(own) if own else None)
        keys = pa.concat_batches([batch for batch in gathered if batch is not None])
        return take_rows(keys, self.row_type.order(keys)[splitter_places(len(keys), buckets)])

    def _keys_at(self, rows: Indices, batch: pa.RecordBatch) -> pa.RecordBatch:
        return take_rows(self.row_type.key_batch(batch), rows)

    def _chunks(self, runs: list[list[Held]], loose: list[Held]) -> Iterator[tuple[list[Held], bool]]:
        """A task's rows, and whether they are sorted."""
        # In random order, or ranks with input that is sorted already would all send to the same rank at once.
        # A run's parts stay together, so that in each round all ranks have about as much to copy.
        shuffle = np.random.default_rng(self.exchange.peers.rank).shuffle
        shuffle(runs)
        for held in loose, *runs:
            shuffle(held)
        yield from (([part], True) for part in _drained(runs))
        while loose:
            chunk = [loose.pop()]
            room = self.chunk_bytes - weight_of(chunk)
            while loose and (room := room - weight_of(loose[-1:])) >= 0:
                chunk.append(loose.pop())
            yield chunk, False

    def _split_chunk(self, splitters: pa.RecordBatch, per_rank: int, task: tuple[list[Held], bool]) -> list[Parcel]:
        chunk, is_sorted = task
        run = _joined(chunk) if is_sorted else _sorted_rows(self.row_type, _joined(chunk))
        chunk.clear()
        all_cuts = cuts_of(self.row_type, run, splitters)
        parcels = []
        for rank in range(self.exchange.peers.size):
            cuts = all_cuts[rank * per_rank : (rank + 1) * per_rank + 1]
            if not (count := int(cuts[-1] - cuts[0])):
                continue
            # A slice would keep the whole run in memory, and take all of it along to another rank.
            rows = run
            if count < _NEARLY_ALL * len(run):
                rows, cuts = pa.concat_batches([run.slice(cuts[0], count)]), cuts - cuts[0]
            sizes = bytes_between(rows.columns, np.concatenate([[0], cuts, [len(rows)]]))
            parcels.append(Parcel(rank, int(sizes.sum()), (rows, cuts, sizes[1:-1])))
        return parcels

    def _pieces(self, parcels: list[Parcel], shelf: Shelf) -> Iterator[tuple[int, Held]]:
        """One round's rows by bucket: slices of what came, or what does not fit joined into one write a bucket."""
        spilling = defaultdict(list)
        for sender, nbytes, (batch, cuts, sizes) in parcels:
            filled = np.flatnonzero(sizes)
            charge = shelf.charge(nbytes, len(filled) * batch.num_columns)
            if charge and sender != self.exchange.peers.rank:
                batch = pa.concat_batches([batch])
            for bucket, start, stop, size in np.array(
                [filled, cuts[filled], cuts[filled + 1], sizes[filled]]
            ).T.tolist():
                if charge:
                    yield bucket, InMemory(batch.slice(start, stop - start), size, charge)
                else:
                    spilling[bucket].append(batch.slice(start, stop - start))
        for bucket, slices in spilling.items():
            yield bucket, shelf.spill(pa.concat_batches(slices))

    def _small_buckets(self, buckets: deque[list[Held]]) -> Iterator[list[Held]]:
        """The buckets in order, with each that is too large for one task split again, on this rank alone."""
        shelf = self.new_shelf()  # one for all, or thousands of files could be open
        alone = replace(self, exchange=Exchange(Peers.alone(), Meter(), share_memory=False))
        while buckets:
            bucket = buckets.popleft()
            rows, weight = rows_of(bucket), weight_of(bucket)
            if rows > 1 and weight > _MAX_BUCKET_CHUNKS * self.memory.max_chunk_bytes:
                self.exchange.peers.check()
                smaller = alone._distribute(Stock([], bucket, shelf), rows, weight)
                if max(map(rows_of, smaller)) < rows:
                    buckets.extendleft(reversed(smaller))
                else:  # only keys whose `<` contradicts itself cannot be split
                    yield max(smaller, key=rows_of)
            elif rows:
                yield bucket

    def _deal_bucket(self, deal: Deal, task: tuple[int, list[Held]]) -> list[Parcel]:
        first, bucket = task
        batch, order = _records_and_order(self.row_type, bucket)
        bucket.clear()
        parcels = []
        for share, start, which in deal(first, len(batch)):
            rows = take_rows(batch, np.ascontiguousarray(order[which]))
            parcels.append(Parcel(share % self.exchange.peers.size, max(1, rows.nbytes), (share, start, rows)))
        return parcels

    def _rounds(self, work: Callable[[Any], list[Parcel]], tasks: Iterable[Any]) -> Iterator[list[Parcel]]:
        return self.exchange.rounds(_drained(self.memory.map(work, tasks)), int(_ROUND_CHUNKS * self.chunk_bytes))


def _drained(queues: Iterable[Any]) -> Iterator[Any]:
    """The queues' items, which are let go of one by one."""
    for queue in queues:
        while queue:
            yield queue.pop()


def _joined(held: list[Held]) -> pa.RecordBatch:
    return arrow.joined([part.load() for part in held])


def _sorted_rows(row_type: RowType, batch: pa.RecordBatch) -> pa.RecordBatch:
    return take_rows(batch, row_type.order(row_type.key_batch(batch)))


def _records_and_order(row_type: RowType, bucket: list[Held]) -> tuple[pa.RecordBatch, Indices]:
    batch = _joined(bucket)
    return row_type.record_batch(batch), row_type.order(row_type.key_batch(batch))


def _sorted_records(row_type: RowType, bucket: list[Held]) -> pa.RecordBatch:
    return take_rows(*_records_and_order(row_type, bucket))
