"""Lines, CSV rows and JSON values from open files. A byte-order mark is dropped; undecodable bytes are an error."""

import codecs
import csv
import io
import json
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from itertools import chain, islice, repeat
from typing import Any

from shardflow.compat.base import FileStep
from shardflow.compat.streams import unwrapped
from shardflow.errors import add_context, whole
from shardflow.storage import redact


class _TextReader(FileStep):
    closes_files = True

    def __init__(
        self, source: Iterable[Any], return_path: bool, skip_lines: int = 0, decoding: tuple[str, str] | None = None
    ) -> None:
        super().__init__(source)
        self._return_path, self._decoding = return_path, decoding
        self._skip_lines = whole("skip_lines", skip_lines, 0)

    def parse(self, file: Any) -> Iterable[Any]:
        raise NotImplementedError

    def records(self) -> Iterator[Any]:
        for path, stream in self.streams():
            where = f"{type(self).__name__}, reading {redact(str(path))}"
            with closing(stream):
                try:
                    records = self.parse(unwrapped(stream))
                    yield from zip(repeat(path), records) if self._return_path else records
                except UnicodeDecodeError as error:
                    error.reason += f" [in {where}; open it in binary mode and pass its encoding=]"
                    raise
                except (csv.Error, ValueError, EOFError, OSError) as error:
                    add_context(error, f"in {where}")
                    raise

    def lines(self, file: Any, newline: str) -> Iterator[Any]:
        if self._decoding and isinstance(file.read(0), bytes):
            file = io.TextIOWrapper(file, *self._decoding, newline)
        lines = iter(file)
        return islice(chain(map(_without_mark, islice(lines, 1)), lines), self._skip_lines, None)


def _without_mark(text: Any) -> Any:
    return text.removeprefix("\ufeff" if isinstance(text, str) else codecs.BOM_UTF8)


class LineReader(_TextReader):
    """`(path, line)` for each line. A binary stream gives bytes unless `decode` is set."""

    def __init__(
        self,
        source_datapipe: Iterable[Any],
        *,
        skip_lines: int = 0,
        strip_newline: bool = True,
        decode: bool = False,
        encoding: str = "utf-8",
        errors: str = "strict",
        return_path: bool = True,
    ) -> None:
        super().__init__(source_datapipe, return_path, skip_lines, (encoding, errors) if decode else None)
        self._strip_newline = strip_newline

    def parse(self, file: Any) -> Iterable[Any]:
        lines = self.lines(file, "\n")
        if not self._strip_newline:
            return lines
        return (line.strip("\r\n" if isinstance(line, str) else b"\r\n") for line in lines)


class CSVParser(_TextReader):
    """Each row as a list of text. `fmtparams` go to `csv.reader`; broken quoting is an error unless `strict=False`."""

    reader: Any = staticmethod(csv.reader)

    def __init__(
        self,
        source_datapipe: Iterable[Any],
        *,
        skip_lines: int = 0,
        decode: bool = True,
        encoding: str = "utf-8",
        errors: str = "strict",
        return_path: bool = False,
        as_tuple: bool = False,
        **fmtparams: Any,
    ) -> None:
        super().__init__(source_datapipe, return_path, skip_lines, (encoding, errors) if decode else None)
        self._as_tuple, self._format = as_tuple, {"strict": True, **fmtparams}

    def parse(self, file: Any) -> Iterator[Any]:
        if isinstance(file, io.TextIOWrapper):
            with suppress(io.UnsupportedOperation):  # it has been read from already
                file.reconfigure(newline="")  # or line breaks inside quotes would be rewritten
        rows = self.reader(self.lines(file, ""), **self._format)
        try:
            yield from map(tuple, rows) if self._as_tuple and self.reader is csv.reader else rows
        except csv.Error as error:
            add_context(error, f"at line {getattr(rows, 'reader', rows).line_num + self._skip_lines}")
            raise


class _DictReader(csv.DictReader):
    def __next__(self) -> Any:
        row = super().__next__()
        if None in row and self.reader.dialect.strict:
            raise csv.Error(
                f"a row has more fields than the header {self.fieldnames}; check delimiter= and skip_lines=,"
                " or name the rest with restkey="
            )
        return row


class CSVDictParser(CSVParser):
    """Each row as a dict, keyed by its file's first row or by `fieldnames`."""

    reader = _DictReader


class JsonParser(_TextReader):
    """`(path, value)` for each file. `kwargs` go to `json.loads`."""

    def __init__(self, source_datapipe: Iterable[Any], **kwargs: Any) -> None:
        super().__init__(source_datapipe, return_path=True)
        self._options = kwargs

    def parse(self, file: Any) -> Iterable[Any]:
        return [json.loads(_without_mark(file.read()), **self._options)]

    def __len__(self) -> int:
        return len(self.source_datapipe)
