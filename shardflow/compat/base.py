"""The two kinds of 0.9 pipe: another name for stages of ours, and a step on open files, which cannot be planned."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import IterDataPipe

from shardflow.pipe import Pipe
from shardflow.readers import IterableWrapper


class Alias(Pipe):
    """The class form of the chain that it is given."""

    def __init__(self, chain: Pipe) -> None:
        super().__init__(chain.op, *chain.inputs)


class _Unwrapped:
    # Inherited, so that torch does not wrap it: that is slow, and puts the constructor's arguments in error text.
    def __iter__(self: Any) -> Iterator[Any]:
        return self.records()


class FileStep(_Unwrapped, IterDataPipe):
    """An opaque part: it runs in the workers if a `sharding_filter` comes before it."""

    def __init__(self, source_datapipe: Iterable[Any]) -> None:
        is_pipe = isinstance(source_datapipe, IterDataPipe)
        self.source_datapipe: Any = source_datapipe if is_pipe else IterableWrapper(source_datapipe, deepcopy=False)

    def records(self) -> Iterator[Any]:
        raise NotImplementedError

    def streams(self) -> Iterator[tuple[Any, Any]]:
        """The source's `(path, stream)` pairs."""
        for pair in self.source_datapipe:
            if not (isinstance(pair, tuple | list) and len(pair) == 2 and not isinstance(pair[1], str | bytes)):
                raise TypeError(
                    f"{type(self).__name__} takes (path, open file) pairs, not this {type(pair).__name__};"
                    " put open_files() or open_files_by_fsspec() before it"
                )
            yield pair[0], pair[1]
