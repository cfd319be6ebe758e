"""Naming a value inside a WebDataset sample: `__key__`, a field such as `cls`, or a path such as `json.size.width`."""

from collections.abc import Mapping
from typing import Any

from shardflow.stages.decoders import decoder_for


def sample_value(sample: Mapping[str, Any], name: str) -> Any:
    """The value, decoded as `decode()` would unless it is an image or array. None if the sample lacks it."""
    field, path = name, list[str]()
    while field not in sample:  # a field's own name may hold dots
        field, dot, step = field.rpartition(".")
        if not dot:
            return None
        path.insert(0, step)
    value = sample[field]
    if (decoder := decoder_for(field, "pil", None, allow_pickle=False)) and (path or not decoder.heavy):
        try:
            value = decoder.decode(value)
        except Exception as error:
            place = f"field {field!r} of sample {sample['__key__']!r} in {sample['__url__']}"
            raise ValueError(f"cannot decode {place}: {error}") from error
    for step in path:
        value = value.get(step) if isinstance(value, Mapping) else None
    return value
