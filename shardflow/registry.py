"""Stages by name: ours on torch's pipes, and those of the layers above `Pipe` as its methods."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from torch.utils.data import IterDataPipe

from shardflow.pipe import Pipe, adopted, as_pipe


def offer(name: str, make: Callable[..., Any]) -> None:
    """Give every `Pipe` the method `make(pipe, ...)`, for classes that are built on `Pipe`."""
    method = wraps(make, ("__doc__",), ())(lambda self, *args, **kwargs: adopted(make(self, *args, **kwargs)))
    setattr(Pipe, name, method)


def register(name: str) -> None:
    """Offer one of `Pipe`'s methods on torch's own pipes too."""
    method = getattr(Pipe, name)
    stage = wraps(method, ("__doc__",))(lambda datapipe, *args, **kwargs: method(as_pipe(datapipe), *args, **kwargs))
    IterDataPipe.functions.setdefault(name, stage)
