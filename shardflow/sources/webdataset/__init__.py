"""WebDataset shards: tar archives in which neighbouring files with one base name form a sample.

chunk, headers -> tar -> grouping -> shards -> streamed (no index)  -> files
a buffer         a file  samples    storage   indexed, layout
"""

from shardflow.sources.webdataset.files import WebDatasetFiles
from shardflow.sources.webdataset.names import split_name
from shardflow.sources.webdataset.tar import iterate_tar

__all__ = ["WebDatasetFiles", "iterate_tar", "split_name"]
