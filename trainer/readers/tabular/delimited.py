"""Reads CSV and TSV files with Arrow, in pieces of whole rows and in several threads.

Arrow would let an unclosed quotation swallow the rows after it, and it counts rows but not lines.
So the quoting of each piece is checked before Arrow sees it, and its lines are counted here.
"""

import contextlib
import csv
import dataclasses
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from trainer.errors import ConfigError, DataError
from trainer.readers.files import uncompressed_name
from trainer.readers.tabular.cells import Batch, Parsed, coded, list_columns, loose
from trainer.readers.tabular.text_kernels import count_lines
from trainer.readers.tabular.threads import in_threads

MAX_LINE = 1 << 24
_HEAD_ROWS = 100
_ARROW_BLOCK = 1 << 20  # Arrow is twice as quick on blocks that fit the processor's cache.
_TAB_AND_LINE = r"(?s)\t.*\n|\n.*\t"
_FILLED_LINE = re.compile(rb"(?:[ \t]*+\n)*+(.*\n)?")
_NAMES_AS_R_WRITES_THEM = re.compile(rb'"[^"\n]*"(?: "[^"\n]*")+\n')

Record = tuple[int, list[str]]  # Where a row ends, in bytes, and its cells.


@dataclasses.dataclass(frozen=True)
class Dialect:
    """The options for reading a file. A separator or quote of None is detected from the file."""

    columns: list[str]  # The names, if it has no header.
    encoding: str
    separator: str | None
    quote: str | None
    keeps_backslashes: bool = True  # Keep those that escape nothing, as in Spark and R.
    usual_separator: str | None = None  # The training file's separator.
    label: str = ""
    labelled: bool = True
    features: tuple[str, ...] = ()  # The columns that it must have, beside the label.

    @property
    def needed(self) -> list[str]:
        return [self.label] * self.labelled + list(self.features)


class Header(NamedTuple):
    separator: str
    names: list[str]
    title_end: int  # In bytes. It is 0 if there is no title.
    end: int


@dataclasses.dataclass(frozen=True)
class Quoting:
    """The separator, quote and escapes of a file, and the patterns that match its rows."""

    separator: bytes
    quote: bytes  # Empty if quotation marks are only text.
    has_escapes: bool = False  # Spark and R write a quotation mark in a cell as \".

    def is_plain(self, text: bytes) -> bool:
        """Return whether each line is a row, and every quotation encloses a whole cell."""
        if not self.quote or not (self.has_escapes or self.quote in text):
            return True
        q, s, e = self._marks()
        escape = r"|\\." * self.has_escapes
        cell = rf"(?:{q}(?:[^{q}{e}\n]|{q}{q}{escape})*{q}|(?:[^{q}{s}{e}\n]{escape})*)"
        return pc.match_substring_regex(text, rf"^{cell}(?:[{s}\n]{cell})*$").as_py()

    def row(self) -> bytes:
        """Return a pattern that matches one row with its line end."""
        if not self.quote:
            return rb".*+\n"
        q, s, e = self._marks()
        escape = r"|\\[\s\S]" * self.has_escapes
        bare = rf"(?:[^{s}{e}\n]++{escape})*+"
        cell = rf"(?: *{self.quoted()} *?(?=[{s}\n])|(?! *{q}){bare})"
        return rf"(?>[^{q}{e}\n]*+\n|{cell}(?:{s}{cell})*+\n)".encode()

    def quoted(self) -> str:
        q, _, e = self._marks()
        escape = r"|\\[\s\S]" * self.has_escapes
        return rf"{q}(?:[^{q}{e}]++|{q}{q}{escape})*+{q}"

    def end_of_rows(self, text: bytes) -> int:
        """Return the offset at which the text's whole, well-formed rows end."""
        rows = re.match(rb"(?:\n++|%b)*+" % self.row(), text)
        return rows.end() if rows else 0

    def without_indents(self, text: bytes) -> bytes:
        """Strip the spaces before cells, since Arrow sees a quote only at a cell's very start."""
        quoted = self.quoted() if self.quote else "(?!)"
        pattern = rf"(?<![^{self._marks()[1]}\n])(?: *+({quoted})| +)"
        return re.sub(pattern.encode(), rb"\1", text)

    def with_backslashes_kept(self, text: bytes) -> bytes:
        """Double each backslash before an ordinary character, which Arrow would otherwise drop."""
        special = (b"\\", b"\n", self.quote, self.separator)
        return re.sub(rb"(?s)\\(.)", lambda m: m[0] if m[1] in special else b"\\" + m[0], text)

    def _marks(self) -> tuple[str, str, str]:
        marks = self.quote, self.separator, b"\\" * self.has_escapes
        quote, separator, escape = (rf"\x{mark.hex()}" if mark else "" for mark in marks)
        return quote, separator, escape


