"""WebDataset's rule for which sample and field a file in a tar belongs to."""

import numpy as np
from numpy import strings

from shardflow.block import Indices
from shardflow.sources.webdataset.headers import Names


def split_names(names: Names) -> tuple[Indices, Names, Names]:
    """Which of `names` belong to samples, with the key and the field (not yet in lower case) of each of those.

    The key is the path up to the first dot of the base name. Names with no dot, `__meta__` paths and the files that
    macOS adds belong to no sample.
    """
    bases = strings.rfind(names, b"/") + 1
    dots = strings.find(names, b".", bases)
    belongs = dots > bases
    if (hidden := np.flatnonzero(dots == bases)).size:
        # webdataset reads `a/.cls` as field `cls` of key `a/`, but passes over `.cls`, `./.cls` and `a.b/.cls`.
        paths, starts = names[hidden], bases[hidden]
        parents = strings.rfind(paths, b"/", 0, starts - 1) + 1
        from_macos = strings.startswith(paths, b"._", starts) | (strings.slice(paths, starts, None) == b".DS_Store")
        belongs[hidden] = (starts > 0) & (strings.find(paths, b".", parents) == starts) & ~from_macos
    if (marked := np.flatnonzero(strings.startswith(names, b"__"))).size:
        tops = strings.partition(names[marked], b"/")[0]
        belongs[marked] &= ~strings.endswith(tops, b"__", 2)
    kept = np.flatnonzero(belongs)
    names, dots = names[kept], dots[kept]
    return kept, strings.slice(names, 0, dots), strings.slice(names, dots + 1, None)


def split_name(name: str) -> tuple[str, str] | None:
    """`"v1.2/a.Seg.png"` gives `("v1.2/a", "seg.png")`. None for a file that belongs to no sample."""
    kept, keys, fields = split_names(np.array([to_bytes(name)]))
    return (to_text(keys[0]), to_text(fields[0]).lower()) if len(kept) else None


def to_text(name: bytes) -> str:
    """A name as `tarfile` gives it."""
    return name.decode("utf-8", "surrogateescape")


def to_bytes(name: str) -> bytes:
    return name.encode("utf-8", "surrogateescape")
