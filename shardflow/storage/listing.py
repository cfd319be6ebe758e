"""From the `paths` argument to an ordered list of files."""

import asyncio
import math
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import batched, filterfalse, takewhile

from braceexpand import braceexpand

from shardflow.storage import local, remote
from shardflow.storage.file import StoredFile
from shardflow.storage.urls import is_local, redact

UNFINISHED = "part-00000-UNFINISHED"
"""The stem of the file that marks a folder while a write puts its files in place."""

_MAX_NAMES = 2_000_000
_NAMES_AT_ONCE = 1000  # so that a mistyped range fails at its first names
_BRACES = re.compile(r"\{[^{}]*(,|\.\.)[^{}]*\}")
_RANGE = re.compile(r"\{(-?\d+)\.\.(-?\d+)")


def expand_braces(paths: Sequence[str]) -> Iterator[str]:
    for path in paths:
        if not _BRACES.search(path) or (is_local(path) and os.path.exists(path)):
            yield path
            continue
        literal = local.split_at_folder(path)[0] if is_local(path) else ""
        pattern = path[len(literal) :]
        # braceexpand lays a whole range out before it yields a name.
        if math.prod(abs(int(last) - int(first)) + 1 for first, last in _RANGE.findall(pattern)) > _MAX_NAMES:
            raise ValueError(f"{redact(path)} expands to more than {_MAX_NAMES:,} names: check its range")
        try:
            yield from (literal + name for name in braceexpand(pattern, escape=False))
        except ValueError:
            raise ValueError(f"the braces in {redact(path)} do not pair up") from None


def list_files(
    paths: Sequence[str], connect: Callable[[str], remote.Remote], ignore: Callable[[str], bool]
) -> list[StoredFile]:
    names = list(expand_braces(paths))
    files: list[StoredFile] = []
    for name, found in zip(names, _find_each(names, connect), strict=True):
        if any(UNFINISHED in file.url.rpartition("/")[2] for file in found):
            raise OSError(
                f"{redact(name)} holds an unfinished write: wait for it to end, or write it again with overwrite=True"
            )
        kept = [file for file in found if file.root != name.rstrip("/") or not ignore(file.url)]
        if not kept:
            raise FileNotFoundError(
                f"no files match {redact(name)}: it does not exist, or holds no data files. "
                "Folders and globs pass over names that start with '_' or '.'."
            )
        files += sorted(kept)
    shown = [file.shown for file in files]
    shared = len(shared_folder(shown))
    return [StoredFile(*file[:3], url[shared:], file.root) for file, url in zip(files, shown, strict=True)]


def _find_each(names: list[str], connect: Callable[[str], remote.Remote]) -> Iterator[list[StoredFile]]:
    async def find_all(by_store: dict[remote.Remote, list[str]]) -> dict[str, list[StoredFile]]:
        answers = await asyncio.gather(*(store.find_each(urls) for store, urls in by_store.items()))
        return {url: files for answer in answers for url, files in answer.items()}

    for batch in batched(names, _NAMES_AT_ONCE, strict=False):
        by_store = defaultdict(list)
        for url in filterfalse(is_local, dict.fromkeys(batch)):
            by_store[connect(url)].append(url)
        found = remote.wait(find_all(by_store)) if by_store else {}
        yield from (found[name] if name in found else local.find(name) for name in batch)


def shared_folder(urls: Sequence[str]) -> str:
    """The deepest folder that holds all of `urls`, with its last slash; empty if they are on different stores."""
    folders = zip(*(url.split("/")[:-1] for url in (min(urls), max(urls))), strict=False)
    return "".join(f"{name}/" for name, _ in takewhile(lambda pair: pair[0] == pair[1], folders))
