"""Real text with no download: the paragraphs of the standard library's source."""

import sysconfig
from collections.abc import Iterator
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

import shardflow as sf

MAX_LENGTH = 512


def write_corpus(folder: str | PathLike[str], modules: int) -> list[str]:
    """Fill `folder` with Parquet shards of `text` from this many modules. Each rank gets its own files' names."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))[:modules]
    if not files:
        raise FileNotFoundError("this Python was installed without the source of its standard library")
    paragraphs = sf.IterableWrapper(files).sharding_filter().flatmap(_paragraphs_of)
    return paragraphs.write_parquet(folder, max_file_bytes=64 << 10, overwrite=True)


def tokenize(text: str | None) -> Iterator[dict[str, Any]]:
    """Records of `input_ids`, which are bytes, and their `length`. A text over `MAX_LENGTH` is split."""
    data = (text or "").encode()
    for start in range(0, len(data) - 1, MAX_LENGTH):  # a lone byte has nothing to predict
        tokens = np.frombuffer(data[start : start + MAX_LENGTH], np.uint8)
        yield {"length": len(tokens), "input_ids": tokens}


def _paragraphs_of(file: Path) -> Iterator[dict[str, str]]:
    return ({"text": text} for text in file.read_text("utf-8").split("\n\n") if text.strip())
