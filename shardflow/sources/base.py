"""What the planner needs from stored records: a layout to do arithmetic on, and a way to read parts of it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import pyarrow as pa

from shardflow.block import Block, Indices
from shardflow.meter import Meter
from shardflow.storage import Ramp


@dataclass(frozen=True)
class ReadOptions:
    """`ahead_bytes` bounds what one `read` holds ahead of its consumer. `columns` are all that the caller will look
    at: a source may leave the others out. With no `ramp`, the caller waits for everything, so nothing is gained by
    starting slowly."""

    meter: Meter = field(default_factory=Meter)
    ahead_bytes: int = 128 << 20
    columns: Sequence[str] | None = None
    ramp: Ramp | None = field(default_factory=Ramp)


class Source(ABC):
    """Records at fixed positions, in units (row groups, runs of a tar, whole shards) that are cheap to read whole."""

    bounds: Indices
    """Unit u holds the positions from `bounds[u]` up to `bounds[u + 1]`. It starts at 0 and rises strictly."""

    files: Indices
    """The number of the file that each unit lies in. It never falls."""

    record_bytes: int
    """A record's typical size in memory, at least 1. It sizes shuffle windows, so the same files give the same value
    on every host, with or without a cache."""

    counted: bool = True
    """Positions are record numbers. If not (tars with no index), they rise with gaps, and a span is a whole unit or
    runs from the position of one of its records to its end."""

    exact: bool = True
    """Every position yields a record, so the length is `bounds[-1]`. Not so with row filters or skipping."""

    schema: pa.Schema | None = None
    """The schema of every block, where blocks are `Columns`."""

    @abstractmethod
    def read(self, spans: Iterable[range], options: ReadOptions) -> Iterator[Block]:
        """The records at these positions, in this order, in blocks of some megabytes that carry their `positions`.

        A span is not empty, lies in one unit and has a positive step. `spans` may be long: draw it as far as
        read-ahead needs. A block may cover part of a span or several. Closing the iterator stops the work.
        """


class FileSource(Source):
    fingerprint: Sequence[tuple[str, str]]
    """Each file's name and a version of its content, in order. Ranks and checkpoints are compared by it, so it holds
    no secret and stays the same when the files are copied to another host or folder."""

    revision: str
    """Changes whenever any file is written again, however slightly. A sort's result is reused only while it holds."""


class Files(ABC):
    """A reader's arguments. Making one does no I/O; it can be pickled, and it works after a fork."""

    name: str
    """The reader's function, such as `read_parquet`."""

    options: str
    """The arguments, other than paths, that decide which records come and what they hold. Stable across processes."""

    @abstractmethod
    def __repr__(self) -> str:
        """The call as plans show it: short, and free of secrets."""

    @abstractmethod
    def open(self, meter: Meter, *, refresh: bool = False) -> FileSource:
        """The files as last seen or, with `refresh`, as they are now. Metadata of unchanged files is not read again."""
