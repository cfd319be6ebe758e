"""Writing samples as WebDataset shards."""

import os
import tarfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from shardflow.block import Block
from shardflow.distributed.peers import Peers
from shardflow.sinks.encoders import encode
from shardflow.sinks.folder import DEFAULT_FILE_BYTES, OutputFolder, check_file_bytes
from shardflow.sources.index import IndexableFiles
from shardflow.sources.webdataset.headers import MAX_NAME_BYTES
from shardflow.sources.webdataset.names import split_names, to_bytes
from shardflow.sources.webdataset.tar import MAX_MEMBER_BYTES

_NOT_FIELDS = {"__key__", "__url__", "__local_path__"}
_END = bytes(2 * tarfile.BLOCKSIZE)
_BLANK_HEADER = tarfile.TarInfo("").tobuf(tarfile.USTAR_FORMAT)
_BLANK_CHECKSUM = int(_BLANK_HEADER[148:154], 8) - sum(_BLANK_HEADER[124:135])


def write_webdataset(
    blocks: Iterable[Block],
    url: str | os.PathLike[str],
    peers: Peers,
    *,
    max_file_bytes: int = DEFAULT_FILE_BYTES,
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    inputs: Iterable[IndexableFiles] = (),
) -> list[str]:
    """Collective. Writes this rank's samples into the folder `url`, and returns the URLs of its shards.

    A sample is a dict of `__key__` and fields. One that would not read back as itself is an error. A shard is larger
    than `max_file_bytes` only if its one sample is. `overwrite` refuses to remove the files of `inputs`.
    """
    max_file_bytes = check_file_bytes("write_webdataset", max_file_bytes)
    folder = OutputFolder("write_webdataset", url, ".tar", peers, storage_options, overwrite=overwrite, inputs=inputs)
    with folder:
        _write(folder, _packed(blocks), max_file_bytes)
        if not any(peers.gather(bool(folder.parts))) and peers.rank == 0:
            _write(folder, [b""], max_file_bytes)  # an empty data set must not look like a missing one
        return folder.commit()


def _write(folder: OutputFolder, samples: Iterable[bytes], max_file_bytes: int) -> None:
    with ExitStack() as stack:
        sink, room = None, 0
        for sample in samples:
            if not sink or len(sample) > room:
                stack.close()
                name, file = folder.create()
                sink, room = stack.enter_context(file), max_file_bytes - len(_END)
                stack.callback(sink.write, _END)
                folder.parts.append(name)
            sink.write(sample)
            room -= len(sample)


def _packed(blocks: Iterable[Block]) -> Iterator[bytes]:
    """Each sample as the tar entries of its files."""
    previous = None
    for block in blocks:
        samples = block.records()
        fields = [_fields_of(sample) for sample in samples]
        _check_names(
            [(sample["__key__"], field) for sample, names in zip(samples, fields, strict=True) for field in names]
        )
        for sample, names in zip(samples, fields, strict=True):
            key = sample["__key__"]
            if key == previous:
                raise ValueError(
                    f"write_webdataset: two samples in a row have the key {key!r}, and would read back as one. "
                    "Give each sample a key of its own."
                )
            previous = key
            parts = []
            for field in names:
                data = _encoded(key, field, sample[field])
                parts += [_header(f"{key}.{field}", len(data)), data, _END[: -len(data) % tarfile.BLOCKSIZE]]
            yield b"".join(parts)


def _fields_of(sample: Any) -> list[str]:
    if not isinstance(sample, Mapping) or not isinstance(sample.get("__key__"), str):
        raise TypeError(f"write_webdataset: a sample must be a dict whose '__key__' is text, not {sample!r:.120}")
    fields = [field for field in sample if field not in _NOT_FIELDS]
    if not fields:
        raise ValueError(f"write_webdataset: sample {sample['__key__']!r} has no fields, so a tar cannot hold it")
    for field in fields:
        if not isinstance(field, str) or not field or field != field.lower():
            raise ValueError(
                f"write_webdataset: sample {sample['__key__']!r} has the field {field!r}, "
                "but fields read back as lower-case text: rename it"
            )
    return fields


def _check_names(files: Sequence[tuple[str, str]]) -> None:
    """Puts each key and field to the reader's own rule."""
    names = [to_bytes(f"{key}.{field}") for key, field in files]
    sound = np.array([len(name) <= MAX_NAME_BYTES and b"\0" not in name for name in names], bool)
    if names and sound.all():
        kept, keys, _ = split_names(np.array(names))
        sound[:] = False
        sound[kept] = keys == np.array([to_bytes(key) for key, _ in files])[kept]
    if not sound.all():
        key, field = files[int(sound.argmin())]
        raise ValueError(
            f"write_webdataset: the key {key!r:.200} and the field {field!r:.200} would not read back as themselves. "
            "A key is not empty and has no dot after its last slash, a field has no slash, "
            f"and together they take at most {MAX_NAME_BYTES} bytes."
        )


def _encoded(key: str, field: str, value: Any) -> bytes:
    try:
        data = encode(field, value)
    except Exception as error:  # webdataset's encoders raise all kinds, assertions among them
        raise TypeError(
            f"write_webdataset: cannot encode the {type(value).__name__} in field {field!r} of sample {key!r}: "
            f"{error}. Turn it into bytes in a map."
        ) from error
    if len(data) > MAX_MEMBER_BYTES:
        raise ValueError(
            f"write_webdataset: field {field!r} of sample {key!r} has {len(data):,} bytes, "
            f"and read_webdataset's limit is {MAX_MEMBER_BYTES:,}: split it"
        )
    return data


def _header(name: str, size: int) -> bytes:
    if len(name) > tarfile.LENGTH_NAME or not name.isascii():
        info = tarfile.TarInfo(name)
        info.size = size
        return info.tobuf(tarfile.PAX_FORMAT, "utf-8")
    # The same bytes as tarfile's, in a tenth of the time.
    text, digits = name.encode(), b"%011o" % size
    checksum = b"%06o" % (_BLANK_CHECKSUM + sum(text) + sum(digits))
    blank = _BLANK_HEADER
    return b"".join([text, blank[len(text) : 124], digits, blank[135:148], checksum, blank[154:]])
