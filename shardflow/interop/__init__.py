"""A chain as the kind of object that another loader can checkpoint."""

from shardflow.interop.dataset import PipeDataset
from shardflow.interop.node import PipeNode

__all__ = ["PipeDataset", "PipeNode"]
