"""Batches of records as tensors, arrays or Arrow batches."""

from shardflow.stages.collate.stage import Collate

__all__ = ["Collate"]