class Piece(NamedTuple):
    text: bytes
    first_line: int
    lines: int
    quoting: Quoting
    is_plain: bool


class DelimitedFile:
    """One pass over a file, which records its separator and any notices in `parsed`."""

    def __init__(self, path: Path, dialect: Dialect, parsed: Parsed) -> None:
        self.path, self.dialect, self.parsed = path, dialect, parsed

    def batches(self, texts: Iterator[bytes]) -> Iterator[Batch]:
        """Parse `texts`, which are the file's content in pieces of whole lines."""
        head = next(texts, b"")
        header = _find_header(self.path, head, self.dialect)
        self.names, self.parsed.separator = header.names, header.separator
        if title_lines := head.count(b"\n", 0, header.title_end):
            self.parsed.notices.append(f"skipped a title, which ends on line {title_lines}")
        # Tab-separated files often have no quoting, and then a quotation mark is only text.
        self.guesses_quote = header.separator == "\t" and self.dialect.quote is None
        # Each row needs a prediction, and in a file of one column a blank line is a row.
        self.keeps_blank_lines = len(self.names) == 1 and not self.dialect.labelled
        # Arrow takes marks of one byte, so a control character stands in for a longer one.
        marks = {b"\x1f": header.separator, b"\x1e": self.dialect.quote or '"'}
        self.stand_ins = {byte: mark for byte, mark in marks.items() if not mark.isascii()}
        separator, quote = (self._with_stand_ins(mark.encode()) for mark in marks.values())

        texts = itertools.chain([head[header.end :]], texts)
        quoting = Quoting(separator, b"" if quote == b"none" else quote)
        line = head.count(b"\n", 0, header.end) + 1
        pieces = self._pieces(map(self._with_stand_ins, texts), line, quoting)
        if first := next(pieces, None):
            self._find_width(first)
            yield from in_threads(self._parse, itertools.chain([first], pieces))

    def _with_stand_ins(self, text: bytes) -> bytes:
        for byte, mark in self.stand_ins.items():
            text = text.replace(mark.encode(), byte)
        return text

    def _pieces(self, texts: Iterable[bytes], line: int, quoting: Quoting) -> Iterator[Piece]:
        """Cut the texts into pieces of whole rows, carrying an unfinished row into the next."""
        rest, has_quoted = b"", False
        for text in texts:
            text = rest + text
            is_plain = quoting.is_plain(text)
            if not is_plain:
                quoting = self._revised_quoting(quoting, text, has_quoted)
            end = len(text) if is_plain else quoting.end_of_rows(text)
            if self.keeps_blank_lines:  # Blank lines at the end of the file are not rows.
                filled = len(text[:end].rstrip())
                end = filled and text.index(b"\n", filled) + 1
            text, rest = text[:end], text[end:]
            has_quoted = has_quoted or quoting.quote in text
            lines = count_lines(np.frombuffer(text, np.uint8))
            if text and not text.isspace():
                yield Piece(text, line, lines, quoting, is_plain)
            line += lines
            if len(rest) > MAX_LINE:
                break
        if rest.strip() or len(rest) > MAX_LINE:
            raise DataError(
                f"{self.path}, line {line}: the quoting is broken; close the quotation and double "
                "any quotation mark inside it. If they are only text, set data.quote=none. "
                + _separator_advice(self.parsed.separator or "")
            )

    def _revised_quoting(self, quoting: Quoting, text: bytes, has_quoted: bool) -> Quoting:
        """Revise the guess at the quoting, which a file shows only where it first needs it."""
        if b"\\" + quoting.quote in text and not quoting.has_escapes:
            escaped = dataclasses.replace(quoting, has_escapes=True)
            if escaped.end_of_rows(text) > quoting.end_of_rows(text):
                quoting = escaped
        if self.guesses_quote and not has_quoted and (end := quoting.end_of_rows(text)) < len(text):
            goes_on = b'"' in text[:end] and quoting.end_of_rows(text[end:] + b'"\n')
            if not goes_on:
                return Quoting(b"\t", b"")
        return quoting

    def _find_width(self, first: Piece) -> None:
        """Set the row width, allowing for a trailing separator or for R's leading row names."""
        separator, quote, has_escapes = dataclasses.astuple(first.quoting)
        escape = "\\" if has_escapes else None
        top = _records(first.text, separator.decode(), quote.decode() or None, escapechar=escape)
        rows = [cells for _, cells in top if not self._is_header(cells)]
        self.width = max(len(self.names), len(rows[0]) if rows else 0)
        are_longer = all(len(cells) == len(self.names) + 1 for cells in rows)
        are_numbered = len({cells[0] for cells in rows if cells[0].isdigit()}) == len(rows)
        if are_longer and are_numbered and any(c[-1] for c in rows) and not self.dialect.columns:
            self.names = ["", *self.names]
            self.parsed.notices.append("each row starts with a row number that the header lacks")

    def _is_header(self, cells: list[str]) -> bool:
        names = [loose(name) for name in self.names if name]
        return len(names) > 1 and [loose(cell) for cell in cells if cell] == names

    def _parse(self, piece: Piece) -> Batch:
        rows = None
        if piece.is_plain and piece.quoting.separator != b" ":
            with contextlib.suppress(pa.ArrowInvalid):  # A row is uneven, or longer than a block.
                rows = self._read(piece.text, piece.quoting, _ARROW_BLOCK)
        if rows is not None and len(rows) == piece.lines:
            lines = piece.first_line + np.arange(len(rows))
        else:
            rows, lines = self._read_with_lines(piece)
        is_data = ~self._rows_matching(rows, self.names) if len(self.names) > 1 else True
        if self.dialect.labelled:
            is_data &= ~self._rows_matching(rows, [""] * self.width)
        if not np.all(is_data):
            rows, lines = rows.filter(is_data), lines[is_data]
        beyond = rows.select(range(len(self.names), self.width))
        if not (is_even := self._rows_matching(beyond, [""] * beyond.num_columns)).all():
            raise self._uneven(lines[is_even.argmin()], self.width)
        columns = rows.columns[: len(self.names)]
        for byte, mark in self.stand_ins.items():
            columns = [pc.replace_substring(column, byte, mark) for column in columns]
        return Batch(pa.table(columns, self.names), lines)

    def _read_with_lines(self, piece: Piece) -> tuple[pa.Table, np.ndarray]:
        """Parse a piece that may have blank lines or uneven rows, and find each row's line."""
        space = b" " if piece.quoting.separator == b"\t" else b" \t"
        blank = b"" if self.keeps_blank_lines else rb"(?:[%b]*+\n)*+" % space
        found = re.findall(rb"(%b)(%b|\Z)" % (blank, piece.quoting.row()), piece.text)
        counts = np.cumsum([part.count(b"\n") for pair in found for part in pair])
        lines, skipped, faults = piece.first_line + counts[::2], [], []

        def skip(row: Any) -> str:
            cells = row.text.replace('"', "").split(piece.quoting.separator.decode())
            if "".join(cells).strip() and not self._is_header(cells):
                faults.append(self._uneven(lines[row.number - 1], row.actual_columns))
            skipped.append(row.number - 1)
            return "error" if faults else "skip"

        text = piece.quoting.without_indents(b"".join(row for _, row in found))
        try:
            rows = self._read(text, piece.quoting, 2 * len(text) + 1, skip)
        except pa.ArrowInvalid as error:
            raise faults[0] if faults else error from None
        lines = np.delete(lines, skipped)[: len(rows)]
        for column in rows.columns if self.guesses_quote else ():
            if (at := pc.index(pc.match_substring_regex(column, _TAB_AND_LINE), True).as_py()) >= 0:
                raise DataError(
                    f"{self.path}, line {lines[at]}: quotation marks enclose what may be several "
                    "rows. If they are only text, set data.quote=none; if not, data.quote=double"
                )
        return rows, lines

    def _read(self, text: bytes, quoting: Quoting, block: int, skip: Any = None) -> pa.Table:
        if quoting.has_escapes and self.dialect.keeps_backslashes:
            text = quoting.with_backslashes_kept(text)
        names = list(map(str, range(self.width)))
        has_quotes = bool(quoting.quote) and quoting.quote in text  # Without, Arrow is quicker.
        return pa.csv.read_csv(
            pa.py_buffer(text),
            pa.csv.ReadOptions(column_names=names, use_threads=False, block_size=block),
            pa.csv.ParseOptions(
                delimiter=quoting.separator.decode(),
                quote_char=has_quotes and quoting.quote.decode(),
                escape_char=quoting.has_escapes and "\\",
                newlines_in_values=skip is not None,
                ignore_empty_lines=not self.keeps_blank_lines,
                invalid_row_handler=skip,
            ),
            pa.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
        )

    def _rows_matching(self, rows: pa.Table, cells: list[str]) -> np.ndarray:
        """Mark the rows that have these cells, ignoring case. The first column rules out most."""
        matches = np.ones(len(rows), bool)
        for column, cell in zip(rows.columns, cells, strict=False):
            texts, codes = coded(column if matches.all() else column.filter(matches))
            own = pc.utf8_trim_whitespace(pc.replace_substring(pc.utf8_lower(texts), "_", " "))
            is_same = pc.equal(own, cell.lower().replace("_", " ").strip())
            matches[matches] = is_same.to_numpy(zero_copy_only=False)[codes]
            if not matches.any():
                break
        return matches

    def _uneven(self, line: int, cells: int) -> DataError:
        source = "data.columns names" if self.dialect.columns else "the header has"
        expected = f"{source} {len(self.names)}"
        if cells == len(self.names):
            expected = f"the first row has {self.width}"
        return DataError(
            f"{self.path}, line {line}: the row has {cells} cells, but {expected}; "
            "correct the row, or drop it if it is a note. Quote any cell that holds the separator. "
            + _separator_advice(self.parsed.separator or "")
        )


