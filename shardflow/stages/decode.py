"""The `decode` stage."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import suppress
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from shardflow import threads
from shardflow.block import Block, Objects
from shardflow.errors import CorruptDataError
from shardflow.sources.webdataset.samples import Samples
from shardflow.stages.base import RecordStage
from shardflow.stages.decoders import Decoder, decoder_for

_IMAGE_KINDS = ("pil", "numpy", "torch")
_TASKS_A_THREAD = 2

_log = logging.getLogger(__name__)


class _Begun(NamedTuple):
    """A record that a thread is decoding."""

    task: Future[list[Any]]
    place: int


class Decode(RecordStage):
    """Decodes the fields of dict records by their extensions, as webdataset does.

    Images become RGB uint8: Pillow images, HWC arrays or CHW tensors. `size` resizes the shorter side and crops the
    centre. Fields of unknown types, values that are not bytes or open files, and pickles (unless `allow_pickle`) stay
    as they are. A field that cannot be decoded raises `CorruptDataError`; `on_error="skip"` drops its sample instead.
    """

    name = "decode"

    def __init__(
        self, image: str = "pil", size: int | None = None, *, allow_pickle: bool = False, on_error: str = "raise"
    ) -> None:
        if image not in _IMAGE_KINDS:
            raise ValueError(f"decode: image must be one of {_IMAGE_KINDS}, not {image!r}")
        if size is not None and (isinstance(size, bool) or not isinstance(size, int | np.integer) or size < 1):
            raise ValueError(f"decode: size must be the side of a square in pixels, such as 224, not {size!r}")
        if on_error not in ("raise", "skip"):
            raise ValueError(f"decode: on_error must be 'raise' or 'skip', not {on_error!r}")
        self.image = image
        self.size = None if size is None else int(size)
        self.allow_pickle = allow_pickle
        self.on_error = on_error
        self.one_to_one = on_error == "raise"

    def identity(self) -> str:
        extras = ", allow_pickle=True" * self.allow_pickle + ", on_error='skip'" * (self.on_error == "skip")
        return f"decode(image={self.image!r}, size={self.size}{extras})"

    def pays_to_send(self, block: Block) -> bool:
        """Whether a worker would save this process any time. Labels and JSON decode faster than they travel."""
        return not isinstance(block, Samples) or _is_heavy(self._decoders(block.fields))

    def begin(self, block: Block) -> Block | None:
        if isinstance(block, Samples) and _is_heavy(decoders := self._decoders(block.fields)):
            return Objects(self._in_threads(_with_copies(decoders, block), block.records(views=True)), block.positions)
        return None

    def apply(self, block: Block) -> Iterator[Block]:
        records = self._decode_by_field(block) if isinstance(block, Samples) else None
        if records is None:
            records = self._decode_by_record(block.records())
        decoded = Objects(records, block.positions)
        yield decoded if self.one_to_one else decoded.take(np.flatnonzero([item is not None for item in records]))

    def _decoders(self, fields: Iterable[Any]) -> dict[str, Decoder]:
        names = (field for field in fields if isinstance(field, str) and not field.startswith("__"))
        return {name: found for name in names if (found := decoder_for(name, self.image, self.size, self.allow_pickle))}

    def _decode_by_field(self, block: Samples) -> list[Any] | None:
        """The quick way for light fields. None if there are others, or if a sample is at fault and must be found."""
        decoders = self._decoders(block.fields)
        if not _is_heavy(decoders):
            with suppress(Exception):
                return block.records({field: each.quick or each.decode for field, each in decoders.items()})
        return None

    def _decode_by_record(self, records: list[Any]) -> list[Any]:
        if records and type(records[0]) is _Begun:
            return [task.result()[place] for task, place in records]
        for kind in set(map(type, records)):
            if not issubclass(kind, Mapping):
                raise TypeError(
                    f"decode needs dict records, such as {{'jpg': b'...'}}, and got a {kind.__name__}; "
                    "put it before batch, and before any map that takes samples apart"
                )
        decoders = self._decoders(set(chain.from_iterable(records)))
        if threads.thread_count() > 1 and len(records) > 1 and _is_heavy(decoders):
            return self._decode_by_record(self._in_threads(decoders, records))
        return self._decode_all(decoders, records)

    def _in_threads(self, decoders: Mapping[str, Decoder], records: list[Any]) -> list[_Begun]:
        step = len(records) // (_TASKS_A_THREAD * threads.thread_count()) + 1
        parts = [records[start : start + step] for start in range(0, len(records), step)]
        tasks = [threads.cpu_pool().submit(self._decode_all, decoders, part) for part in parts]
        return [_Begun(tasks[number // step], number % step) for number in range(len(records))]

    def _decode_all(self, decoders: Mapping[str, Decoder], records: list[Any]) -> list[Any]:
        return [self._decode_record(decoders, record) for record in records]

    def _decode_record(self, decoders: Mapping[str, Decoder], record: Mapping[Any, Any]) -> dict[Any, Any] | None:
        """None for a record that is skipped."""
        decoded = dict(record)  # the original may be the user's
        for field, value in record.items():
            if field not in decoders or (data := value if type(value) is bytes else _as_bytes(value)) is None:
                continue
            try:
                decoded[field] = decoders[field].decode(data)
            except ImportError, MemoryError:  # no fault of the data
                raise
            except Exception as cause:  # parsers raise every kind of error on bad bytes
                fault = f"cannot decode field {field!r} of {_describe(record)}: {cause}"
                if self.on_error == "raise":
                    remedy = "Repair it, leave the field out, or call decode(on_error='skip')"
                    raise CorruptDataError(f"decode: {fault}. {remedy}") from cause
                _log.warning("Skipping a sample: %s", fault)
                return None
        return decoded


def _with_copies(decoders: dict[str, Decoder], block: Samples) -> dict[str, Decoder]:
    """The decoders for views of the samples' bytes: each is copied by the thread that is about to read it."""
    return dict.fromkeys(block.fields, Decoder(bytes)) | decoders


def _is_heavy(decoders: Mapping[str, Decoder]) -> bool:
    return any(decoder.heavy for decoder in decoders.values())


def _as_bytes(value: Any) -> bytes | None:
    if hasattr(value, "read"):  # torchdata's pipes give open files
        value = value.read()
    return bytes(value) if isinstance(value, bytes | bytearray | memoryview) else None


def _describe(record: Mapping[Any, Any]) -> str:
    sample = f"sample {record['__key__']!r}" if "__key__" in record else "a record"
    return f"{sample} in {record['__url__']}" if "__url__" in record else sample
