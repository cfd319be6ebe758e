"""Fast, exact data loading for PyTorch from Parquet and WebDataset shards."""

from shardflow import sharded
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
from shardflow.pipe import Pipe, register
from shardflow.readers import IterableWrapper, mix, read_parquet, read_webdataset
from shardflow.sharding import SHARDING_PRIORITIES
from shardflow.sort import sample_sort

register("global_sort")

__all__ = [
    "SHARDING_PRIORITIES",
    "CorruptDataError",
    "DataLoader2",
    "DistributedReadingService",
    "EpochStats",
    "InProcessReadingService",
    "IterableWrapper",
    "MultiProcessingReadingService",
    "PeerError",
    "Pipe",
    "ReadingServiceInterface",
    "SequentialReadingService",
    "StateError",
    "UnevenError",
    "WorkerError",
    "all_reduce",
    "mix",
    "read_parquet",
    "read_webdataset",
    "sample_sort",
    "sharded",
]
