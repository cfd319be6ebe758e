"""Functions that change a loader's copy of its pipe."""

from abc import ABC, abstractmethod

from torch.utils.data import IterDataPipe

from shardflow import retired
from shardflow.opaque.foreign import Foreign

__all__ = ["Adapter", "Shuffle"]
__getattr__ = retired.module_getattr(__name__)


class Adapter(ABC):
    @abstractmethod
    def __call__(self, datapipe: IterDataPipe) -> IterDataPipe: ...


class Shuffle(Adapter):
    """Turn the chain's shuffles on or off. If it has none, True adds one at the end. None changes nothing."""

    def __init__(self, enable: bool | None = True) -> None:
        self.enable = enable

    def __call__(self, datapipe: IterDataPipe) -> IterDataPipe:
        shuffles = [pipe for pipe in Foreign(datapipe).pipes() if hasattr(type(pipe), "set_shuffle")]
        for pipe in shuffles if self.enable is not None else ():
            pipe.set_shuffle(self.enable)
        return datapipe.shuffle() if self.enable and not shuffles else datapipe
