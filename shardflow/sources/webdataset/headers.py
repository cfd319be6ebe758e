"""Finds the files in a buffer of a tar archive (V7, ustar, GNU or PAX), with NumPy and no work per header in Python.

Headers form a chain, since each one's size says where the next lies. Rather than follow it link by link, we parse
every 512-byte block that has a valid checksum, and then keep those that the chain reaches. The others belong to tars
stored inside this one.
"""

import re
from dataclasses import dataclass

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardflow.block import Indices
from shardflow.sources.webdataset import slots
from shardflow.sources.webdataset.chunk import BLOCK, CHECKSUM, PREFIX, Bytes, Chunk

type Names = NDArray[np.bytes_]

MAX_NAME_BYTES = 4096

_NAME, _SIZE = np.s_[0:100], np.s_[124:136]
_KIND, _MAGIC_END = 156, 262  # ustar's magic ends in NUL; GNU's ends in a space, and has no prefix field
_HUGE = 1 << 62
_SPARSE = "is a sparse file; pack the shard again without tar's --sparse"
_PAX_RECORD = re.compile(rb"(\d{1,9}) ([^=]+)=")


def _kinds(flags: bytes) -> NDArray[np.bool_]:
    return np.isin(np.arange(256), list(flags))


_IS_FILE = _kinds(b"\x0007S")
_IS_PAX = _kinds(b"xX")
_DESCRIBES_NEXT = _kinds(b"xXLK")
_HAS_NO_DATA = _kinds(b"123456")


@dataclass(frozen=True)
class Members:
    """The regular files that lie whole in `buffer`. Offsets count from its start."""

    buffer: Bytes
    names: Names
    starts: Indices
    """Where each file's first header begins, a long-name or PAX header included."""
    data_starts: Indices
    sizes: Indices
    checksums: Indices
    end: int
    """Where the last whole entry of any kind ends."""
    needs: int
    """The bytes from `end` that the next entry takes at least; 0 if the chain breaks off."""
    stop: int
    """Where the chain breaks off or leaves the buffer."""
    unsupported: tuple[int, str] | None
    """The offset of the first file that cannot be read, and the reason."""

    @property
    def ends(self) -> Indices:
        return self.data_starts + self.sizes + -self.sizes % BLOCK


def scan(chunk: Chunk) -> Members:
    """The files in `chunk`, which begins at a header."""
    buffer, candidates = chunk.data, chunk.candidates()
    valid, sizes, checksums = _valid_headers(chunk)
    offsets, kinds = candidates.rows[valid] * BLOCK, candidates.fronts[valid, _KIND]
    # An entry is a header and the long-name or PAX headers before it.
    is_last = ~_DESCRIBES_NEXT[kinds]
    overrides = _read_overrides(buffer, offsets, kinds, sizes)
    chain, stop = _follow_chain(offsets, kinds, sizes, overrides)

    lasts = chain[is_last[chain]]
    bounds = np.append(0, _next_offsets(offsets[lasts], kinds[lasts], sizes[lasts]))
    whole = int(np.searchsorted(bounds, len(buffer), "right")) - 1
    end = int(bounds[whole])
    entries = np.flatnonzero(_IS_FILE[kinds[lasts[:whole]]])
    files, starts = lasts[entries], bounds[entries]

    names = _header_names(chunk, valid[files])
    faults = dict.fromkeys(starts[kinds[files] == ord("S")].tolist(), _SPARSE)
    if overrides:
        names = _apply_overrides(names, starts, offsets[files], overrides, set(offsets[chain].tolist()), faults)
    needs = max(stop, len(buffer) + 1) - end if stop + BLOCK > len(buffer) else 0
    unsupported = min(faults.items(), default=None)
    data_starts = offsets[files] + BLOCK
    return Members(buffer, names, starts, data_starts, sizes[files], checksums[files], end, needs, stop, unsupported)


def _valid_headers(chunk: Chunk) -> tuple[Indices, Indices, Indices]:
    """Which candidates are well-formed headers, with the size field and the checksum of each."""
    rows, fronts, _, halves = chunk.candidates()
    checksums, sizes = fronts[:, CHECKSUM].T.copy(), _numbers(fronts[:, _SIZE].T.copy())
    stated = _numbers(checksums)
    # The checksum's own field counts as spaces.
    excess = len(checksums) * ord(" ") - checksums.sum(axis=0, dtype=np.int64) + halves[:, 0] + halves[:, 1] - stated
    if len(odd := np.flatnonzero(excess)):  # some old tars sum signed bytes
        excess[odd] -= 256 * ((chunk.blocks[rows[odd]] >= 128).sum(axis=1) - (checksums[:, odd] >= 128).sum(axis=0))
    valid = np.flatnonzero((excess == 0) & (stated >= 0) & (sizes >= 0))
    return valid, sizes[valid], stated[valid]


def _numbers(columns: Bytes) -> Indices:
    """Each field, whose bytes run down a column, as an octal or GNU base-256 number, or -1 if it is neither."""
    digits = columns - np.uint8(ord("0"))
    in_text = columns != 0
    for place in range(1, len(columns)):
        in_text[place] &= in_text[place - 1]
    is_digit = (digits < 8) & in_text
    digits *= is_digit
    values = np.zeros(columns.shape[1], np.int64)
    for digit, shift in zip(digits, is_digit * np.uint8(3), strict=True):
        values <<= shift
        values |= digit
    for row in np.flatnonzero((in_text & ~is_digit & (columns != ord(" "))).any(axis=0)):
        values[row] = min(int.from_bytes(columns[1:, row].tobytes()), _HUGE) if columns[0, row] == 0x80 else -1
    return values


