"""Hive partitions: folders named `column=value`."""

from collections.abc import Sequence
from itertools import takewhile
from urllib.parse import unquote

import pyarrow as pa

from shardflow.storage import StoredFile, redact

_NULL = "__HIVE_DEFAULT_PARTITION__"


def partition_path(file: StoredFile, alone: bool) -> str:
    """The file's partition folders, joined by slashes.

    They are those within the data set, so that one kept below `lr=0.1/` gains no column. Files that were named one by
    one have no root to go by, and also get the partition folders directly above them.
    """
    if "=" not in file.url:
        return ""
    folders = file.shown.split("/")[:-1]
    depth = file.name.count("/")
    if file.root:
        depth = max(depth, len(folders) - 1 - redact(file.root).rstrip("/").count("/"))
    elif not alone:
        depth = max(depth, len(list(takewhile(lambda folder: "=" in folder, reversed(folders)))))
    return "/".join(folder for folder in folders[len(folders) - depth :] if folder.find("=") > 0)


def partition_table(paths: Sequence[str]) -> pa.Table:
    """A row for each partition path. As in pyarrow, a column is int32 if all its values are, and else text."""
    pairs = ([part.split("=", 1) for part in path.split("/") if part] for path in paths)
    rows = [{unquote(name): unquote(value) for name, value in row} for row in pairs]
    columns = {}
    for name in dict.fromkeys(name for row in rows for name in row):
        text = pa.array([None if row.get(name, _NULL) == _NULL else row[name] for row in rows], pa.string())
        try:
            columns[name] = text.cast(pa.int32())
        except pa.ArrowInvalid:
            columns[name] = text
    return pa.table(columns)
