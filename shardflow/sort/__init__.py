"""The distributed sample sort, for records (`sort_records`) and for tensors (`sample_sort`)."""

from shardflow.sort.options import SortOptions
from shardflow.sort.records import sort_records
from shardflow.sort.result import Sorted

__all__ = ["SortOptions", "Sorted", "sort_records"]
