"""The loader, with torchdata 0.9's names for its settings."""

from shardflow import retired
from shardflow.dataloader2 import adapter
from shardflow.dataloader2.loader import DataLoader2
from shardflow.dataloader2.services import (
    DistributedReadingService,
    InProcessReadingService,
    MultiProcessingReadingService,
    ReadingServiceInterface,
    SequentialReadingService,
)

__all__ = [
    "DataLoader2",
    "DistributedReadingService",
    "InProcessReadingService",
    "MultiProcessingReadingService",
    "ReadingServiceInterface",
    "SequentialReadingService",
    "adapter",
]
__getattr__ = retired.module_getattr(__name__)
