"""Writers: each rank writes its records, and the folder changes only once all of them have."""

from shardflow.sinks.parquet import write_parquet
from shardflow.sinks.webdataset import write_webdataset

__all__ = ["write_parquet", "write_webdataset"]
