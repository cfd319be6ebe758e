"""The `decode` stage."""

import logging
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from shardflow import threads
from shardflow.block import Block, Objects, concat
from shardflow.errors import CorruptDataError
from shardflow.stages.base import RecordStage
from shardflow.stages.decoders import decoder_for

_IMAGE_KINDS = ("pil", "numpy", "torch")
_TASK_RECORDS = 4
_BLOCK_BYTES = 8 << 20

_log = logging.getLogger(__name__)


class _Recipe(NamedTuple):
    """What to do with a record that has certain fields."""

    steps: tuple[tuple[str, Callable[[bytes], Any]], ...]
    heavy: bool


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

    def apply(self, block: Block) -> Iterator[Block]:
        records = Objects(block.records(), block.positions)
        recipes = self._recipes(records.items)
        if any(recipe.heavy for recipe in recipes.values()):
            starts = range(0, len(records), _TASK_RECORDS)
            tasks = (records.slice(start, min(start + _TASK_RECORDS, len(records))) for start in starts)
            run: Any = threads.map_ahead if threads.thread_count() > 1 else map
            results = run(lambda task: self._decode(task, recipes), tasks)
        else:
            results = [self._decode(records, recipes)]
        held: list[Block] = []
        held_bytes = 0
        for decoded, error in results:
            held.append(decoded)
            held_bytes += decoded.nbytes
            if error or held_bytes >= _BLOCK_BYTES:
                yield concat(held)
                held, held_bytes = [], 0
            if error:
                raise error
        if held:
            yield concat(held)

    def _recipes(self, records: list[Any]) -> dict[tuple[Any, ...], _Recipe]:
        for kind in set(map(type, records)):
            if not issubclass(kind, Mapping):
                raise TypeError(
                    f"decode needs dict records, such as {{'jpg': b'...'}}, and got a {kind.__name__}; "
                    "put it before batch, and before any map that takes samples apart"
                )
        layouts = set(map(tuple, records))
        return {fields: _recipe(fields, self.image, self.size, self.allow_pickle) for fields in layouts}

    def _decode(self, block: Objects, recipes: dict[tuple[Any, ...], _Recipe]) -> tuple[Block, Exception | None]:
        """The records up to the first error, and that error."""
        records = list(map(dict, block.items))  # the originals may be the user's
        bad = []
        for number, record in enumerate(records):
            for field, decode in recipes[tuple(record)].steps:
                data = record[field]
                if type(data) is not bytes and (data := _as_bytes(data)) is None:
                    continue
                try:
                    record[field] = decode(data)
                except (ImportError, MemoryError):  # no fault of the data
                    raise
                except Exception as cause:  # parsers raise every kind of error on bad bytes
                    error = _describe(record, field, cause)
                    if self.on_error == "raise":
                        return Objects(records, block.positions).slice(0, number), error
                    _log.warning("Skipping a sample: %s", error)
                    bad.append(number)
                    break
        decoded = Objects(records, block.positions)
        return decoded.take(np.delete(np.arange(len(records)), bad)) if bad else decoded, None


@lru_cache(maxsize=256)
def _recipe(fields: tuple[Any, ...], image: str, size: int | None, allow_pickle: bool) -> _Recipe:
    names = [field for field in fields if isinstance(field, str) and not field.startswith("__")]
    decoders = {name: decoder for name in names if (decoder := decoder_for(name, image, size, allow_pickle))}
    steps = tuple((name, decoder.decode) for name, decoder in decoders.items())
    return _Recipe(steps, any(decoder.heavy for decoder in decoders.values()))


def _as_bytes(value: Any) -> bytes | None:
    if hasattr(value, "read"):  # torchdata's pipes give open files
        value = value.read()
    return bytes(value) if isinstance(value, bytes | bytearray | memoryview) else None


def _describe(record: dict[str, Any], field: str, cause: Exception) -> CorruptDataError:
    sample = f"sample {record['__key__']!r}" if "__key__" in record else "a record"
    shard = f" in {record['__url__']}" if "__url__" in record else ""
    error = CorruptDataError(
        f"decode: cannot decode field {field!r} of {sample}{shard}: {cause}. "
        "Repair it, leave the field out, or pass on_error='skip'"
    )
    error.__cause__ = cause
    return error
