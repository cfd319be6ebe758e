"""Parquet files laid end to end as row groups."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain, groupby, islice

import numpy as np

from shardflow.block import Block, offsets_of
from shardflow.errors import CorruptDataError
from shardflow.meter import Meter
from shardflow.sources.base import FileSource, ReadOptions
from shardflow.sources.parquet.catalog import Entry
from shardflow.sources.parquet.footers import Footer, Footers
from shardflow.sources.parquet.reading import Reading, Visit
from shardflow.sources.parquet.selection import Selection
from shardflow.storage import Storage

_FIRST_LOOKAHEAD = 16
_MAX_LOOKAHEAD = 128
_LOOKAHEAD_FOOTER_BYTES = 8 << 20


class ParquetSource(FileSource):
    """A corrupt file that is to be skipped takes one position, so that exactly one rank counts it."""

    def __init__(
        self,
        storage: Storage,
        footers: Footers,
        entries: Sequence[Entry],
        selection: Selection,
        meter: Meter,
        *,
        fingerprint: Sequence[tuple[str, str]],
        revision: str,
        skip: bool,
        prune: bool,
    ) -> None:
        """With `prune` the row groups that the filter rules out get no positions; else reading passes over them."""
        self._storage, self._footers, self._entries, self._selection = storage, footers, entries, selection
        self._skip, self._pruned = skip, prune
        self.fingerprint, self.revision = fingerprint, revision
        self.schema = selection.wanted
        self.exact = not skip and not selection.filter
        possible = self._possible_groups(meter) if prune and selection.filter else {}
        units = [
            (number, group, rows)
            for number, entry in enumerate(entries)
            for group, rows in enumerate(entry.summary.group_rows if entry.summary else [1])
            if rows and (number not in possible or group in possible[number])
        ]
        self.files, self._groups, rows = np.array(units, np.int64).reshape(-1, 3).T
        self.bounds = offsets_of(rows)
        self.record_bytes = self._estimate_record_bytes(meter)

    def _possible_groups(self, meter: Meter) -> dict[int, Collection[int]]:
        numbers = ((number, None) for number, entry in enumerate(self._entries) if entry.summary)
        return {
            number: self._selection.possible_groups(self._entries[number], footer)
            for number, _, footer in self._with_footers(numbers, meter)
            if footer
        }

    def _estimate_record_bytes(self, meter: Meter) -> int:
        """All the files' unpacked bytes a row, scaled by what the chosen columns of one row group decode to."""
        units = zip(self.files, self._groups, strict=True)
        sample = ((int(number), int(group)) for number, group in units if self._entries[number].summary)
        for number, group, footer in self._with_footers(islice(sample, 1), meter):
            assert footer
            summaries = [entry.summary for entry in self._entries if entry.summary]
            unpacked = sum(each.unpacked_bytes for each in summaries) / sum(sum(each.group_rows) for each in summaries)
            columns = self._selection.chunks(self._entries[number].file, footer, group)
            if isinstance(columns, CorruptDataError):
                return max(1, round(unpacked))
            decoded, whole = sum(chunk.decoded_bytes for chunk in chain(*columns)), footer.metadata.row_group(group)
            if whole.total_byte_size <= 0:  # not every writer fills it in
                return max(1, decoded // whole.num_rows)
            return max(1, round(decoded * unpacked / whole.total_byte_size))
        return 1

    def read(self, spans: Iterable[range], options: ReadOptions) -> Iterator[Block]:
        # Which rows a corrupt page costs must not depend on what the caller looks at.
        selection = self._selection if self._skip else self._selection.narrowed(options.columns)
        return Reading(self._storage, selection, options, self._skip).blocks(self._visits(spans, selection, options))

    def _visits(self, spans: Iterable[range], selection: Selection, options: ReadOptions) -> Iterator[Visit]:
        meter, lookahead = options.meter, _FIRST_LOOKAHEAD if options.ramp else _MAX_LOOKAHEAD
        by_unit = groupby(spans, lambda span: int(self.bounds.searchsorted(span.start, "right")) - 1)
        numbered = ((int(self.files[unit]), (unit, list(same))) for unit, same in by_unit)
        possible: dict[int, Collection[int]] = {}
        for number, (unit, same), footer in self._with_footers(numbered, meter, lookahead):
            entry, group = self._entries[number], int(self._groups[unit])
            if footer and selection.filter and not self._pruned:
                if number not in possible:
                    possible[number] = selection.possible_groups(entry, footer)
                if group not in possible[number]:
                    continue
            columns = selection.chunks(entry.file, footer, group) if footer else None
            if footer and isinstance(columns, list):
                yield Visit(entry, footer, group, int(self.bounds[unit]), same, columns)
            elif isinstance(columns, CorruptDataError) and not self._skip:
                raise columns
            else:
                meter.count("skipped", sum(map(len, same)))

    def _with_footers[Item](
        self, items: Iterable[tuple[int, Item]], meter: Meter, most: int = _MAX_LOOKAHEAD
    ) -> Iterator[tuple[int, Item, Footer | None]]:
        """Adds to each file number its footer. Those that are not held are fetched many at a time, `most` at first."""
        remaining = iter(items)
        while True:
            batch, summaries, nbytes = [], {}, 0
            for item in islice(remaining, most):
                batch.append(item)
                file, summary, _ = self._entries[item[0]]
                if summary and file not in summaries:
                    summaries[file] = summary
                    nbytes += summary.tail_bytes
                    if nbytes > _LOOKAHEAD_FOOTER_BYTES:
                        break
            if not batch:
                return
            footers = self._footers.recall(summaries, meter)
            yield from ((number, item, footers.get(self._entries[number].file)) for number, item in batch)
            most = min(2 * most, _MAX_LOOKAHEAD)
