"""The distributed sample sort, for records (`sort_records`) and for tensors (`sample_sort`)."""

from shardflow.sort.options import SortOptions
from shardflow.sort.records import sort_records
from shardflow.sort.result import Sorted
from shardflow.sort.tensors import sample_sort

__all__ = ["SortOptions", "Sorted", "sample_sort", "sort_records"]
