"""The arguments of `global_sort`, and the stage that runs a key function."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from shardflow.block import Block, Objects
from shardflow.errors import add_context
from shardflow.sort.forms import Keyed, freeze
from shardflow.sort.python_keys import plain_keys
from shardflow.stages.base import RecordStage

type Key = str | Sequence[str | tuple[str, str]] | Callable[[Any], Any] | None
type Layout = Literal["contiguous", "interleaved"]


@dataclass(frozen=True)
class SortOptions:
    """What to sort by and within what means. Bad arguments are refused here, before any data is read."""

    key: Key = None
    descending: bool = False
    layout: Layout = "contiguous"
    memory_limit: int | None = None
    scratch: str | os.PathLike[str] | None = None
    cache: bool | str | os.PathLike[str] | None = None
    columns: tuple[tuple[str, bool], ...] = field(init=False, repr=False)
    """The key's columns, each with whether it descends. Empty for a function or None."""

    def __post_init__(self) -> None:
        if not isinstance(self.descending, bool):
            raise TypeError(
                f"global_sort: descending must be True or False, not {self.descending!r}; "
                "give one column a direction with key=[(name, 'descending'), ...]"
            )
        if self.layout not in ("contiguous", "interleaved"):
            raise ValueError(f"global_sort: layout must be 'contiguous' or 'interleaved', not {self.layout!r}")
        if self.memory_limit is not None:
            object.__setattr__(self, "memory_limit", _byte_count(self.memory_limit))
        if self.scratch is not None:
            _require_folder("scratch", self.scratch)
        if not isinstance(self.cache, bool | None):
            _require_folder("cache", self.cache)
        object.__setattr__(self, "columns", _key_columns(self.key, self.descending))

    @property
    def runs_user_code(self) -> bool:
        return callable(self.key)

    @property
    def cache_folder(self) -> str | None:
        return None if isinstance(self.cache, bool | None) else os.fspath(self.cache)

    def ahead_bytes(self, usual: int) -> int:
        """How far the sort's input may be read ahead, so that this too fits in `memory_limit`."""
        return usual if self.memory_limit is None else min(usual, max(1, self.memory_limit // 8))

    def identity(self) -> str:
        """What decides the order, the same in every process. Functions are not told apart."""
        if self.columns:
            key = ", ".join(repr(name) + " descending" * descends for name, descends in self.columns)
        else:
            key = ("<function>" if self.runs_user_code else "<record>") + " descending" * self.descending
        return f"global_sort({key}, layout={self.layout!r})"

    def key_stage(self) -> RecordStage | None:
        """The stage that must come right before the sort, if the key is a function."""
        return _KeyStage(self.key) if callable(self.key) else None


class _KeyStage(RecordStage):
    name = "global_sort key"
    runs_user_code = True

    def __init__(self, fn: Callable[[Any], Any]) -> None:
        self.fn = fn

    def apply(self, block: Block) -> Iterator[Block]:
        frozen = freeze(block)  # first, in case the function changes the record it is given
        keys: list[Any] = []
        try:
            keys.extend(map(self.fn, records := block.records()))
            if len(keys) < len(records):
                raise RuntimeError("the key function raised StopIteration")
        except Exception as error:
            place = "a record" if block.positions is None else f"record {block.positions[len(keys)]}"
            add_context(error, f"in the key of global_sort, on {place}")
            raise
        yield Keyed(frozen, Objects(plain_keys(keys)))


def _key_columns(key: Any, descending: bool) -> tuple[tuple[str, bool], ...]:
    if key is None or callable(key):
        return ()
    if isinstance(key, str) or (isinstance(key, tuple) and key[1:] in [("ascending",), ("descending",)]):
        key = [key]
    if not isinstance(key, list | tuple):
        raise TypeError(
            f"global_sort: key must be a column name, a list of them, a function or None, not {key!r}; "
            "for an item of a tuple use operator.itemgetter"
        )
    if not key:
        raise ValueError("global_sort: key is an empty list; name at least one column")
    return tuple(_key_column(entry, descending) for entry in key)


def _key_column(entry: Any, descending: bool) -> tuple[str, bool]:
    match entry:
        case str():
            return entry, descending
        case (str() as name, "ascending" | "descending" as direction):
            return name, direction == "descending"
    raise ValueError(
        f"global_sort: each entry of key must be a column name, (name, 'ascending') or (name, 'descending'), "
        f"not {entry!r}"
    )


def _byte_count(value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__int__"):
        raise TypeError(f"global_sort: memory_limit must be a number of bytes, such as 4 << 30, not {value!r}")
    if not 0 < value < 2**63:
        raise ValueError(f"global_sort: memory_limit must be a positive number of bytes, not {value!r}")
    return max(1, int(value))


def _require_folder(name: str, value: Any) -> None:
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"global_sort: {name} must be the path of a folder, not {value!r}")
    scheme, is_url, _ = os.fspath(value).partition("://")
    if is_url or not scheme:
        found = f"a {scheme}:// URL" if is_url else "an empty path"
        raise ValueError(f"global_sort: {name} must be a folder on a local or mounted disk, not {found}")
