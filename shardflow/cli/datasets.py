"""The arguments that name a data set: its files, their format and the options of their store."""

import json
from collections.abc import Mapping, Sequence
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

import shardflow as sf
from shardflow.meter import Meter
from shardflow.sources.index import IndexableFiles
from shardflow.sources.parquet import ParquetFiles
from shardflow.sources.webdataset import WebDatasetFiles
from shardflow.storage import Paths, Storage, check_paths

_TAR_SUFFIXES = (".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")
_PARQUET_MAGIC = b"PAR1"


class Format(StrEnum):
    PARQUET = "parquet"
    WEBDATASET = "webdataset"

    def read(self, paths: Paths | None = None, **options: Any) -> sf.Pipe:
        return (sf.read_parquet if self is Format.PARQUET else sf.read_webdataset)(paths, **options)

    def files(self, paths: Sequence[str], storage_options: Mapping[str, Any] | None) -> IndexableFiles:
        return (ParquetFiles if self is Format.PARQUET else WebDatasetFiles)(paths, storage_options=storage_options)


PathsArgument = Annotated[
    list[str], typer.Argument(metavar="PATHS", help="Files, folders, globs or brace ranges, as paths or URLs.")
]
FormatOption = Annotated[Format | None, typer.Option("--format", help="Needed only where the files' names mislead.")]
StorageOption = Annotated[
    Path | None, typer.Option(metavar="FILE", help="A JSON file of fsspec options, such as keys and an endpoint.")
]


def read_storage_options(file: Path | None) -> dict[str, Any] | None:
    """No error shows the argument, which may be the secrets themselves, given by mistake."""
    if file is None:
        return None
    try:
        options = json.loads(file.read_bytes())
    except OSError as error:
        raise ValueError(f"storage options are given as the path of a JSON file: {error.strerror}") from None
    except ValueError as error:
        raise ValueError(f"the file of storage options is not JSON: {error}") from None
    if not isinstance(options, dict):
        raise ValueError('the file of storage options must hold an object, such as {"endpoint_url": "..."}')
    return options


def format_of(paths: Sequence[str], storage_options: Mapping[str, Any] | None) -> Format:
    """By the names given, else by those listed, else by the first file's content."""
    if found := _named_format(paths):
        return found
    storage = Storage(storage_options)
    files = storage.find(check_paths(paths))
    if found := _named_format([file.shown for file in files]):
        return found
    head = storage.read(files[0], 0, min(files[0].size, len(_PARQUET_MAGIC)), Meter())
    if bytes(head) != _PARQUET_MAGIC:
        raise ValueError(f"{files[0].shown} looks like neither Parquet nor a tar; if it is one, say so with --format")
    return Format.PARQUET


def _named_format(names: Sequence[str]) -> Format | None:
    # Parquet files beside tars are their metadata, as img2dataset writes it.
    if any(name.lower().endswith(_TAR_SUFFIXES) for name in names):
        return Format.WEBDATASET
    return Format.PARQUET if any(name.lower().endswith(".parquet") for name in names) else None
