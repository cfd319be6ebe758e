"""Paths and URLs as text: checking them, taking them apart, and showing them without their secrets."""

import os
import re
from collections.abc import Iterable

from fsspec.utils import glob_translate

type Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+::)*[A-Za-z][A-Za-z0-9+.-]+://")
_WILDCARD = re.compile(r"[*?\[]")
# A lone user name is a token in an HTTP URL, but a container's name in an Azure one.
_CREDENTIALS = re.compile(r"(?:(?<=http://)|(?<=https://))[^/\s]*(?=@)@|(?<=://)[^/\s:@]*:[^/\s]*@")
_QUERY = re.compile(r"(https?://[^\s?]*|://[^\s?]*(?=\?[\w-]+=))\?[^\s'\"]*")


def check_paths(paths: Paths) -> tuple[str, ...]:
    """The `paths` argument as text. Local paths are made absolute, so that a later `chdir` changes nothing."""
    single = isinstance(paths, str | bytes | os.PathLike) or not isinstance(paths, Iterable)
    if isinstance(paths, set | frozenset):
        paths = sorted(paths, key=str)  # a set's order differs between ranks
    checked = tuple(map(absolute, [paths] if single else paths))  # type: ignore[arg-type]
    if not checked:
        raise FileNotFoundError("`paths` is an empty list: give at least one file, folder or glob")
    return checked


def absolute(path: str | os.PathLike[str]) -> str:
    """A URL as it is, or a local path in full."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"a path must be a str or a pathlib.Path, or a list of them, not {type(path).__name__}")
    text = os.fspath(path)
    if not text:
        raise ValueError("a path is empty: give a file, folder, glob or URL")
    text = text.removeprefix("file://").removeprefix("local://")
    return os.path.abspath(os.path.expanduser(text)) if is_local(text) else text


def is_local(url: str) -> bool:
    return not _SCHEME.match(url)


def is_http(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def is_hidden(name: str) -> bool:
    """Whether a relative path has a part that starts with `_` or `.`, as markers and unfinished files do."""
    return name.startswith(("_", ".")) or "/_" in name or "/." in name


def split_glob(url: str) -> tuple[str, str]:
    """`"a/b/c*/d"` gives `("a/b", "c*/d")`. The pattern is empty where there is no wildcard."""
    wildcard = _WILDCARD.search(url.partition("?")[0] if is_http(url) else url, _path_start(url))
    if not wildcard:
        return url, ""
    cut = url.rfind("/", 0, wildcard.start())
    return url[: cut + (url[: cut + 1].endswith("://") or not cut)], url[cut + 1 :]


def glob_matcher(pattern: str) -> re.Pattern[str]:
    """Matches the relative paths that `pattern` names, and those below them. An empty pattern names all."""
    return re.compile(glob_translate(pattern or "**") + "|" + glob_translate(f"{pattern}/**"))


def _path_start(url: str) -> int:
    # The brackets of an IPv6 host are no wildcard.
    return url.find("]") + 1 if "://[" in url else 0


def redact(text: str) -> str:
    """`text` without the passwords and signed queries of any URLs in it."""
    return _QUERY.sub(r"\1", _CREDENTIALS.sub("", text)) if "://" in text else text


def describe(paths: tuple[str, ...]) -> str:
    """Checked paths, short and without secrets."""
    first = repr(redact(paths[0]))
    return first if len(paths) == 1 else f"[{first}, and {len(paths) - 1} more]"