def _records(text: bytes, separator: str, quote: str | None, **options: Any) -> list[Record]:
    """Leniently parse the first rows of a text that are not blank."""
    csv.field_size_limit(max(csv.field_size_limit(), 4 * MAX_LINE))
    end = 0

    def lines() -> Iterator[str]:
        nonlocal end
        for line in _FILLED_LINE.finditer(text):
            end = line.end()
            yield (line[1] or b"").decode()

    options |= {"delimiter": separator, "quotechar": quote, "skipinitialspace": True}
    rows = itertools.islice(csv.reader(lines(), **options), _HEAD_ROWS)
    return [(end, cells) for cells in rows if "".join(cells).strip()]


def _find_header(path: Path, head: bytes, dialect: Dialect) -> Header:
    """Find the header, choosing the separator that shows the needed columns and fits most rows."""
    is_tsv = uncompressed_name(path).suffix.lower() in (".tsv", ".tab")
    usual = "\t" if is_tsv else dialect.usual_separator
    if not dialect.columns and _NAMES_AS_R_WRITES_THEM.match(head):
        usual = " "
    choices = dialect.separator or dict.fromkeys((usual or "") + ",;\t|")
    tops = {each: _records(head, each, _quote_beside(each, dialect)) for each in choices}
    if not all(tops.values()):
        raise DataError(f"{path} has no rows; check that it is the right file")
    find = _given_header if dialect.columns else _own_header
    headers = [find(separator, top, dialect) for separator, top in tops.items()]

    def merit(header: Header) -> tuple[Any, ...]:
        widths = [len(cells) for _, cells in tops[header.separator]]
        fitting, lacking = widths.count(len(header.names)), _lacking(header.names, dialect)
        is_even, is_wide = fitting > len(widths) / 2, len(header.names) > 1
        # A file of one column cannot show its separator, so the usual one comes first.
        is_usual = header.separator == usual and is_even and not lacking
        divided = len(widths) - widths.count(1)
        return -len(lacking), is_usual, is_wide * is_even * fitting, is_wide * divided, fitting

    header = max(headers, key=merit)
    if header.separator == (dialect.quote or '"'):
        raise ConfigError(f"data.quote and the separator are both {header.separator!r}; change one")
    if dialect.columns:
        _refuse_stray_header(path, tops[header.separator], header, dialect.columns)
    elif lacking := _lacking(header.names, dialect):
        problem = f"{path} has no column {', '.join(map(repr, lacking))}"
        raise DataError(
            f"{problem if all(lacking) else f'data.label is not set for {path}'}. "
            f"{list_columns(header.names)} If the file has no header, name its columns as in "
            f"'data.columns=[label,text]'. {_separator_advice(header.separator)}"
        )
    return header


