"""Parquet files as a source whose units are row groups."""

from shardflow.sources.parquet.files import ParquetFiles
from shardflow.sources.parquet.filters import Filters

__all__ = ["Filters", "ParquetFiles"]
