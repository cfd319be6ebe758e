"""A torchdata 0.9 program, with `torchdata` replaced by `shardflow` in its imports."""

from shardflow.dataloader2 import DataLoader2, MultiProcessingReadingService
from shardflow.datapipes.iter import IterableWrapper

datapipe = IterableWrapper(range(10)).shuffle().sharding_filter().map(lambda n: 10 * n).batch(4)

loader = DataLoader2(datapipe, reading_service=MultiProcessingReadingService(num_workers=2))
loader.seed(7)
print(sorted(number for batch in loader for number in batch))
loader.shutdown()
