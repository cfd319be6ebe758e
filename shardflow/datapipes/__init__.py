"""torchdata 0.9's `datapipes`. As there, importing it adds the functional names to every `IterDataPipe`."""

from typing import Any

from torch.utils.data import DataChunk, IterDataPipe, functional_datapipe

from shardflow import compat, retired
from shardflow.datapipes import iter
from shardflow.registry import register

__all__ = ["DataChunk", "functional_datapipe", "iter"]
__getattr__ = retired.module_getattr(__name__)

for _name in "flatmap", "map_batches", "header", "cycle", "enumerate", "prefetch", "fullsync":
    register(_name)
for _name, _stage in compat.STAGES.items():
    IterDataPipe.functions.setdefault(_name, _stage)
IterDataPipe.functions["open_files"] = iter.FileOpener  # torch's streams cannot go from one stage's process to another


def _with_advice(pipe: IterDataPipe, name: str, look_up: Any = IterDataPipe.__getattr__) -> Any:
    if name not in IterDataPipe.functions:
        retired.refuse_stage(name)
    return look_up(pipe, name)


# Not in torch's registry, where the missing names would be taken from users who write their own.
IterDataPipe.__getattr__ = _with_advice  # type: ignore[method-assign]
