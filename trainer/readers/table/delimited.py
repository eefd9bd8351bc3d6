"""CSV and TSV files, a piece at a time.

Arrow reads a piece in which each line is plainly one row. Python's slower reader takes the others,
since only it can tell a row's line, and skip blank rows and repeated headers.
"""

import contextlib
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trainer.errors import DataError
from trainer.readers.files import open_text_with_position
from trainer.readers.table.cells import loose
from trainer.readers.table.dialect import Dialect, csv_settings, usual_separator, whole_rows
from trainer.readers.table.header import (
    MAX_TITLE_ROWS,
    Record,
    Wanted,
    read_header,
    separator_advice,
)
from trainer.readers.table.store import Sink
from trainer.readers.table.text import ENCODING_REPAIR, Text
from trainer.readers.table.texts import distinct_texts
from trainer.readers.table.threads import one_ahead

HEAD_CHARACTERS = 1 << 18
PIECE_CHARACTERS = 1 << 24  # No more than a line's limit, or a longer line could pass.
_ROWS_AT_ONCE = 10_000  # As Python's strings, which take several times the room.


def parse_delimited(path: Path, sink: Sink, dialect: Dialect, wanted: Wanted) -> None:
    """The dialect is that of the file's head, unless a later piece shows another way of quoting."""
    tried: list[_Guess] = []
    while True:
        with open_text_with_position(path, dialect.encoding, ENCODING_REPAIR) as (stream, position):
            try:
                return _Reading(Text(path, stream, dialect), dialect, wanted, tried).run(
                    sink, position
                )
            except _QuotedOtherwise:
                continue


class _Guess(NamedTuple):
    settings: dict[str, Any]
    has_seen_quotes: bool


class _QuotedOtherwise(Exception):
    """The file must be read again, by the latest guess."""


class _Reading:
    """One pass over the file. It goes by the last of the guesses `tried`, and adds its own."""

    def __init__(self, text: Text, dialect: Dialect, wanted: Wanted, tried: list[_Guess]) -> None:
        self.text, self.dialect, self.wanted, self.tried = text, dialect, wanted, tried
        _, self.head = text.read(HEAD_CHARACTERS)
        if not tried:
            sample = self.head if len(self.head) < HEAD_CHARACTERS else whole_rows(self.head)
            usual = usual_separator(text.path, self.head, dialect, wanted.names)
            settings = csv_settings(sample, dialect, dialect.separator or usual)
            tried.append(_Guess(settings, '"' in sample))
        self.settings, self.has_seen_quotes = tried[-1]
        self.separator = self.settings["delimiter"]
        self.width = 0  # Of the rows. Some writers end each with a separator.
        self.blank_lines: list[Record] = []

    def run(self, sink: Sink, position: Callable[[], int]) -> None:
        path, parsed = self.text.path, sink.begin()
        records = self.text.records(1, self.head, self.settings, at_least=MAX_TITLE_ROWS)
        top = list(itertools.islice(records, MAX_TITLE_ROWS))
        header = read_header(path, top, self.dialect.columns, self.wanted, self.separator)
        self.header = parsed.header = header.names
        parsed.separator, parsed.notices = self.separator, header.notices

        first = self._from_records(itertools.chain(top[header.start :], records))
        last = None
        with contextlib.closing(one_ahead(self._later_pieces())) as later:
            for columns, lines in itertools.chain([first], later):
                if len(lines):
                    sink.add(columns, lines, position())
                    last = columns[0][-1].as_py(), lines[-1]
        if last and loose(last[0]).rstrip(":") in ("total", "totals", "grand total"):
            notice = f", line {last[1]} is read as data; if it is a row of totals, drop it"
            parsed.notices.append((logging.WARNING, notice))

    def _later_pieces(self) -> Iterator[tuple[list[Any], np.ndarray]]:
        while True:
            first, piece = self.text.read(PIECE_CHARACTERS)
            if not piece:
                return
            if not self.has_seen_quotes and '"' in piece:
                self._reconsider(piece)
            if columns := self._plain_columns(piece):
                yield columns, first + np.arange(len(columns[0]))
                continue
            try:
                yield self._from_records(self.text.records(first, piece, self.settings))
            except DataError:
                self._reconsider(piece)
                raise

    def _reconsider(self, piece: str) -> None:
        sample = whole_rows(self.head) + whole_rows(piece)
        settings = csv_settings(sample, self.dialect, self.separator)
        self.has_seen_quotes |= '"' in sample
        if all(settings != guess.settings for guess in self.tried):
            self.tried.append(_Guess(settings, self.has_seen_quotes))
            raise _QuotedOtherwise

    def _plain_columns(self, piece: str) -> list[Any] | None:
        if len(self.header) < 2 or not self.width:
            return None
        columns = _read_plain_lines(piece, self.settings, self.width)
        if columns is None or _may_skip_a_row(columns, self.header):
            return None
        beyond = [column.unique().to_pylist() for column in columns[len(self.header) :]]
        return columns[: len(self.header)] if all(each == [""] for each in beyond) else None

    def _from_records(self, records: Iterable[Record]) -> tuple[list[Any], np.ndarray]:
        import pyarrow as pa

        rows, lines, chunks = self._data_rows(records), [], [pa.array([], pa.string())]
        while taken := list(itertools.islice(rows, _ROWS_AT_ONCE)):
            lines += [line for line, _ in taken]
            chunks.append(pa.array([cell for _, cells in taken for cell in cells], pa.string()))
        cells, starts = pa.concat_arrays(chunks), np.arange(len(lines)) * self.width
        return [cells.take(starts + at) for at in range(len(self.header))], np.array(lines)

    def _data_rows(self, records: Iterable[Record]) -> Iterator[Record]:
        """The records without repeated headers and blank rows.

        A prediction is owed for each row, so there a row of empty cells stays. In a file of one
        column that is a blank line, which counts unless only blank lines follow it.
        """
        names, labelled = list(map(loose, self.header)), self.wanted.labelled
        for line, cells in records:
            if not "".join(cells).strip():
                if labelled or len(cells) < len(names):
                    if not labelled and len(names) == 1:
                        self.blank_lines.append((line, [""]))
                    continue
            elif len(names) > 1 and loose(cells[0]) == names[0] and [*map(loose, cells)] == names:
                continue
            for record in (*self.blank_lines, (line, cells)):
                self._require_width(*record)
                yield record
            self.blank_lines.clear()

    def _require_width(self, line: int, cells: list[str]) -> None:
        named = len(self.header)
        self.width = self.width or max(named, len(cells))
        if len(cells) != self.width or "".join(cells[named:]):
            source = "data.columns names" if self.dialect.columns else "the header has"
            raise DataError(
                f"{self.text.path}, line {line}: the row has {len(cells)} cells, but {source} "
                f"{named}; correct the row, and quote any cell that holds the separator. "
                + separator_advice(self.separator)
            )


