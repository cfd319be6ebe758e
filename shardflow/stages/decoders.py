"""Which function decodes a WebDataset field, by its extension."""

import gzip
import io
import json
import pickle
import zipfile
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch

from shardflow.stages import images

MAX_UNPACKED_BYTES = 1 << 30

_parse_strict_json = msgspec.json.Decoder().decode


class Decoder(NamedTuple):
    decode: Callable[[bytes], Any]
    heavy: bool = False
    """It takes long with the GIL released, and its result may be far larger than its input."""
    quick: Callable[[bytes], Any] | None = None
    """It gives the same result sooner, but may refuse what `decode` accepts."""


def decoder_for(field: str, image: str, size: int | None, allow_pickle: bool) -> Decoder | None:
    """None for a field that stays as it is."""
    stem, _, extension = field.lower().rpartition(".")
    if extension == "gz":
        inner = decoder_for(stem, image, size, allow_pickle) or Decoder(bytes)
        return Decoder(lambda data: inner.decode(_gunzip(data)), heavy=True)
    if extension in images.EXTENSIONS:
        return Decoder(partial(images.decode_image, kind=image, size=size), heavy=True)
    if allow_pickle and extension in _PICKLES:
        return _PICKLES[extension]
    return _PLAIN.get(extension)


def _json(data: bytes) -> Any:
    try:
        return _parse_strict_json(data)
    except ValueError:  # Python writes NaN and lone surrogates, which only its own, slower parser reads
        return json.loads(data)


def _gunzip(data: bytes) -> bytes:
    pieces, total = [], 0
    with gzip.open(io.BytesIO(data)) as stream:
        while piece := stream.read(1 << 18):
            pieces.append(piece)
            _check_unpacked(total := total + len(piece))
    return b"".join(pieces)


def _npy(data: bytes) -> np.ndarray:
    return np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)


def _npz(data: bytes) -> dict[str, np.ndarray]:
    _check_unpacked(sum(entry.file_size for entry in zipfile.ZipFile(io.BytesIO(data)).infolist()))
    return dict(np.load(io.BytesIO(data), allow_pickle=False))


def _check_unpacked(size: int) -> None:
    if size > MAX_UNPACKED_BYTES:
        raise ValueError(f"it unpacks to more than the limit of {MAX_UNPACKED_BYTES:,} bytes")


def _torch(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=False)


def _by_webdataset(extension: str, data: bytes) -> Any:
    from webdataset.autodecode import decoders  # slow to import, and rarely needed

    return decoders[extension](data)


def _table(decoders: dict[str, Decoder]) -> dict[str, Decoder]:
    return {extension: decoder for extensions, decoder in decoders.items() for extension in extensions.split()}


_PLAIN = _table(
    {
        "txt text transcript": Decoder(bytes.decode),
        "cls cls2 index inx id": Decoder(int),
        "json jsn": Decoder(_json, quick=_parse_strict_json),
        "mp msg": Decoder(msgspec.msgpack.decode),
        "npy": Decoder(_npy),
        "npz": Decoder(_npz, heavy=True),
        "ten tb": Decoder(partial(_by_webdataset, "ten")),
        "cbor": Decoder(partial(_by_webdataset, "cbor")),
    }
)
_PICKLES = _table({"pkl pickle pyd": Decoder(pickle.loads), "pth": Decoder(_torch)})
