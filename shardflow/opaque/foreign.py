"""Other people's pipes and iterables: what can be learned by walking them, and how to shard and seed them."""

import inspect
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property
from itertools import dropwhile, takewhile
from types import FunctionType, ModuleType
from typing import Any, NamedTuple
from weakref import WeakSet

import cloudpickle
from torch.utils.data import IterDataPipe, MapDataPipe
from torch.utils.data.datapipes import iter as torch_pipes

from shardflow import seeds
from shardflow.opaque.draws import DrawingApart
from shardflow.sharding import DISTRIBUTED, MULTIPROCESSING, refuse_overlap

_SEARCH_DEPTH = 4
_SEARCH_WIDTH = 100_000
_LEAVES = (str, bytes, int, float, type, FunctionType, ModuleType, type(None))
_FORK_BUFFER = 1 << 16
_FAMILIAR = frozenset(
    getattr(torch_pipes, name)
    for name in ("Batcher", "Concater", "FileLister", "FileOpener", "ShardingFilter", "Shuffler", "UnBatcher", "Zipper")
)
_started: WeakSet[Any] = WeakSet()


class Host(NamedTuple):
    """The loader that runs an opaque part, as the pipes inside it need to know it."""

    ranks: tuple[int, int] | None = None
    """The DISTRIBUTED level: how many, and which. None for a local loader."""
    workers: tuple[int, int] | None = None
    group: Any = None
    replaces_sharding: bool = False
    salt: tuple[int, ...] = ()
    """Sets this instance's random draws apart, behind the last sharding point."""


class Guest:
    """A shardflow pipe, which may find itself inside an opaque part."""

    host: Host | None = None
    foreign: Foreign | None = None
    """What it stands for, if it is the start of a chain and opaque."""
    runs_once = False
    """What comes before it must not be copied into workers."""

    def upstream_pipes(self) -> list[Any]:
        raise NotImplementedError

    @property
    def sorts(self) -> bool:
        raise NotImplementedError

    @property
    def batches(self) -> bool | None:
        """True if it makes batches, False if it may take them apart, else None."""
        raise NotImplementedError


def upstream_of(pipe: Any) -> list[Any]:
    """The pipes that `pipe` holds. torch's own search pickles all data, and misses pipes inside plain objects."""
    if isinstance(pipe, Guest):
        return pipe.upstream_pipes()
    found, seen = [], {id(pipe)}

    def search(holder: Any, depth: int) -> None:
        if isinstance(holder, dict | list | tuple | set | frozenset):
            values = () if len(holder) > _SEARCH_WIDTH else holder.values() if isinstance(holder, dict) else holder
        else:
            values = getattr(holder, "__dict__", {}).values()
        for value in values:
            if isinstance(value, _LEAVES) or id(value) in seen:
                continue
            seen.add(id(value))
            if isinstance(value, IterDataPipe | MapDataPipe):
                found.append(value)
            elif depth:
                search(value, depth - 1)

    search(pipe, _SEARCH_DEPTH)
    return found


def _shards(pipe: Any) -> bool:
    return callable(getattr(type(pipe), "apply_sharding", None))


def _heeded(pipe: Any) -> int | None:
    return getattr(pipe, "sharding_group_filter", None)


def _batches(pipe: Any) -> bool | None:
    if isinstance(pipe, Guest):
        return pipe.batches
    return True if isinstance(pipe, torch_pipes.Batcher) else False if isinstance(pipe, torch_pipes.UnBatcher) else None


def _is_familiar(pipe: Any) -> bool:
    """It shards only at a sharding point, leaves the global generators alone, and never changes what it yielded."""
    if isinstance(pipe, Guest) and pipe.foreign and not pipe.foreign.is_pipe:
        return False
    return type(pipe) in _FAMILIAR or type(pipe).__module__.startswith("shardflow.")


def _wraps_a_container(pipe: Any) -> bool:
    return type(pipe) is torch_pipes.IterableWrapper and type(pipe.iterable) in (list, tuple, range)


