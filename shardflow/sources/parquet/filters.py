"""The `filters` argument, applied to partitions, to row groups' statistics and to rows."""

import hashlib
import re
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds
import pyarrow.parquet as pq
from numpy.typing import NDArray
from pyarrow import acero

type Predicate = tuple[str, str, Any]
type Filters = pc.Expression | Sequence[Predicate] | Sequence[Sequence[Predicate]]

_MORE_THAN_COMPARISONS = re.compile(r"!=|nan|false|\.\.\.|\w(?<!is_in)\(")


class Filter:
    def __init__(self, filters: Filters) -> None:
        self._alternatives: list[list[Predicate]] = []
        if isinstance(filters, pc.Expression):
            self.expression = filters
            return
        try:
            alternatives: Any = [filters] if isinstance(filters[0][0], str) else filters
            self._alternatives = [[_stable(*predicate) for predicate in terms] for terms in alternatives]
            self.expression = pq.filters_to_expression(self._alternatives)
        except (TypeError, ValueError, LookupError, pa.ArrowException) as error:
            raise ValueError(
                "read_parquet: `filters` must be a pyarrow expression, a list of (column, op, value), "
                f"or a list of such lists, not {filters!r} ({error})"
            ) from None

    def identity(self) -> str:
        """Differs between filters that differ, though Arrow prints only the ends of a long list of values."""
        text = str(self.expression)
        if "..." not in text:
            return text
        return f"{text[:80]} {hashlib.sha256(self.expression.__reduce__()[1][0]).hexdigest()[:16]}"

    def columns(self, schema: pa.Schema) -> list[str]:
        """The columns that it looks at. Raises if it does not fit `schema`."""
        if error := _misfit(self.expression, schema):
            reason = str(error).partition(" in ")[0] if "No match for" in str(error) else error
            raise ValueError(f"read_parquet: cannot apply the filter {self.expression}: {reason}. See {schema.names}.")
        # An expression does not list its columns, so find those that it cannot do without.
        text = str(self.expression)
        named = [field for field in schema if field.name in text]
        if _misfit(self.expression, pa.schema(named)) or "FieldPath" in text:
            return list(schema.names)
        return [a.name for a in named if _misfit(self.expression, pa.schema(b for b in named if b is not a))]

    def fits(self, schema: pa.Schema) -> bool:
        return bool(schema.names) and not _misfit(self.expression, schema)

    def possible_files(self, partitions: pa.Table) -> NDArray[np.bool_] | None:
        """Which files' partition values leave room for a match, where those alone can say."""
        if self.fits(partitions.schema):
            return self.matches(partitions)
        names = partitions.column_names
        relaxed = [[predicate for predicate in terms if predicate[0] in names] for terms in self._alternatives]
        if relaxed and all(relaxed) and (weaker := Filter(relaxed)).fits(partitions.schema):
            return weaker.matches(partitions)
        return None

    def may_keep_nan(self, schema: pa.Schema) -> bool:
        """Statistics leave NaN out, so they say nothing of a filter that may keep it. Only comparisons surely don't."""
        return bool(_MORE_THAN_COMPARISONS.search(str(self.expression))) and any(
            _holds_floats(schema.field(name).type) for name in self.columns(schema)
        )

    def possible_groups(self, tail: bytes, schema: pa.Schema, constants: dict[str, pa.Scalar]) -> Collection[int]:
        """The row groups whose statistics leave room for a match, given the end of a file and its partition values."""
        known = pc.scalar(True)
        for name, value in constants.items():
            known &= pc.field(name) == value if value.is_valid else pc.field(name).is_null()
        fragment = ds.ParquetFileFormat().make_fragment(pa.py_buffer(tail), partition_expression=known)
        try:
            return {group.id for group in fragment.subset(self.expression, schema).row_groups}
        except pa.ArrowException:  # statistics that Arrow cannot compare; the rows will decide
            return range(fragment.num_row_groups)

    def matches(self, table: pa.Table) -> NDArray[np.bool_]:
        return np.asarray(_evaluate(self.expression, table).fill_null(False))


def _holds_floats(kind: pa.DataType) -> bool:
    return pa.types.is_floating(kind) or any(_holds_floats(kind.field(i).type) for i in range(kind.num_fields))


def _stable(column: str, op: str, value: Any) -> Predicate:
    # A set's order differs between processes.
    return column, op, sorted(value, key=repr) if isinstance(value, set | frozenset) else value


def _evaluate(expression: pc.Expression, table: pa.Table) -> pa.ChunkedArray:
    steps = [
        acero.Declaration("table_source", acero.TableSourceNodeOptions(table)),
        acero.Declaration("project", acero.ProjectNodeOptions([expression])),
    ]
    result = acero.Declaration.from_sequence(steps).to_table(use_threads=False).column(0)
    if result.type != pa.bool_():
        raise pa.ArrowTypeError(f"it gives {result.type}, not true or false")
    return result


def _misfit(expression: pc.Expression, schema: pa.Schema) -> Exception | None:
    try:
        _evaluate(expression, pa.Table.from_batches([], schema))
    except pa.ArrowException as error:
        return error
    return None
