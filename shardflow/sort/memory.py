"""How much memory a sort may use, and how it divides that between records at rest and records being worked on."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from shardflow.threads import map_ahead, thread_count

_MIN_CHUNK_BYTES = 16 << 10
_MAX_CHUNK_BYTES = 256 << 20  # far from the 2 GiB that an Arrow array can hold
_CACHED_BYTES = 8 << 20
_MAX_BATCH_BYTES = 20 << 20
_PIECE_BYTES = 32 << 10
_ORDERING_BYTES = 16  # what ordering a row takes beside the row, as a share of a task's three chunks
# The working memory in chunks: the rounds of the exchange, and each task's input, keys and output.
_EXCHANGE_CHUNKS, _TASK_CHUNKS = 8, 3


def weigh(rows: int, nbytes: int) -> int:
    """How much of a chunk these rows fill."""
    return nbytes + _ORDERING_BYTES * rows


@dataclass(frozen=True)
class MemoryPlan:
    limit: int

    @property
    def max_chunk_bytes(self) -> int:
        """The most that one task takes on: a twelfth of a small limit, and less of a large one, for more threads."""
        wanted = min(self.limit // 12, max(4 * _CACHED_BYTES, self.limit // 96))
        return max(_MIN_CHUNK_BYTES, min(_MAX_CHUNK_BYTES, wanted))

    @property
    def max_batch_bytes(self) -> int:
        """A larger block of the input is cut up: gathering its rows would miss the processor's cache."""
        return min(self.max_chunk_bytes, _MAX_BATCH_BYTES)

    @property
    def tasks(self) -> int:
        """How many tasks may be in progress or waiting."""
        return max(1, min(thread_count(), self.limit // 4 // (_TASK_CHUNKS * self.max_chunk_bytes)))

    @property
    def resting_bytes(self) -> int:
        working = (_EXCHANGE_CHUNKS + _TASK_CHUNKS * self.tasks) * self.max_chunk_bytes
        return max(0, self.limit - working)

    def chunk_bytes(self, total_bytes: int) -> int:
        """Chunks that fit the processor's cache, unless cutting each into a piece for every bucket makes crumbs."""
        return min(self.max_chunk_bytes, max(_CACHED_BYTES, math.isqrt(total_bytes * _PIECE_BYTES)))

    def map[Item, Result](self, work: Callable[[Item], Result], tasks: Iterable[Item]) -> Iterator[Result]:
        """`map`, on as many threads as the limit has room for."""
        return map(work, tasks) if self.tasks == 1 else map_ahead(work, tasks, max_tasks=self.tasks - 1)


def host_allowance() -> int:
    """Half of the memory that the host has free, or that the container allows. Its ranks divide this among them."""
    return int(min([psutil.virtual_memory().available, *_cgroup_limits()])) // 2


def _cgroup_limits(membership: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")) -> list[int]:
    """The limits on this process's control group and on those above it, in either version of the interface."""
    files = []
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, name = line.split(":", 2)
        group = Path(name.lstrip("/"))
        for folder in (group, *group.parents):
            if not controllers:
                files += [root / folder / "memory.max", root / folder / "memory.high"]
            elif "memory" in controllers.split(","):
                files.append(root / "memory" / folder / "memory.limit_in_bytes")
    limits = []
    for file in files:
        with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
            limits.append(int(file.read_text()))
    return limits
