"""`global_sort`, from a rank's blocks to its shares of the result."""

import math
import os
import socket
import tempfile
from collections.abc import Callable, Iterable
from functools import partial

import pyarrow as pa

from shardflow.block import Block
from shardflow.distributed.exchange import Exchange
from shardflow.distributed.peers import Peers
from shardflow.errors import PeerError
from shardflow.meter import Meter
from shardflow.sort.cache import SortCache
from shardflow.sort.forms import PICKLES
from shardflow.sort.intake import Census, Intake
from shardflow.sort.memory import MemoryPlan, host_allowance
from shardflow.sort.options import SortOptions
from shardflow.sort.result import Sorted
from shardflow.sort.rows import common_type
from shardflow.sort.sorter import SampleSorter
from shardflow.sort.splitters import deal_contiguous, deal_interleaved
from shardflow.sort.store import Budget, Held, Shelf, Turnover

_MIN_SHARED_BYTES = 256 << 10  # a rank; for less, setting up shared memory takes longer than sending


def sort_records(
    blocks: Iterable[Block], options: SortOptions, peers: Peers, *, shares: int, meter: Meter, identity: str | None
) -> Sorted:
    """Sorts all ranks' records by key, then position, then arrival, and gives share s to rank `s % peers.size`.

    Collective. `identity` describes the files and stages behind `blocks`; a cache folder is used only if there is one.
    """
    memory = _agree(options, shares, identity, peers)
    cache = None
    if options.cache_folder is not None and identity is not None:
        cache = SortCache(options.cache_folder, f"{identity}\n{options.identity()}", shares, peers)
        if result := cache.open(memory):
            return result
    for folder in filter(None, [options.scratch, options.cache_folder]):
        os.makedirs(folder, exist_ok=True)  # a bad path should fail now, not after hours of reading
    scratch = os.fspath(options.scratch or tempfile.gettempdir())
    new_shelf = partial(Shelf, Budget(memory.resting_bytes), scratch, meter, Turnover(2 * memory.limit // 5))
    intake = Intake(memory, peers, new_shelf())
    intake.read(blocks, options)
    if intake.census.weight > memory.resting_bytes:
        pa.default_memory_pool().release_unused()  # the reader's buffers, in sizes that the sort would not use again
    with meter.timed("global_sort"):
        result = _sort(intake, options, memory, new_shelf, peers, shares, meter)
        if cache:
            cache.save(result)
            return cache.open(memory) or result  # which frees the memory and the scratch space
    return result


def _agree(options: SortOptions, shares: int, identity: str | None, peers: Peers) -> MemoryPlan:
    """Checks that all ranks ask for the same sort, and plans for the one with the least memory."""
    call = f"{options.identity()} into {shares} shares" + ", cached" * bool(
        options.cache_folder and identity is not None
    )
    calls, hosts = zip(*peers.gather((call, socket.gethostname())), strict=True)
    if other := next((rank for rank in range(peers.size) if calls[rank] != calls[0]), None):
        raise PeerError(f"the ranks ask for different sorts: rank 0 for {calls[0]}, rank {other} for {calls[other]}")
    neighbours = max(hosts.count(hosts[peers.rank]), int(os.environ.get("LOCAL_WORLD_SIZE", "1")))
    return MemoryPlan(min(peers.gather(options.memory_limit or host_allowance() // neighbours)))


def _sort(
    intake: Intake,
    options: SortOptions,
    memory: MemoryPlan,
    new_shelf: Callable[[], Shelf],
    peers: Peers,
    shares: int,
    meter: Meter,
) -> Sorted:
    censuses: list[Census] = peers.gather(intake.census)
    total, weight = sum(census.rows for census in censuses), sum(census.weight for census in censuses)
    pieces: dict[int, dict[int, Held]] = {share: {} for share in range(peers.rank, shares, peers.size)}
    if not total:
        return Sorted(PICKLES, 0, 1, {share: [] for share in pieces}, memory)
    types = [row_type for census in censuses for row_type in census.types]
    row_type = common_type(types, numbered=any(census.may_repeat_positions for census in censuses))
    copyable = all(
        _is_copied_whole(kind) for kind in [*row_type.form.schema.types, *(key.kind for key in row_type.keys)]
    )
    sorter = SampleSorter(
        row_type,
        memory,
        chunk_bytes=memory.chunk_bytes(weight),
        key_bytes=sum(census.key_bytes for census in censuses) // total,
        exchange=Exchange(peers, meter, share_memory=copyable and weight // peers.size >= _MIN_SHARED_BYTES),
        new_shelf=new_shelf,
    )
    deal = partial(deal_contiguous if options.layout == "contiguous" else deal_interleaved, total=total, shares=shares)
    for share, start, piece in sorter.sort(intake.hand_over(row_type), total, weight, deal):
        pieces[share][start] = piece
    # Rounded, since a pickle's size can vary with the way its record took.
    record_bytes = 1 << round(math.log2(max(1, sum(census.record_bytes for census in censuses) / total)))
    in_order = {share: [found[start] for start in sorted(found)] for share, found in pieces.items()}
    return Sorted(row_type.form, total, record_bytes, in_order, memory)


def _is_copied_whole(kind: pa.DataType | None) -> bool:
    """Whether `concat_batches` leaves nothing pointing at its input, as it must for rows in another rank's memory."""
    if kind is None:
        return True
    if isinstance(kind, pa.BaseExtensionType):
        return _is_copied_whole(kind.storage_type)
    if pa.types.is_dictionary(kind) or kind in (pa.string_view(), pa.binary_view()):
        return False
    return all(_is_copied_whole(kind.field(index).type) for index in range(kind.num_fields))