def _next_offsets(offsets: Indices, kinds: Bytes, sizes: Indices) -> Indices:
    return offsets + BLOCK + np.where(_HAS_NO_DATA[kinds], 0, (sizes + BLOCK - 1) & -BLOCK)


def _follow_chain(
    offsets: Indices, kinds: Bytes, sizes: Indices, overrides: dict[int, dict[bytes, bytes]]
) -> tuple[Indices, int]:
    """The headers reached from offset 0, and the offset that the last one points to. Puts PAX sizes into `sizes`."""
    following = _next_offsets(offsets, kinds, sizes)
    ends_run = following != np.append(offsets[1:], -1)
    resized, entry_ends = {}, np.flatnonzero(ends_run | ~_DESCRIBES_NEXT[kinds])
    for offset, records in overrides.items():
        if records.get(b"size", b"").isdigit():
            pax = int(offsets.searchsorted(offset))
            target = int(entry_ends[entry_ends.searchsorted(pax)])
            if not _DESCRIBES_NEXT[kinds[target]]:
                resized[target] = pax, min(int(records[b"size"][:100]), _HUGE)
                ends_run[target] = True
    run_ends = np.flatnonzero(ends_run)
    reached = np.zeros(len(offsets), np.bool_)
    first = stop = 0
    while first < len(offsets) and offsets[first] == stop:
        last = int(run_ends[np.searchsorted(run_ends, first)])
        reached[first : last + 1] = True
        if last in resized and reached[resized[last][0]]:
            sizes[last] = resized[last][1]
            following[last] = _next_offsets(offsets[last], kinds[last], sizes[last])
        stop = int(following[last])
        first = int(np.searchsorted(offsets, stop))
    return np.flatnonzero(reached), stop


def _read_overrides(buffer: Bytes, offsets: Indices, kinds: Bytes, sizes: Indices) -> dict[int, dict[bytes, bytes]]:
    """By offset, the PAX records of the headers that change the next file's name or size. A GNU long name is a path."""
    starts = offsets + BLOCK
    # A body that runs over the next header is cut there, or tars nested on purpose would take quadratic time.
    sizes = np.minimum(sizes, np.append(offsets[1:], len(buffer)) - starts)
    overrides = {}
    if len(long := np.flatnonzero(kinds == ord("L"))):
        paths = slots.values(slots.over(buffer, starts[long], sizes[long])).to_pylist()
        overrides = {offset: {b"path": path} for offset, path in zip(offsets[long].tolist(), paths, strict=True)}
    if len(pax := np.flatnonzero(_IS_PAX[kinds])):
        bodies = slots.values(slots.over(buffer, starts[pax], sizes[pax]))
        # Most PAX headers hold only times.
        matters = pc.match_substring_regex(bodies, r" (path=|size=|GNU\.sparse\.)")
        where = offsets[pax][matters.to_numpy(zero_copy_only=False)].tolist()
        overrides.update(zip(where, map(_pax_records, bodies.filter(matters).to_pylist()), strict=True))
    return overrides


def _pax_records(body: bytes) -> dict[bytes, bytes]:
    """`b"13 path=a.txt\\n"` gives `{b"path": b"a.txt"}`."""
    records, start = {}, 0
    while (match := _PAX_RECORD.match(body, start)) and (end := start + int(match[1])) > match.end():
        records[match[2]] = body[match.end() : end - 1]
        start = end
    return records


def _apply_overrides(
    names: Names,
    starts: Indices,
    header_offsets: Indices,
    overrides: dict[int, dict[bytes, bytes]],
    reached: set[int],
    faults: dict[int, str],
) -> Names:
    """`names` with long names put in. Files that cannot be read are added to `faults`."""
    offsets = sorted(reached.intersection(overrides), reverse=True)  # of two names, the first holds
    texts, firsts, lasts = names.tolist(), starts.tolist(), header_offsets.tolist()
    for offset, file in zip(offsets, (np.searchsorted(starts, offsets, "right") - 1).tolist(), strict=True):
        if file < 0 or offset > lasts[file]:  # it describes a folder or a link
            continue
        records = overrides[offset]
        name = records.get(b"path", texts[file]).partition(b"\0")[0]
        if len(name) > MAX_NAME_BYTES:
            faults[firsts[file]] = f"has a name of {len(name):,} bytes, and the limit is {MAX_NAME_BYTES:,}"
        elif b"GNU.sparse.major" in records or b"GNU.sparse.size" in records:
            faults[firsts[file]] = _SPARSE
        texts[file] = name[:MAX_NAME_BYTES]
    return np.array(texts, np.bytes_)


def _header_names(chunk: Chunk, which: Indices) -> Names:
    rows, fronts, prefix_starts, _ = chunk.candidates()
    names = _texts(fronts.take(which, axis=0)[:, _NAME])
    if (prefixed := prefix_starts[which] != 0).any():
        prefixed &= chunk.blocks[rows[which], _MAGIC_END] != ord(" ")
        prefixes = np.strings.add(_texts(chunk.blocks[rows[which], PREFIX]), b"/")
        names = np.where(prefixed, np.strings.add(prefixes, names), names)
    return names


def _texts(fields: Bytes) -> Names:
    """Each row up to its first NUL."""
    width = max(1, len(fields.max(axis=0, initial=0).tobytes().rstrip(b"\0")))
    fields = np.ascontiguousarray(fields[:, :width])
    texts = fields.view(f"S{width}")[:, 0]
    if np.strings.str_len(texts).sum() != np.count_nonzero(fields):
        fields *= np.logical_and.accumulate(fields != 0, axis=1)
    return texts
