"""Fast, exact data loading for PyTorch from Parquet and WebDataset shards."""

from importlib import import_module
from types import ModuleType

from shardflow import simd  # noqa: F401

# isort: split
from shardflow import compat, interop, sharded
from shardflow.dataloader2 import (
    DataLoader2,
    DistributedReadingService,
    InProcessReadingService,
    MultiProcessingReadingService,
    ReadingServiceInterface,
    SequentialReadingService,
)
from shardflow.distributed.reduce import all_reduce
from shardflow.distributed.stats import EpochStats
from shardflow.errors import CorruptDataError, PeerError, StateError, UnevenError, WorkerError
from shardflow.pipe import Pipe
from shardflow.readers import IterableWrapper, mix, read_parquet, read_webdataset
from shardflow.registry import offer, register
from shardflow.sharding import SHARDING_PRIORITIES
from shardflow.sort import sample_sort
from shardflow.storage import Cache, FileChangedError, StorageError

__version__ = "0.1.0"

register("global_sort")
for _name, _make in {**compat.STAGES, "as_dataset": interop.PipeDataset, "as_node": interop.PipeNode}.items():
    offer(_name, _make)


def __getattr__(name: str) -> ModuleType:
    # Not imported above, since it takes names in torch's registry of stages.
    if name == "datapipes":
        return import_module("shardflow.datapipes")
    raise AttributeError(f"module 'shardflow' has no attribute {name!r}")


__all__ = [
    "SHARDING_PRIORITIES",
    "Cache",
    "CorruptDataError",
    "DataLoader2",
    "DistributedReadingService",
    "EpochStats",
    "FileChangedError",
    "InProcessReadingService",
    "IterableWrapper",
    "MultiProcessingReadingService",
    "PeerError",
    "Pipe",
    "ReadingServiceInterface",
    "SequentialReadingService",
    "StateError",
    "StorageError",
    "UnevenError",
    "WorkerError",
    "all_reduce",
    "mix",
    "read_parquet",
    "read_webdataset",
    "sample_sort",
    "sharded",
]