def _separator_advice(separator: str) -> str:
    return f"If the separator is not {separator!r}, set data.separator"


def _quote_beside(separator: str, dialect: Dialect) -> str | None:
    """Choose the quote for a separator. Between tabs, only those in a header surely pair up."""
    quote = dialect.quote or ("none" if separator == "\t" and dialect.columns else '"')
    return None if quote in ("none", separator) else quote


def _lacking(names: list[str], dialect: Dialect) -> list[str]:
    found = set(map(loose, names))
    return [name for name in dialect.needed if not name or loose(name) not in found]


def _own_header(separator: str, top: list[Record], dialect: Dialect) -> Header:
    """Take the first row that names the needed columns as the header."""
    merits = [(-len(_lacking(cells, dialect)), len(cells) > 1) for _, cells in top]
    at = merits.index(max(merits))
    end, cells = top[at]
    return Header(separator, [name.strip() for name in cells], top[at - 1][0] if at else 0, end)


def _given_header(separator: str, top: list[Record], dialect: Dialect) -> Header:
    """Use `data.columns`, less any label that the file lacks. Leading lone cells are a title."""
    names, widths = dialect.columns, [len(cells) for _, cells in top]
    if not dialect.labelled and len(names) not in widths and len(names) - 1 in widths:
        names = [name for name in names if loose(name) != loose(dialect.label)]
    titles = next((at for at, width in enumerate(widths) if width > 1), 0)
    end = top[titles - 1][0] if titles and len(names) > 1 else 0
    return Header(separator, names, end, end)


def _refuse_stray_header(path: Path, top: list[Record], header: Header, columns: list[str]) -> None:
    """Refuse a header that would be read as a row. One with the names in order is skipped."""
    cells = next(cells for end, cells in top if end > header.end)
    is_skipped = len(cells) > 1 and list(map(loose, cells)) == list(map(loose, header.names))
    words = {loose(word) for cell in cells for word in re.split("[,;|\t]", cell)}
    if words <= set(map(loose, columns)) and not is_skipped:
        raise DataError(
            f"{path} seems to begin with a header ({', '.join(cells)}), but data.columns says "
            "that there is none; set data.columns=null, or drop that line"
        )
