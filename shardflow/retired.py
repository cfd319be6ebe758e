"""The torchdata 0.9 names that shardflow does not have, and what to use instead of each."""

import sys
from collections.abc import Callable
from typing import Any, NoReturn

_FILES = "FSSpecFileLister, list_files_by_fsspec() and open_files_by_fsspec(), which take any fsspec URL"
_SINKS = "write_parquet() or write_webdataset(), or map() with a function that writes"
_CACHE = "read_parquet(cache=folder) or read_webdataset(cache=folder), or an fsspec 'filecache::' URL"
_SEQUENCE = "IterableWrapper(a sequence), or torch.utils.data.datapipes.map for indexed pipes"
_STATE = "DataLoader2.state_dict() and load_state_dict(), which hold the position with any reading service"
_LOADER = "the names in shardflow.dataloader2 itself"
_PIPES = "the names in shardflow.datapipes.iter itself"

_INSTEAD = {
    "AISFileLister AISFileLoader IoPathFileLister IoPathFileOpener S3FileLister S3FileLoader HttpReader OnlineReader"
    " GDriveReader list_files_by_ais load_files_by_ais list_files_by_iopath open_files_by_iopath list_files_by_s3"
    " load_files_by_s3 read_from_http read_from_remote read_from_gdrive": _FILES,
    "FSSpecSaver IoPathSaver Saver save_by_fsspec save_by_iopath save_to_disk": _SINKS,
    "OnDiskCacheHolder EndOnDiskCacheHolder CacheTimeout on_disk_cache end_caching memory_cell": _CACHE,
    "InMemoryCacheHolder in_memory_cache": "IterableWrapper(list(pipe))",
    "HuggingFaceHubReader": "read_parquet('hf://datasets/...')",
    "DataFrameMaker ParquetDataFrameLoader dataframe load_parquet_as_df": "read_parquet() and collate(format='arrow')",
    "BatchAsyncMapper ThreadPoolMapper async_map_batches threadpool_map": "map() or map_batches() with num_workers",
    "Bz2FileLoader XzFileLoader Extractor load_from_bz2 load_from_xz extract": "decompress()",
    "ZipArchiveLoader load_from_zip": "decompress(), then flatmap() over each ZipFile's members",
    "RarArchiveLoader load_from_rar": "flatmap() with the rarfile library",
    "TFRecordLoader load_from_tfrecord": "flatmap() with a TFRecord reader",
    "RoutedDecoder routed_decode": "webdataset() and decode(), or map(); torch has removed it",
    "Dropper Slicer Flattener drop slice flatten": "map() with a function that picks the fields",
    "HashChecker check_hash": "map() with hashlib.file_digest",
    "InBatchShuffler in_batch_shuffle": "shuffle() before batch()",
    "IndexAdder add_index": "enumerate()",
    "IterKeyZipper MapKeyZipper zip_with_iter zip_with_map": "map() with a look-up in a dict",
    "MultiplexerLongest mux_longest": "SampleMultiplexer or shardflow.mix()",
    "ZipperLongest zip_longest": "zip(), or itertools.zip_longest in an IterDataPipe of your own",
    "ParagraphAggregator lines_to_paragraphs": "flatmap() with a function that splits each file",
    "RandomSplitter random_split": "filter() on a hash of each record's key, or separate lists of files",
    "Repeater repeat": "flatmap(lambda record: [record] * times), or cycle()",
    "RoundRobinDemultiplexer round_robin_demux": "enumerate() and demux()",
    "UnZipper unzip": "fork() and a map() on each branch",
    "ShardExpander shard_expand": "flatmap(braceexpand.braceexpand); read_webdataset() expands braces itself",
    "ShuffledFlatMapper shuffled_flatmap": "flatmap() and shuffle()",
    "MapToIterConverter to_map_datapipe to_iter_datapipe datapipes.map": _SEQUENCE,
    "datapipes.utils": "torch.utils.data.datapipes.utils.common.StreamWrapper, and pipe.explain() for to_graph",
    "iter.load iter.transform iter.util": _PIPES,
    "CheckpointableReadingServiceInterface": _STATE,
    "DataLoader2Iterator PauseIteration dataloader2.error": "iter(loader), whose limit() ends in a StopIteration",
    "PrototypeMultiProcessingReadingService": "MultiProcessingReadingService",
    "ShuffleSpec dataloader2.shuffle_spec": "shardflow.dataloader2.adapter.Shuffle",
    "dataloader2.dataloader2 dataloader2.reading_service dataloader2.communication": _LOADER,
    "dataloader2.graph dataloader2.linter": "pipe.explain(), or torch.utils.data.graph and graph_settings",
    "dataloader2.random dataloader2.utils": "SeedGenerator and WorkerInfo in shardflow.dataloader2.services",
}
_ADVICE = {
    name: f"torchdata 0.9's {name} is not in shardflow; use {instead}"
    for names, instead in _INSTEAD.items()
    for name in names.split()
}


def refuse_stage(name: str) -> None:
    """Raise an AttributeError with advice if `name` was a method of 0.9's pipes."""
    if name in _ADVICE:
        raise AttributeError(_ADVICE[name]) from None


def module_getattr(module: str) -> Callable[[str], NoReturn]:
    """A `__getattr__` for `module`. It raises ImportError, since `from … import` hides an AttributeError's text."""

    def refuse(name: str) -> NoReturn:
        advice = _ADVICE.get(name if name[:1].isupper() else f"{module.rpartition('.')[2]}.{name}")
        raise ImportError(advice) if advice else AttributeError(f"module {module!r} has no attribute {name!r}")

    return refuse


class _Submodules:
    """Last among the import system's finders, so it is asked only for modules that do not exist."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> None:
        if name.startswith("shardflow.") and (advice := _ADVICE.get(".".join(name.split(".")[-2:]))):
            raise ModuleNotFoundError(advice, name=name)


sys.meta_path.append(_Submodules)
