"""From the files of a shard to its samples."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardflow.block import Batches, Columns, Indices, offsets_of
from shardflow.errors import CorruptDataError
from shardflow.sources.webdataset import slots
from shardflow.sources.webdataset.headers import Members
from shardflow.sources.webdataset.names import split_names, to_bytes, to_text
from shardflow.sources.webdataset.samples import Samples

_RESERVED = (b"__key__", b"__url__")


def sample_files(members: Members, offset: int) -> pa.Table:
    """A row for each file that belongs to a sample. `start` and `end` are those of its entry in the shard."""
    kept, keys, suffixes = split_names(members.names)
    encoded = pa.array(suffixes, pa.large_binary()).dictionary_encode()
    lowered = [to_bytes(to_text(suffix).lower()) for suffix in encoded.dictionary.to_pylist()]
    return pa.table(
        {
            "key": pa.array(keys, pa.large_binary()),
            "field": pa.array(lowered, pa.large_binary()).dictionary_encode().take(encoded.indices),
            "start": members.starts[kept] + offset,
            "end": members.ends[kept] + offset,
            "checksum": members.checksums[kept],
            "data": slots.over(members.buffer, members.data_starts[kept], members.sizes[kept]),
        }
    )


def is_wanted(files: pa.Table, fields: Collection[str]) -> NDArray[np.bool_]:
    """Whether each row's `field` is one of `fields`."""
    return np.array(pc.is_in(files["field"], pa.array(map(to_bytes, fields), pa.large_binary())))


@dataclass(frozen=True)
class Groups:
    """Sample i is the rows of `files` (see `sample_files`) from `offsets[i]` up to `offsets[i + 1]`."""

    files: pa.Table
    offsets: Indices

    @property
    def starts(self) -> Indices:
        return np.asarray(self.files["start"].to_numpy()[self.offsets[:-1]])

    @cached_property
    def keys(self) -> pa.ChunkedArray:
        return self.files["key"].take(self.offsets[:-1])

    def slice(self, start: int, stop: int) -> Groups:
        offsets = self.offsets[start : stop + 1]
        return Groups(self.files[offsets[0] : offsets[-1]], offsets - offsets[0])

    def samples(self, urls: Sequence[tuple[str, int]], positions: Indices, fields: Collection[str] | None) -> Samples:
        """`urls` are the shards that the samples come from, each with its count of them."""
        files, offsets = self.files.select(["field", "data"]), self.offsets
        if fields is not None:
            wanted = is_wanted(files, fields)
            files, offsets = files.filter(wanted), offsets_of(wanted.view(np.int8))[offsets]
        names = pa.array([to_bytes(url) for url, _ in urls], pa.large_binary()).dictionary_encode()
        shards = np.repeat(np.arange(len(urls)), [count for _, count in urls])
        heads = pa.table({"__key__": self.keys, "__url__": names.take(shards)})
        return Samples(Columns(heads), Batches(Columns(files), offsets), positions)


class Grouper:
    """Gathers neighbouring files with one key into samples, in one pass over one shard."""

    def __init__(self, url: str, on_bad_sample: Callable[[CorruptDataError], None]) -> None:
        self._url = url
        self._on_bad_sample = on_bad_sample
        self._field_numbers = {name: number for number, name in enumerate(_RESERVED)}
        self._seen: dict[bytes, int] = {}
        self._rising: list[tuple[pa.ChunkedArray, Indices]] = []
        self._unfinished: pa.Table | None = None

    def add(self, files: pa.Table, is_last: bool) -> Iterator[Groups]:
        """The samples that these files complete. One waits until `is_last`, since later files may belong to it."""
        if self._unfinished is not None:
            # Without the test, a long run of files that belong to no sample would pile up empty chunks.
            files = pa.concat_tables([self._unfinished, files]) if len(files) else self._unfinished
        if not len(files):
            return
        keys = files["key"]
        offsets = np.append(0, np.flatnonzero(pc.not_equal(keys[1:], keys[:-1]).to_numpy()) + 1)
        if is_last:
            offsets = np.append(offsets, len(files))
        self._unfinished = files[offsets[-1] :]
        if len(offsets) > 1:
            yield from self._checked(Groups(files[: offsets[-1]], offsets))

    def _checked(self, groups: Groups) -> Iterator[Groups]:
        encoded = groups.files["field"].combine_chunks()
        known = self._field_numbers
        numbers = np.array([known.setdefault(name, len(known)) for name in encoded.dictionary.to_pylist()])
        numbers = numbers[encoded.indices.to_numpy()]
        self._refuse_scattered(groups.keys, np.bitwise_or.reduceat(1 << numbers % 63, groups.offsets[:-1]))

        count = len(groups.offsets) - 1
        owners = np.repeat(np.arange(count), np.diff(groups.offsets))
        pairs = owners * len(known) + numbers
        order = np.argsort(pairs, kind="stable")
        repeats = np.append(order[1:][np.diff(pairs[order]) == 0], np.flatnonzero(numbers < len(_RESERVED)))
        first = 0
        for sample, row in sorted(dict(zip(owners[repeats].tolist(), repeats.tolist(), strict=True)).items()):
            if first < sample:
                yield groups.slice(first, sample)
            first = sample + 1
            key, field, start = (groups.files[name][row].as_py() for name in ("key", "field", "start"))
            message = f"sample {to_text(key)!r} has field {to_text(field)!r} twice, at offset {start}"
            self._on_bad_sample(CorruptDataError(f"{self._url} is corrupt: {message}"))
        if first < count:
            yield groups.slice(first, count)

    def _refuse_scattered(self, keys: pa.ChunkedArray, field_sets: Indices) -> None:
        """A key that comes back with none of the fields that it had is one sample in pieces. With some of them, it is
        another sample of the same name. `field_sets` are bit masks."""
        seen, rising = self._seen, self._rising
        rises = not seen and (not rising or rising[-1][0][-1].as_py() < keys[0].as_py())
        rising.append((keys, field_sets))
        if rises and pc.all(pc.less(keys[:-1], keys[1:]), min_count=0).as_py():
            return  # as in most shards, where no key can then have come back
        pairs = [zip(keys.to_numpy().tolist(), sets.tolist(), strict=True) for keys, sets in rising]
        rising.clear()
        for key, fields in chain.from_iterable(pairs):
            if not seen.setdefault(key, fields) & fields:
                # No CorruptDataError: skipping would deliver the first pieces as if they were samples.
                raise ValueError(
                    f"{self._url}: the files of sample {to_text(key)!r} are not next to each other. "
                    "Pack the shard in order of names, as `tar --sort=name` does"
                )
