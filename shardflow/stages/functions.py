"""The stages that call a user's function on each record."""

import os
import reprlib
from collections.abc import Callable, Iterator
from functools import partial
from itertools import compress, islice
from operator import length_hint
from typing import Any

import numpy as np
import torch
from torch.utils.data.datapipes.utils.common import validate_input_col

from shardflow import arrow
from shardflow.block import Batches, Block, Columns, Objects
from shardflow.copies import copies
from shardflow.errors import add_context
from shardflow.stages.base import RecordStage
from shardflow.storage import redact

type Column = Any
"""A key or index into a record, or a list of them, as torch's `input_col`."""

_BOOL = frozenset({bool})
_SEQUENCES = (list, tuple)
_MAX_DRAWN = 64
_MAX_GATHERED = 1024


class _Brief(reprlib.Repr):
    """A record for an error message: short, and without the secrets of any URL in it."""

    def __init__(self) -> None:
        super().__init__()
        self.maxdict, self.maxstring, self.maxother = 8, 80, 80

    def repr_str(self, text: str, level: int) -> str:
        return super().repr_str(redact(text), level)


brief = _Brief().repr


def function_name(function: Any, *, located: bool = False) -> str:
    while isinstance(function, partial):
        function = function.func
    name = str(getattr(function, "__name__", type(function).__name__))
    if located and name == "<lambda>":
        return f"<lambda at {os.path.basename(function.__code__.co_filename)}:{function.__code__.co_firstlineno}>"
    return name


def describe_record(block: Block, index: int) -> str:
    record = brief(block.slice(index, index + 1).records()[0])
    return f"record {record}" + ("" if block.positions is None else f" at source position {block.positions[index]}")


class FunctionStage(RecordStage):
    runs_user_code = True

    def __init__(self, function: Callable[..., Any], input_col: Column = None) -> None:
        if not callable(function):
            raise TypeError(f"{self.name}() takes a function, not {function!r}")
        if isinstance(input_col, list | tuple):
            validate_input_col(function, input_col)
        self.function = function
        self.input_col = input_col

    def identity(self) -> str:
        column = "" if self.input_col is None else f", input_col={self.input_col!r}"
        return f"{self.name}({function_name(self.function)}{column})"

    def __repr__(self) -> str:
        return self.identity().replace("<lambda>", function_name(self.function, located=True))

    def on_columns(self, record: Any) -> Any:
        if isinstance(self.input_col, list | tuple):
            return self.function(*(record[column] for column in self.input_col))
        return self.function(record[self.input_col])

    @property
    def call(self) -> Callable[[Any], Any]:
        return self.function if self.input_col is None else self.on_columns

    def call_on_each(self, call: Callable[[Any], Any], values: list[Any], block: Block) -> list[Any]:
        rest = iter(values)
        try:
            return [call(value) for value in rest]  # `map` would take a StopIteration from `call` for the end
        except Exception as error:
            raise self.blame(error, block, len(values) - length_hint(rest) - 1)  # noqa: B904

    def blame(self, error: Exception, block: Block, index: int) -> Exception:
        if isinstance(error, StopIteration):
            error, error.__cause__ = RuntimeError("the function raised StopIteration"), error
        add_context(error, f"in {self!r}, on {describe_record(block, index)}")
        return error


class _BlockForBlock(FunctionStage):
    """Written without a generator, since it is called for every chunk."""

    def apply(self, block: Block) -> Iterator[Block]:
        yield self.apply_whole(block)


class Map(_BlockForBlock):
    name = "map"
    reads_records = True

    def __init__(self, function: Callable[..., Any], input_col: Column = None, output_col: Column = None) -> None:
        super().__init__(function, input_col)
        if input_col is None and output_col is not None:
            raise ValueError("map(): output_col needs an input_col")
        if isinstance(output_col, list | tuple):
            if len(output_col) != 1:
                raise ValueError(f"map(): output_col names one column, not {output_col!r}")
            (output_col,) = output_col
        self.output_col = output_col

    def apply_whole(self, block: Block) -> Block:
        call = self.function if self.input_col is None else self._replace_columns
        return Objects(self.call_on_each(call, block.records(), block), block.positions)

    def _replace_columns(self, record: Any) -> Any:
        result = self.on_columns(record)
        changed = list(record) if isinstance(record, tuple) else record
        if self.output_col == -1:
            changed.append(result)
        elif self.output_col is not None:
            changed[self.output_col] = result
        else:
            first, *others = self.input_col if isinstance(self.input_col, list | tuple) else [self.input_col]
            changed[first] = result
            for column in sorted(others, reverse=True):
                del changed[column]
        return tuple(changed) if isinstance(record, tuple) else changed