def _read_plain_lines(piece: str, settings: dict[str, Any], width: int) -> list[Any] | None:
    """The columns, or None unless each line is a row of `width` cells."""
    import pyarrow as pa
    import pyarrow.csv

    separator, quote = settings["delimiter"], settings["quotechar"]
    marks = separator + (quote or "")
    if separator == " " or not marks.isascii() or piece.startswith("\ufeff"):
        return None
    if settings.get("escapechar") and "\\" in piece:
        return None
    has_quotes = quote and quote in piece  # If not, Arrow need not look for them.
    if has_quotes and not _quotes_whole_cells(piece, separator, quote):
        return None
    content, names = piece.encode(errors="replace"), list(map(str, range(width)))
    try:
        table = pa.csv.read_csv(
            pa.py_buffer(content),
            pa.csv.ReadOptions(column_names=names),
            pa.csv.ParseOptions(
                delimiter=separator,
                quote_char=quote if has_quotes else False,
                ignore_empty_lines=False,
            ),
            pa.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
        )
    except pa.ArrowInvalid:  # Also for a line of over a megabyte.
        return None
    return table.columns


def _quotes_whole_cells(piece: str, separator: str, quote: str) -> bool:
    """And none that goes over a line's end. Elsewhere Arrow is more lenient than Python."""
    import pyarrow.compute

    s, q = (f"\\x{ord(mark):02x}" for mark in (separator, quote))
    cell = f"(?:{q}(?:[^{q}\\n]|{q}{q})*{q}|[^{q}{s}\\n]*)"
    return pyarrow.compute.match_substring_regex(piece, f"^{cell}(?:[{s}\\n]{cell})*$").as_py()


def _may_skip_a_row(columns: list[Any], header: list[str]) -> bool:
    """Whether one seems to be blank or to repeat the header."""
    is_blank = is_header = np.ones(len(columns[0]), bool)
    # The column whose first rows vary least comes first, and nearly always settles it.
    named = zip(columns, map(loose, header), strict=False)
    for column, name in sorted(named, key=lambda pair: len(pair[0][:100].unique())):
        distinct, codes = distinct_texts(column.combine_chunks())
        texts = np.array(list(map(loose, distinct.to_pylist())), object)
        is_blank, is_header = is_blank & (texts == "")[codes], is_header & (texts == name)[codes]
        if not (is_blank.any() or is_header.any()):
            return False
    return True
