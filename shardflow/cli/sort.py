"""`shardflow sort`."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Annotated, Any

import typer

import shardflow as sf
from shardflow.block import Block
from shardflow.cli.datasets import Format, FormatOption, StorageOption, format_of, read_storage_options
from shardflow.cli.fields import sample_value
from shardflow.cli.terminal import AsJson, counted, print_json, progress_bars, say
from shardflow.distributed.group import membership
from shardflow.distributed.launch import on_ranks, under_torchrun
from shardflow.stages.base import RecordStage
from shardflow.storage import redact
from shardflow.threads import thread_count

_DIRECTIONS = {"asc": "ascending", "ascending": "ascending", "desc": "descending", "descending": "descending"}
_SIZE = re.compile(r"(\d+\.?\d*) ?(?:([kmgt])(i)?)?b?", re.IGNORECASE)
_MAX_DEFAULT_RANKS = 8
_SAMPLES_CHECKED = 1000


def parse_size(text: str) -> int:
    """`"2GB"` is 2 * 10**9 bytes, and `"2GiB"` 2 * 2**30."""
    if not (match := _SIZE.fullmatch(text)):
        raise typer.BadParameter(f"{text!r} is not a size such as 500MB or 4GiB")
    number, prefix, binary = match.groups()
    return int(float(number) * (1024 if binary else 1000) ** " kmgt".index((prefix or " ").lower()))


def parse_key(text: str, default: str) -> tuple[str, str]:
    name, colon, direction = text.rpartition(":")
    return (name, _DIRECTIONS[direction]) if colon and direction in _DIRECTIONS else (text, default)


def _size_option(help: str) -> Any:
    return typer.Option(parser=parse_size, metavar="SIZE", help=help)


def sort(
    src: Annotated[str, typer.Argument(metavar="SRC", help="A file, folder, glob or brace range, as a path or URL.")],
    dst: Annotated[str, typer.Argument(metavar="DST", help="The folder to write, as a path or URL.")],
    key: Annotated[
        list[str],
        typer.Option(
            "--key",
            "-k",
            metavar="NAME[:desc]",
            help="A column; for tars `__key__`, a field or a path such as `json.width`. Repeat it to break ties.",
        ),
    ],
    descending: Annotated[bool, typer.Option("--descending", help="For keys that name no direction.")] = False,
    ranks: Annotated[int | None, typer.Option(min=1, help="Local processes. By default one a core, up to 8.")] = None,
    memory_limit: Annotated[int | None, _size_option("Memory for each rank, such as 4GB; past it, spill.")] = None,
    scratch: Annotated[Path | None, typer.Option(metavar="FOLDER", help="Where to spill.")] = None,
    max_file_bytes: Annotated[int | None, _size_option("The largest file to write. By default 256MiB.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a data set that is in DST.")] = False,
    index: Annotated[str | None, typer.Option(metavar="URL", help="An index of SRC.")] = None,
    format: FormatOption = None,
    storage_options: StorageOption = None,
    dst_storage_options: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The same for DST, where it needs other options than SRC.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Sort Parquet or WebDataset shards into new shards of the same format.

    The sort is stable, and the files' names follow its order. Under torchrun it runs on that job's ranks.
    """
    if ranks and under_torchrun():
        raise ValueError("torchrun decides the number of ranks: leave out --ranks")
    started, options = perf_counter(), read_storage_options(storage_options)
    format = format or format_of([src], options)
    writing = {"overwrite": overwrite, "storage_options": read_storage_options(dst_storage_options) or options}
    job = _Job(
        format,
        format.read(src, index=index, storage_options=options),
        [parse_key(text, "descending" if descending else "ascending") for text in key],
        {"memory_limit": memory_limit, "scratch": scratch},
        dst,
        writing | ({} if max_file_bytes is None else {"max_file_bytes": max_file_bytes}),
    )
    if not (totals := on_ranks(job.run, ranks or min(thread_count(), _MAX_DEFAULT_RANKS))):
        return
    seconds = perf_counter() - started
    if as_json:
        print_json({"destination": redact(dst), "format": format, **totals, "seconds": round(seconds, 3)})
    else:
        records, files, ranks_used = (counted(totals[f"{noun}s"], noun) for noun in ("record", "file", "rank"))
        say(f"Sorted {records} into {files} in {redact(dst)}, on {ranks_used} in {seconds:.1f} s.")


@dataclass(frozen=True)
class _Job:
    format: Format
    source: sf.Pipe
    keys: Sequence[tuple[str, str]]
    sorting: Mapping[str, Any]
    destination: str
    writing: Mapping[str, Any]

    def run(self) -> dict[str, Any]:
        rank, ranks = membership()
        with progress_bars(shown=rank == 0) as bars:
            # Rank 0's share stands for all, since the ranks keep pace and their shares are about equal.
            share = None
            with suppress(TypeError):
                share = len(self.source) // ranks
            reading, writing = (bars.add_task(name, total=share) for name in ("Reading", "Writing"))
            read, written = _Tally(partial(bars.advance, reading)), _Tally(partial(bars.advance, writing))
            ordered = self._sorted(self.source.sharding_filter().apply(read)).apply(written)
            write = ordered.write_parquet if self.format is Format.PARQUET else ordered.write_webdataset
            files = write(self.destination, **self.writing)
        return sf.all_reduce({"records": written.records, "files": len(files), "ranks": 1}, "sum")

    def _sorted(self, records: sf.Pipe) -> sf.Pipe:
        if self.format is Format.PARQUET or all(name == "__key__" for name, _ in self.keys):
            return records.global_sort(self.keys, **self.sorting)
        first = list(self.source.header(_SAMPLES_CHECKED))
        for name, _ in self.keys:  # a mistyped key would be None throughout, and sort nothing
            if first and all(sample_value(sample, name) is None for sample in first):
                fields = ", ".join(first[0])
                raise ValueError(f"none of the first {len(first):,} samples has {name!r}. Their fields are: {fields}")
        keyed = records.map(lambda sample: {"": sample} | {name: sample_value(sample, name) for name, _ in self.keys})
        return keyed.global_sort(self.keys, **self.sorting).map(lambda record: record[""])


class _Tally(RecordStage):
    """Counts the records that pass, without touching them."""

    name = "progress"
    keeps_records = True
    in_workers = False

    def __init__(self, advance: Callable[[int], None]) -> None:
        self.records = 0
        self._advance = advance

    def apply(self, block: Block) -> Iterator[Block]:
        self.records += len(block)
        self._advance(len(block))
        yield block