class GetItem(_BlockForBlock):
    """Turns indices into a sequence's records."""

    name = "IterableWrapper"

    def __init__(self, items: Any, deepcopy: bool) -> None:
        super().__init__(items.__getitem__)
        self.deepcopy = deepcopy
        self._owner = type(items).__name__

    def identity(self) -> str:
        return f"{self._owner}.__getitem__"

    def apply_whole(self, block: Block) -> Block:
        records = self.call_on_each(self.function, block.records(), block)
        return Objects(copies(records) if self.deepcopy else records, block.positions)


class Filter(_BlockForBlock):
    name = "filter"
    one_to_one = False
    keeps_records = True

    def __init__(self, function: Callable[..., Any], input_col: Column = None) -> None:
        super().__init__(function, input_col)
        self.reads_records = type(input_col) is not str

    def apply_whole(self, block: Block) -> Block:
        if not self.reads_records and isinstance(block, Columns) and self.input_col in block.table.column_names:
            verdicts = self.call_on_each(self.function, arrow.to_values(block.table[self.input_col]), block)
        else:
            verdicts = self.call_on_each(self.call, block.records(), block)
        if not _BOOL.issuperset(map(type, verdicts)):
            verdicts = self.call_on_each(_as_bool, verdicts, block)
        kept = np.frombuffer(bytes(verdicts), np.bool_)
        if type(block) is Objects:
            return Objects(list(compress(block.items, verdicts)), block.positions_at(kept))
        return block.take(kept.nonzero()[0])


def _as_bool(verdict: Any) -> bool:
    # Truthiness would let a function that forgot to return drop every record.
    if isinstance(verdict, bool | np.bool_) or getattr(verdict, "dtype", None) in (torch.bool, np.bool_):
        return bool(verdict)
    raise ValueError(f"a filter's function must return a bool, not {brief(verdict)}")


class FlatMap(FunctionStage):
    name = "flatmap"
    one_to_one = False
    multiplies = reads_records = True

    def apply(self, block: Block) -> Iterator[Block]:
        # Where this yields decides how its random draws interleave with later stages', so it goes by counts alone.
        call = self.call
        items: list[Any] = []
        counts: list[int] = []  # of each record's results in `items`, for the records up to the present one

        def gathered(index: int) -> Block:
            origins = block.positions_at(slice(index + 1 - len(counts), index + 1))
            result = Objects(items.copy(), None if origins is None else origins.repeat(counts))
            items.clear()
            counts.clear()
            return result

        for index, record in enumerate(block.records()):
            try:
                results = call(record)
                if not isinstance(results, _SEQUENCES):
                    rest, size = iter(results), 4
                    while len(results := list(islice(rest, size))) == size:
                        items += results
                        counts.append(size)
                        yield gathered(index)
                        size = min(2 * size, _MAX_DRAWN)
            except Exception as error:
                raise self.blame(error, block, index)  # noqa: B904
            items += results
            counts.append(len(results))
            if len(items) >= _MAX_GATHERED:
                yield gathered(index)
        if items:
            yield gathered(len(block) - 1)


class Unbatch(RecordStage):
    name = "unbatch"
    one_to_one = False
    multiplies = True
    in_workers = False

    def __init__(self, levels: int) -> None:
        if levels < -1:
            raise ValueError(f"unbatch(): unbatch_level is -1 for all levels, or a count of them, not {levels}")
        self.levels = levels

    def identity(self) -> str:
        return f"unbatch({self.levels})"

    def apply(self, block: Block) -> Iterator[Block]:
        levels = self.levels
        while levels and isinstance(block, Batches):
            block, levels = block.members, levels - (levels > 0)
        if levels == 0 or (levels < 0 and isinstance(block, Columns)):
            yield block
        else:
            yield Objects([item for record in block.records() for item in self._flatten(record, levels)])

    def _flatten(self, record: Any, levels: int) -> Iterator[Any]:
        if levels and isinstance(record, list):
            for item in record:
                yield from self._flatten(item, levels - (levels > 0))
        elif levels <= 0:
            yield record
        else:
            raise IndexError(f"unbatch(unbatch_level={self.levels}) found {brief(record)} where it needs a list")
