"""The class names of torchdata 0.9's pipes."""

from typing import Any

from torch.utils.data import IterDataPipe
from torch.utils.data.datapipes import iter as torch_pipes
from torch.utils.data.datapipes.iter import (
    Batcher,
    Collator,
    Concater,
    Demultiplexer,
    FileLister,
    Filter,
    Forker,
    Grouper,
    Mapper,
    Multiplexer,
    Sampler,
    StreamReader,
    UnBatcher,
    Zipper,
)

from shardflow import retired
from shardflow.compat.archives import Decompressor, TarArchiveLoader, WebDataset
from shardflow.compat.batching import BucketBatcher, MaxTokenBucketizer, Rows2Columnar
from shardflow.compat.files import FileOpener, FSSpecFileLister, FSSpecFileOpener
from shardflow.compat.pinning import PinMemory
from shardflow.compat.planned import (
    BatchMapper,
    Cycler,
    Enumerator,
    FlatMapper,
    FullSync,
    Header,
    LengthSetter,
    Prefetcher,
    SampleMultiplexer,
    ShardingRoundRobinDispatcher,
)
from shardflow.compat.text import CSVDictParser, CSVParser, JsonParser, LineReader
from shardflow.pipe import ShardingFilter, Shuffler
from shardflow.readers import IterableWrapper

__all__ = [
    "BatchMapper",
    "Batcher",
    "BucketBatcher",
    "CSVDictParser",
    "CSVParser",
    "Collator",
    "Concater",
    "Cycler",
    "Decompressor",
    "Demultiplexer",
    "Enumerator",
    "FSSpecFileLister",
    "FSSpecFileOpener",
    "FileLister",
    "FileOpener",
    "Filter",
    "FlatMapper",
    "Forker",
    "FullSync",
    "Grouper",
    "Header",
    "IterDataPipe",
    "IterableWrapper",
    "JsonParser",
    "LengthSetter",
    "LineReader",
    "Mapper",
    "MaxTokenBucketizer",
    "Multiplexer",
    "PinMemory",
    "Prefetcher",
    "Rows2Columnar",
    "SampleMultiplexer",
    "Sampler",
    "ShardingFilter",
    "ShardingRoundRobinDispatcher",
    "Shuffler",
    "StreamReader",
    "TarArchiveLoader",
    "UnBatcher",
    "WebDataset",
    "Zipper",
]


def __getattr__(name: str) -> Any:
    """Also the pipes that only some releases of torch have, such as `RoutedDecoder`."""
    return getattr(torch_pipes, name) if name in torch_pipes.__all__ else retired.module_getattr(__name__)(name)
