"""Writing records as Parquet files of one schema."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from shardflow import arrow
from shardflow.block import Block, Columns
from shardflow.distributed.peers import Peers
from shardflow.meter import Meter
from shardflow.sinks.folder import DEFAULT_FILE_BYTES, OutputFolder, check_file_bytes
from shardflow.sinks.values import to_table, unstored_field
from shardflow.sources.index import IndexableFiles
from shardflow.sources.parquet.schema import conform, unify

# Row groups are the units that a shuffle permutes and ranks share out, so they are kept small.
_GROUP_BYTES = 16 << 20
_FOOTER_BYTES_A_CHUNK = 256
_REMEDY = "Convert the values in a map, or give write_parquet a `schema`."


def write_parquet(
    blocks: Iterable[Block],
    url: str | os.PathLike[str],
    peers: Peers,
    *,
    max_file_bytes: int = DEFAULT_FILE_BYTES,
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    schema: pa.Schema | None = None,
    inputs: Iterable[IndexableFiles] = (),
) -> list[str]:
    """Collective. Writes this rank's dict records into the folder `url`, and returns the URLs of its files.

    All files get one schema: `schema`, or else the narrowest that holds every rank's values. A value that would not
    read back equal is an error. `inputs` are what the records are read from, which `overwrite` refuses to remove.
    """
    max_file_bytes = check_file_bytes("write_parquet", max_file_bytes)
    if not isinstance(schema, pa.Schema | None):
        raise TypeError(f"write_parquet: `schema` must be a pyarrow.Schema, not {type(schema).__name__}")
    folder = OutputFolder("write_parquet", url, ".parquet", peers, storage_options, overwrite=overwrite, inputs=inputs)
    with folder:
        tables = (_as_table(block, schema) for block in blocks if len(block) or isinstance(block, Columns))
        written = _write(folder, _row_groups(tables, min(_GROUP_BYTES, max_file_bytes // 4 + 1)), max_file_bytes)
        schemas = peers.gather(written[-1][1] if written else None)
        final = unify([(f"rank {rank}", list(each)) for rank, each in enumerate(schemas) if each], _REMEDY, True)
        if peers.rank == 0 and not any(schemas):  # an empty data set must not look like a missing one
            written = _write(folder, [(schema or final).empty_table()], max_file_bytes)
            final = written[0][1]
        for name, its_schema in written:
            if not its_schema.equals(final):  # later records, or another rank's, needed wider types
                groups = (_conformed(group, final) for group in _read_back(folder, name))
                folder.parts += [name for name, _ in _write(folder, groups, max_file_bytes)]
            else:
                folder.parts.append(name)
        return folder.commit()


def _as_table(block: Block, schema: pa.Schema | None) -> pa.Table:
    table = block.table if isinstance(block, Columns) else to_table(block.records(), schema)
    if not table.num_columns and table.num_rows:
        raise ValueError("write_parquet: the records have no columns, and Parquet cannot store such rows")
    if not schema:
        return table.replace_schema_metadata()
    if name := unstored_field(pa.struct(table.schema), pa.struct(schema)):
        raise ValueError(f"write_parquet: the records have a field {name!r} that `schema` lacks: add it, or drop it")
    return _conformed(table, schema)


def _conformed(table: pa.Table, schema: pa.Schema) -> pa.Table:
    try:
        return conform(table, schema)
    except ValueError as error:
        raise ValueError(f"write_parquet: {error}. {_REMEDY}") from None


def _row_groups(tables: Iterable[pa.Table], group_bytes: int) -> Iterator[pa.Table]:
    """The rows in tables of about `group_bytes`. Each has a schema that holds all those before it."""
    schema: pa.Schema | None = None
    pending: list[pa.Table] = []
    rows = held = 0
    for table in tables:
        if schema is None:
            schema = table.schema
        elif not schema.equals(table.schema):
            origins = [("earlier records", list(schema)), (f"the records from number {rows} on", list(table.schema))]
            schema = unify(origins, _REMEDY, by_value=True)
        rows += table.num_rows
        for part, nbytes in _split(table, group_bytes):
            if pending and held + nbytes > group_bytes:
                yield pa.concat_tables(_conformed(each, schema) for each in pending)
                pending, held = [], 0
            pending.append(part)
            held += nbytes
    if pending:
        yield pa.concat_tables(_conformed(each, schema) for each in pending)


def _split(table: pa.Table, most_bytes: int) -> Iterator[tuple[pa.Table, int]]:
    nbytes = arrow.table_bytes(table)
    # A slice of a dictionary column counts the whole dictionary, however few its rows.
    if nbytes <= most_bytes or table.num_rows <= 1 or arrow.table_bytes(table.slice(0, 0)) > nbytes // 2:
        yield table, nbytes
    else:
        yield from _split(table.slice(0, table.num_rows // 2), most_bytes)
        yield from _split(table.slice(table.num_rows // 2), most_bytes)


def _write(folder: OutputFolder, groups: Iterable[pa.Table], max_file_bytes: int) -> list[tuple[str, pa.Schema]]:
    """Staged files' names and schemas. A new file begins where the last is full or the schema changes."""
    written: list[tuple[str, pa.Schema]] = []
    with ExitStack() as stack:
        sink = writer = None
        footer_bytes = 0
        for group in groups:
            footer_bytes += _FOOTER_BYTES_A_CHUNK * group.num_columns
            # Values that do not repeat grow by their dictionary's indices.
            expected = arrow.table_bytes(group) * 3 // 2 + footer_bytes
            try:
                if not sink or not written[-1][1].equals(group.schema) or sink.tell() + expected > max_file_bytes:
                    stack.close()
                    name, file = folder.create()
                    sink = stack.enter_context(file)
                    writer = stack.enter_context(pq.ParquetWriter(sink, group.schema, write_page_checksum=True))
                    written.append((name, group.schema))
                    footer_bytes = 2 * _FOOTER_BYTES_A_CHUNK * group.num_columns
                assert writer
                writer.write_table(group, row_group_size=max(1, group.num_rows))
            except (pa.ArrowNotImplementedError, pa.ArrowInvalid) as error:
                raise ValueError(f"write_parquet: {error}. {_REMEDY}") from None
    return written


def _read_back(folder: OutputFolder, name: str) -> Iterator[pa.Table]:
    file = folder.storage.stat(f"{folder.url}/{name}")
    with folder.storage.open(file, [], Meter()) as (handle, _):
        reader = pq.ParquetFile(handle, pre_buffer=False)
        for group in range(reader.num_row_groups):
            yield reader.read_row_group(group, use_threads=False)
