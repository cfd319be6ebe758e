"""`shardflow index`."""

from time import perf_counter
from typing import Annotated

import typer
from rich.filesize import decimal

from shardflow.cli.datasets import FormatOption, PathsArgument, StorageOption, format_of, read_storage_options
from shardflow.cli.terminal import AsJson, counted, print_json, progress_bars, say
from shardflow.sources.index import write_index
from shardflow.storage import redact


def index(
    paths: PathsArgument,
    output: Annotated[str, typer.Option("--output", "-o", metavar="URL", help="Where to write the index.")],
    format: FormatOption = None,
    storage_options: StorageOption = None,
    as_json: AsJson = False,
) -> None:
    """Write one file that lists a data set's shards and where their records lie.

    Given to a reader as `index=`, it spares the listing and the footers, pins the files, and gives tars a length.
    """
    started, options = perf_counter(), read_storage_options(storage_options)
    format = format or format_of(paths, options)
    files = format.files(paths, options)
    with progress_bars() as bars:
        task = bars.add_task("Indexing", total=None)
        shards = write_index(files, output, progress=lambda done, of: bars.update(task, completed=done, total=of)).files
    records = len(format.read(index=output, storage_options=options))
    size, shown, seconds = sum(shard.size for shard in shards), redact(output), perf_counter() - started
    if as_json:
        print_json({"index": shown, "format": format, "shards": len(shards), "records": records, "bytes": size})
    else:
        contents = f"{counted(records, 'record')} in {counted(len(shards), 'shard')}, {decimal(size)}"
        say(f"Indexed {contents}, in {seconds:.1f} s.")
        say(f"Read them with sf.{files.name}(index={shown!r})")
