"""torchdata 0.9's pipes. `shardflow.datapipes` exports them, and offers their functional names on torch's pipes."""

from collections.abc import Callable
from typing import Any

from shardflow.compat import archives, batching, files, pinning, planned, text

STAGES: dict[str, Callable[..., Any]] = {
    "bucketbatch": batching.BucketBatcher,
    "decompress": archives.Decompressor,
    "list_files_by_fsspec": files.FSSpecFileLister,
    "load_from_tar": archives.TarArchiveLoader,
    "max_token_bucketize": batching.MaxTokenBucketizer,
    "open_files": files.FileOpener,
    "open_files_by_fsspec": files.FSSpecFileOpener,
    "parse_csv": text.CSVParser,
    "parse_csv_as_dict": text.CSVDictParser,
    "parse_json_files": text.JsonParser,
    "pin_memory": pinning.PinMemory,
    "readlines": text.LineReader,
    "rows2columnar": batching.Rows2Columnar,
    "set_length": planned.LengthSetter,
    "sharding_round_robin_dispatch": planned.ShardingRoundRobinDispatcher,
    "webdataset": archives.WebDataset,
}
"""The functional names that `Pipe` does not define itself."""
