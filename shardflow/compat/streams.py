"""Open files that can pass through any stage."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, Self

from torch.utils.data.datapipes.utils.common import StreamWrapper

from shardflow.storage import redact


class LazyStream(StreamWrapper):
    """It calls `opener` at first use, so a shuffle can hold thousands, and another process opens it for itself."""

    child_counter, parent_stream, close_on_last_child, closed = 0, None, False, False

    def __init__(self, name: str, opener: Callable[[], Any], position: int = 0, nbytes: int = 0) -> None:
        self.name, self._opener, self._position = name, opener, position
        self.nbytes = nbytes  # what it holds in memory, by which blocks and read-ahead are sized

    @cached_property
    def file_obj(self) -> Any:
        if self.closed:
            raise ValueError(f"{self!r} is closed")
        file = self._opener()
        if self._position:
            file.seek(self._position)
        return file

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "file_obj":
            raise AttributeError(name)
        return getattr(self.file_obj, name)

    def read(self, *args: Any) -> Any:
        return self.file_obj.read(*args)

    def close(self) -> None:
        self.closed = True
        if file := vars(self).pop("file_obj", None):
            file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        position = self.file_obj.tell() if "file_obj" in vars(self) else self._position
        return type(self), (self.name, self._opener, position, self.nbytes)

    def __repr__(self) -> str:
        return f"StreamWrapper<{redact(str(self.name))}>"


def unwrapped(stream: Any) -> Any:
    """The file itself, which is much faster to read by lines. It stays open only while `stream` is held."""
    while isinstance(stream, StreamWrapper):
        stream = stream.file_obj
    return stream