def share_a_fork(pipes: Iterable[Any]) -> bool:
    """Whether two of them are branches of one `fork` or `demux`, and so must run in one process."""
    return any(count > 1 for count in Counter(id(fork) for pipe in pipes for fork in Foreign(pipe).forks()).values())


class Foreign:
    """An iterable that cannot be planned."""

    def __init__(self, iterable: Iterable[Any]) -> None:
        self.iterable = iterable

    def __repr__(self) -> str:
        return f"opaque({type(self.iterable).__name__})"

    @property
    def is_pipe(self) -> bool:
        return _is_pipe(self.iterable)

    @cached_property
    def _paths(self) -> list[list[Any]]:
        """Every way from the outermost pipe to a source."""

        def onward(path: list[Any]) -> Iterator[list[Any]]:
            upstream = [pipe for pipe in upstream_of(path[-1]) if not any(pipe is other for other in path)]
            if not upstream:
                yield path
            for pipe in upstream:
                yield from onward([*path, pipe])

        return list(onward([self.iterable]))

    def pipes(self) -> list[Any]:
        found, waiting = {}, [self.iterable]
        while waiting:
            if id(pipe := waiting.pop()) not in found:
                found[id(pipe)] = pipe
                waiting += reversed(upstream_of(pipe))
        return list(found.values())

    def heeded(self) -> list[list[int | None]]:
        """For each path, the group that each of its sharding points heeds."""
        return [[_heeded(pipe) for pipe in path if _shards(pipe)] for path in self._paths]

    def is_sharded_by(self, group: int) -> bool:
        return all(None in groups or group in groups for groups in self.heeded())

    def lists_unsharded_files(self) -> bool:
        return any(
            None not in groups
            and DISTRIBUTED not in groups
            and any(
                isinstance(pipe, torch_pipes.FileLister) or getattr(pipe, "reads_files", False) is True for pipe in path
            )
            for path, groups in zip(self._paths, self.heeded(), strict=True)
        )

    def yields_batches(self) -> bool:
        return next((mark for mark in map(_batches, self._paths[0]) if mark is not None), False)

    def may_draw(self) -> bool:
        """Whether it might use the global generators."""
        return not all(_is_familiar(pipe) or _wraps_a_container(pipe) for pipe in self.pipes())

    def can_run_ahead(self) -> bool:
        """Nobody could tell if its items were gathered before they are used, and none of them holds a file open."""

        def leaves_files_open(path: list[Any]) -> bool:
            outer = takewhile(lambda pipe: not getattr(type(pipe), "closes_files", False), path)
            return any(isinstance(pipe, torch_pipes.FileOpener) for pipe in outer)

        return all(map(_is_familiar, self.pipes())) and not any(map(leaves_files_open, self._paths))

    def unsharded_source(self) -> Any | None:
        """A source whose records would certainly come from every copy of this part."""
        bare = (path for path in self._paths if all(_is_familiar(pipe) and not _shards(pipe) for pipe in path))
        return next((path[-1] for path in bare), None)

    def forks(self) -> list[Any]:
        branches = (pipe for pipe in self.pipes() if getattr(type(pipe), "_is_child_datapipe", False))
        return list({id(branch.main_datapipe): branch.main_datapipe for branch in branches}.values())

    def widen_forks(self) -> None:
        """Make room for one branch to be read blocks ahead of the others."""
        for fork in self.forks():
            if getattr(fork, "buffer_size", -1) >= 0:
                fork.buffer_size = max(fork.buffer_size, _FORK_BUFFER)

    def sorts(self) -> bool:
        return any(isinstance(pipe, Guest) and pipe.sorts for pipe in self.pipes())

    def copies(self, workers: int, sharded: bool) -> int:
        """How many of the workers run it. With none, the rank's process does."""
        return workers if sharded and self._can_be_copied else 0

    @cached_property
    def _can_be_copied(self) -> bool:
        """A sort must run in the rank's process, and an iterator's copies would not be spent with it."""
        if self._iterators() or any(
            isinstance(pipe, Guest) and (pipe.sorts or pipe.runs_once) for pipe in self.pipes()
        ):
            return False
        try:
            with open(os.devnull, "wb") as nowhere:
                cloudpickle.dump(self.iterable, nowhere)
        except Exception:
            return False
        return True

    def _iterators(self) -> list[tuple[Any, Iterator[Any]]]:
        """What can be iterated only once, each with the object that wraps it."""
        wrapped = [(self, self.iterable), *((pipe, getattr(pipe, "iterable", None)) for pipe in self.pipes())]
        return [(holder, inner) for holder, inner in wrapped if isinstance(inner, Iterator) and not _is_pipe(inner)]

    def iterate(self) -> Iterator[Any]:
        for holder, inner in self._iterators():
            if holder in _started or (inspect.isgenerator(inner) and inner.gi_frame is None):
                raise RuntimeError(
                    f"the {type(inner).__name__} in IterableWrapper is spent: it can be iterated only once."
                    " Wrap a list, or an object whose __iter__ starts afresh"
                )
            _started.add(holder)
        return iter(self.iterable)

    def _dealt_later(self) -> set[int]:
        """The ids of the sharding points and of all pipes before one."""
        return {id(pipe) for path in self._paths for pipe in dropwhile(lambda pipe: not _shards(pipe), path)}

    @contextmanager
    def seeded(self, shared: int, own: int) -> Iterator[None]:
        """Pipes before a sharding point must draw alike in every instance; those behind one should not."""
        dealt_later = self._dealt_later()
        with ExitStack() as stack:
            for number, pipe in enumerate(self.pipes()):
                seed = seeds.derive(shared if id(pipe) in dealt_later or isinstance(pipe, Guest) else own, number) >> 1
                if callable(getattr(type(pipe), "set_seed", None)):
                    pipe.set_seed(seed)
                deals = isinstance(pipe, torch_pipes.ShardingFilter) and pipe.num_of_instances > 1
                source: Any = pipe.source_datapipe if deals else None
                if deals and not isinstance(source, DrawingApart) and Foreign(source).may_draw():
                    is_torchs = type(pipe).__iter__ is torch_pipes.ShardingFilter.__iter__
                    kept = (pipe.instance_id, pipe.num_of_instances) if is_torchs else (0, 1)
                    stack.callback(setattr, pipe, "source_datapipe", source)
                    pipe.source_datapipe = DrawingApart(source, seed, *kept)
            yield

    @contextmanager
    def hosted(self, host: Host | None) -> Iterator[None]:
        """Shard the pipes for `host`, and leave them afterwards as the user had them."""
        for groups in self.heeded():
            refuse_overlap(groups)
        dealt_later = self._dealt_later()
        with ExitStack() as stack:
            for pipe in self.pipes() if host else ():
                assert host
                if isinstance(pipe, Guest):
                    stack.callback(setattr, pipe, "host", pipe.host)
                    pipe.host = host._replace(salt=()) if id(pipe) in dealt_later else host
                if _shards(pipe):
                    stack.enter_context(_sharded(pipe, host))
            yield


def _is_pipe(value: Any) -> bool:
    return isinstance(value, IterDataPipe)


@contextmanager
def _sharded(pipe: Any, host: Host) -> Iterator[None]:
    before = {name: value.copy() if name == "groups" else value for name, value in vars(pipe).items()}
    levels: Mapping[Any, Any] = {DISTRIBUTED: host.ranks, MULTIPROCESSING: host.workers}
    if host.replaces_sharding and hasattr(pipe, "groups"):
        pipe.groups = {}
    if len(inspect.signature(pipe.apply_sharding).parameters) < 3:  # the older form knows one level only
        (ranks, rank), (workers, worker) = (level or (1, 0) for level in levels.values())
        if ranks * workers > 1:
            pipe.apply_sharding(ranks * workers, rank * workers + worker)
    else:
        for group, level in levels.items():
            if level:
                pipe.apply_sharding(*level, sharding_group=group)
    changed = [name for name, value in vars(pipe).items() if name in before and value is not before[name]]
    try:
        yield
    finally:
        vars(pipe).update({name: before[name] for name in changed})
