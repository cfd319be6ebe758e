"""A sample's values as the bytes of its files, by extension, as webdataset's writer encodes them."""

import gzip
import io
import json
import operator
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch

_PICKLED = {"pyd", "pickle", "pkl", "pth", "pt"}
_INTEGERS = ["cls", "cls2", "class", "count", "index", "inx", "id"]
_HAVE_NULL = {"json", "jsn", "mp", "msgpack", "msg", "cbor"}


def encode(field: str, value: Any) -> bytes:
    """Bytes are the file as it is, also in a `.gz` field, so that samples can be copied. Text is UTF-8."""
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if field.endswith(".gz"):
        return gzip.compress(encode(field.removesuffix(".gz"), value), mtime=0)
    if isinstance(value, str):
        return value.encode()
    extension = field.rpartition(".")[2]
    if extension in _PICKLED:
        raise TypeError("nothing is pickled unasked")
    if extension not in _encoders() or (value is None and extension not in _HAVE_NULL):
        raise TypeError(f"the extension {extension!r} has no encoder for it")
    return bytes(_encoders()[extension](value.numpy(force=True) if isinstance(value, torch.Tensor) else value))


@cache
def _encoders() -> dict[str, Callable[[Any], Any]]:
    from webdataset.writer import default_handlers  # slow to import, and copying bytes has no need of it

    # Where webdataset's would pickle, or write a repr that does not read back.
    return {
        **default_handlers,
        **dict.fromkeys(_INTEGERS, lambda value: b"%d" % operator.index(value)),
        **dict.fromkeys(["json", "jsn"], lambda value: json.dumps(value, default=_to_builtin).encode()),
        "npy": lambda value: _saved(np.save, np.asarray(value)),
        "npz": lambda value: _saved(np.savez_compressed, **value),
    }


def _to_builtin(value: Any) -> Any:
    if not isinstance(value, np.ndarray | np.generic | torch.Tensor):
        raise TypeError(f"JSON cannot hold a {type(value).__name__}")
    return value.tolist()


def _saved(save: Callable[..., None], /, *arrays: Any, **named: Any) -> bytes:
    stream = io.BytesIO()
    save(stream, *arrays, **named, allow_pickle=False)
    return stream.getvalue()
