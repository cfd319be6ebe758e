"""Each process's connection to each store."""

import os
import threading
from collections.abc import Mapping
from functools import partial
from typing import Any

from shardflow.storage.http import Http
from shardflow.storage.remote import Remote, split_chain
from shardflow.storage.s3 import S3
from shardflow.storage.urls import redact

_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs", "az": "azure", "abfs": "azure", "abfss": "azure",
           "http": "http", "https": "http"}  # fmt: skip

# A child keeps its parent's entries, unused: their finalizers would wait on a loop that has no thread here.
_remotes: dict[tuple[Any, ...], Remote] = {}
_locks: dict[int, threading.Lock] = {}


def store_of(url: str) -> str:
    """The part of a URL that decides which connection serves it."""
    first, _, rest = url.partition("://")
    if container := split_chain(url)[1]:
        return f"{first}://{container}"
    return first if first in ("s3", "s3a", "gs", "gcs", "http", "https") else f"{first}://{rest.partition('/')[0]}"


def connect(url: str, options: Mapping[str, Any]) -> Remote:
    """This process's connection to the store of `url`."""
    environment = sorted(item for item in os.environ.items() if item[0].startswith(("AWS_", "SHARDFLOW_")))
    key = (os.getpid(), store_of(url), repr(options), *environment)
    with _locks.setdefault(os.getpid(), threading.Lock()):
        if key not in _remotes:
            protocol = url.partition("://")[0]
            make = partial({"s3": S3, "http": Http}.get(_EXTRAS.get(protocol, ""), Remote), url, options)
            try:
                _remotes[key] = make()
            except ImportError as error:
                if protocol not in _EXTRAS:
                    raise
                raise ImportError(f"{redact(url)} needs `pip install 'shardflow[{_EXTRAS[protocol]}]'`") from error
        return _remotes[key]
