"""`shardflow inspect`."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from statistics import median_low
from typing import Annotated, Any

import typer
from rich.filesize import decimal
from rich.progress import Progress

import shardflow as sf
from shardflow.cli.datasets import (
    Format,
    FormatOption,
    PathsArgument,
    StorageOption,
    format_of,
    read_storage_options,
)
from shardflow.cli.histogram import Histogram
from shardflow.cli.survey import Shard, Survey
from shardflow.cli.terminal import AsJson, bar, counted, print_json, print_table, progress_bars, say
from shardflow.storage import redact

_BATCH_ROWS = 16_384
_LONGEST_LABEL = 40


def inspect(
    paths: PathsArgument,
    histogram: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Count the values of a column, a field or a path such as `json.width`."),
    ] = None,
    quick: Annotated[
        bool, typer.Option("--quick", help="Of Parquet files, read only the footers and the histogram's column.")
    ] = False,
    format: FormatOption = None,
    storage_options: StorageOption = None,
    as_json: AsJson = False,
) -> None:
    """Show a data set's schema or fields, its counts and sizes, and any damaged shards.

    It reads every shard, and exits with status 1 if one is damaged.
    """
    options = read_storage_options(storage_options)
    format = format or format_of(paths, options)
    counter = None if histogram is None else Histogram(histogram)
    result: dict[str, Any] = {"format": format}
    with progress_bars() as bars:
        if format is Format.PARQUET:
            result["schema"] = _read_columns(paths, options, counter, bars)
        task = bars.add_task("Checking shards", total=None)
        survey = Survey(format, options, quick, counter)
        shards = survey.run(paths, lambda done, total: bars.update(task, completed=done, total=total))
    result |= {"records": sum(shard.records for shard in shards), "bytes": sum(shard.size for shard in shards)}
    if format is Format.WEBDATASET:
        result["fields"] = _fields(shards)
    if counter:
        result["histogram"] = counter.result()
    result["shards"] = [{"url": redact(shard.url), "records": shard.records, "bytes": shard.size} for shard in shards]
    result["damaged"] = [{"url": redact(shard.url), "error": shard.damage} for shard in shards if shard.damage]
    if as_json:
        print_json(result)
    else:
        _print(result, quick and format is Format.PARQUET)
    if result["damaged"]:
        raise typer.Exit(1)


def _read_columns(
    paths: Sequence[str], options: Mapping[str, Any] | None, histogram: Histogram | None, bars: Progress
) -> dict[str, str]:
    """Their types, and the histogram, as a reader sees them: with Hive partitions, and widened where files differ."""
    read = partial(sf.read_parquet, paths, storage_options=options, on_error="skip")
    logging.disable(logging.WARNING)  # what is skipped here is listed as damage below
    try:
        types = {column.name: str(column.type) for column in read().schema or []}
        if histogram:
            batches = read(columns=[histogram.name]).batch(_BATCH_ROWS).collate(format="arrow")
            for batch in bars.track(iter(batches), description="Counting values"):
                histogram.add(batch[histogram.name])
    finally:
        logging.disable(logging.NOTSET)
    return types


def _fields(shards: Sequence[Shard]) -> dict[str, dict[str, int]]:
    samples, sizes = Counter[str](), Counter[str]()
    for shard in shards:
        samples.update(shard.field_samples)
        sizes.update(shard.field_bytes)
    return {name: {"samples": samples[name], "bytes": sizes[name]} for name in sorted(samples)}


def _print(result: Mapping[str, Any], quick: bool) -> None:
    shards, kind = result["shards"], "Parquet" if "schema" in result else "WebDataset"
    contents = f"{counted(result['records'], 'record')} in {counted(len(shards), f'{kind} shard')}"
    say(f"{contents}, {decimal(result['bytes'])}", "bold")
    if "schema" in result:
        print_table(["column", "type"], result["schema"].items())
    else:
        rows = (
            [name, f"{each['samples']:,}", decimal(each["bytes"] // each["samples"])]
            for name, each in result["fields"].items()
        )
        print_table(["field", ">samples", ">mean size"], rows)
    records, sizes = ([shard[name] for shard in shards] for name in ("records", "bytes"))
    picks: dict[str, Any] = {"least": min, "median": median_low, "most": max}
    spread = ([name, f"{pick(records):,}", decimal(pick(sizes))] for name, pick in picks.items())
    print_table(["a shard", ">records", ">size"], spread)
    if "histogram" in result:
        _print_histogram(result["histogram"])
    say()
    if damaged := result["damaged"]:
        say(f"{counted(len(damaged), 'damaged shard')}:", "bold red")
        for shard in damaged:
            say(f"  {shard['error']}")
    else:
        say("No damage in the footers; --quick does not check the rest." if quick else "No damaged shards.")


def _print_histogram(histogram: Mapping[str, Any]) -> None:
    counts = [
        (_label(row["value"]) if "value" in row else f"{_label(row['start'])} to < {_label(row['stop'])}", row["count"])
        for row in histogram["rows"]
    ]
    others = ("(NaN or infinite)", histogram["not_finite"]), ("(missing)", histogram["nulls"])
    counts += [(label, count) for label, count in others if count]
    largest = max((count for _, count in counts), default=0)
    rows = ([label, f"{count:,}", bar(count, largest)] for label, count in counts)
    print_table([f"{histogram['kind']} of {histogram['column']}", ">records", ""], rows)


def _label(value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, int | float):
        text = str(value)
    else:
        text = f"{value:,.13g}" if abs(value) < 1e13 else f"{value:.6g}"
    return text if len(text) <= _LONGEST_LABEL else text[: _LONGEST_LABEL - 3] + "..."
