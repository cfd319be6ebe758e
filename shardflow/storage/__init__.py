"""Files on any store that fsspec reaches: listing them, reading ranges of them ahead of need, and writing them."""

from shardflow.storage.ahead import RAMP_FACTOR, Ramp
from shardflow.storage.cache import Cache, CacheArgument
from shardflow.storage.file import ByteRange, FileChangedError, StorageError, StoredFile
from shardflow.storage.storage import Request, Storage
from shardflow.storage.urls import Paths, check_paths, describe, redact

__all__ = [
    "RAMP_FACTOR",
    "ByteRange",
    "Cache",
    "CacheArgument",
    "FileChangedError",
    "Paths",
    "Ramp",
    "Request",
    "Storage",
    "StorageError",
    "StoredFile",
    "check_paths",
    "describe",
    "redact",
]
