"""CSV and TSV files."""

import contextlib
import csv
import dataclasses
import itertools
import logging
import re
import tempfile
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from trainer.errors import ConfigError, DataError
from trainer.readers.files import open_text, uncompressed_name
from trainer.readers.table.cells import Part, connect, list_columns, loose, pack

log = logging.getLogger("trainer")

MAX_CHARACTERS = 1 << 31
MAX_CELL = 1 << 24
MAX_TITLE_ROWS = 100

_ESCAPE = re.compile(r"\\(.)", re.DOTALL)
_NAMES_AS_R_WRITES_THEM = re.compile(r'"[^"]*"(?: "[^"]*")+\n')

Record = tuple[int, list[str]]  # A row's first line, and its cells.


@dataclasses.dataclass(frozen=True)
class Dialect:
    """What the user says of the files. A separator or quote of None is found from each file."""

    columns: list[str]
    encoding: str
    separator: str | None
    quote: str | None
    usual_separator: str | None = None  # That of the training file.
    keeps_backslashes: bool = False  # Where they escape nothing, as in Spark's and R's files.


def read_delimited(
    path: Path, dialect: Dialect, label: str, needed: list[str], labelled: bool
) -> Part:
    needed = [label] * labelled + needed
    settings = _settings(
        path, dialect, dialect.separator or _usual_separator(path, dialect, needed)
    )
    separator = settings["delimiter"]
    advice = f"If the separator is not {separator!r}, set data.separator"
    with contextlib.closing(_records(path, dialect, settings)) as records:
        top = list(itertools.islice(records, MAX_TITLE_ROWS))
        if not any(cells for _, cells in top):
            raise DataError(f"{path} has no rows; check that it is the right file")
        if dialect.columns:
            header, titles = _given_header(top, dialect.columns, label, labelled)
            start = titles
            _refuse_stray_header(path, top[start], header, dialect.columns)
        else:
            titles = _find_header(path, top, needed, advice)
            header, start = [name.strip() for name in top[titles][1]], titles + 1
            if _has_row_names(top[start:], header):
                header = ["", *header]
                (log.info if separator == " " else log.warning)(
                    f"{path}: each row has one more cell than the header, so its first is taken "
                    "for a row number"
                )
        if skipped := [line for line, cells in top[:titles] if any(cells)]:
            log.warning(f"{path}: skipped a title, which ends on line {skipped[-1]}")
        lines: list[int] = []

        def rows() -> Iterator[list[str]]:
            width = expected = len(header)
            for line, cells in _data_rows(itertools.chain(top[start:], records), header, labelled):
                if not lines:  # Some writers end every row with a separator.
                    expected = max(width, len(cells))
                if len(cells) != expected or "".join(cells[width:]):
                    source = "data.columns names" if dialect.columns else "the header has"
                    raise DataError(
                        f"{path}, line {line}: the row has {len(cells)} cells, but {source} "
                        f"{width}; correct the row, and quote any cell that holds the separator. "
                        + advice
                    )
                lines.append(line)
                yield cells[:width]

        body = pack(rows(), len(header))
    if lines and loose(body[-1, 0]).rstrip(":") in ("total", "totals", "grand total"):
        log.warning(f"{path}, line {lines[-1]} is read as data; if it is a row of totals, drop it")
    return Part(path, header, body, np.array(lines), "line", separator)


def _usual_separator(path: Path, dialect: Dialect, needed: list[str]) -> str | None:
    """The training file's separator, or the tab of a .tsv file, unless the header refutes it.

    A file of one column, or of text with many commas, cannot show its separator by itself.
    """
    is_tsv = uncompressed_name(path).suffix.lower() in (".tsv", ".tab")
    usual = "\t" if is_tsv else dialect.usual_separator
    with contextlib.closing(_lines(path, dialect)) as lines:
        if not dialect.columns and _NAMES_AS_R_WRITES_THEM.fullmatch(next(lines, "")):
            return " "
    if usual is None or dialect.columns:
        return usual
    wanted = set(map(loose, needed))
    with contextlib.closing(_lines(path, dialect)) as lines:
        top = (
            line.replace('"', "").split(usual) for line in itertools.islice(lines, MAX_TITLE_ROWS)
        )
        return usual if any(wanted <= set(map(loose, cells)) for cells in top) else None


def _settings(path: Path, dialect: Dialect, separator: str | None) -> dict[str, Any]:
    """Arguments for `csv.reader`.

    DuckDB only finds the dialect. Its own reader would take an apostrophe for a quote, and skip
    as a title all the rows above one that has too many cells.
    """
    import duckdb

    with tempfile.TemporaryDirectory() as folder, connect() as database:
        copy = Path(folder, "table.csv")
        with copy.open("w", encoding="utf-8", errors="replace") as file:
            file.writelines(line for line in _lines(path, dialect) if not line.isspace())
        query = (
            "SELECT Delimiter, Quote, Escape, len(Columns) FROM sniff_csv($path, comment = '', "
            "all_varchar = true, sample_size = -1, ignore_errors = $lenient"
            + (", delim = $separator)" if separator else ")")
        )
        found = [separator or ",", '"', '"']
        # One ragged row makes the strict search settle on a single column. The lenient one then
        # finds the separator, so that the row can be reported.
        for lenient in (False, True):
            given = {"path": str(copy), "lenient": lenient}
            given |= {"separator": separator} if separator else {}
            with contextlib.suppress(duckdb.InvalidInputException):
                *candidate, width = database.execute(query, given).fetchone()
                if width > 1 or not lenient:
                    found = candidate
                if width > 1:
                    break
    separator, quote, escape = found
    # Tab-separated files often have no quoting, and then a quotation mark is only text.
    quote = dialect.quote or ("none" if separator == "\t" and quote != '"' else '"')
    settings = {"delimiter": separator, "skipinitialspace": True, "strict": True}
    if quote == "none":
        return settings | {"quoting": csv.QUOTE_NONE, "quotechar": None}
    if quote == separator:
        raise ConfigError(f"data.quote and the separator are both {quote!r}; change one")
    return settings | {"quotechar": quote, "escapechar": "\\" if escape == "\\" else None}


def _lines(path: Path, dialect: Dialect) -> Generator[str, None, None]:
    repair = ", or set data.encoding (Excel on Windows writes cp1252 or utf-16)"
    with open_text(path, dialect.encoding, repair) as text:
        total, size = 0, path.stat().st_size
        for number, line in enumerate(iter(lambda: text.readline(MAX_CELL), ""), 1):
            total += len(line)
            if "\0" in line:
                raise DataError(
                    f"{path}, line {number} holds a NUL character, so it is not {dialect.encoding} "
                    f"text; save it as CSV in that encoding{repair}"
                )
            if len(line) == MAX_CELL or max(total, size) > MAX_CHARACTERS:
                raise DataError(
                    f"{path} is beyond the limits for a table, which are {MAX_CHARACTERS:,} "
                    f"characters in all and {MAX_CELL:,} on a line; convert it to LIBSVM"
                )
            yield line


def _records(
    path: Path, dialect: Dialect, settings: dict[str, Any]
) -> Generator[Record, None, None]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL))
    guessed_quote = settings["delimiter"] == "\t" and dialect.quote is None
    with contextlib.closing(_lines(path, dialect)) as lines:
        is_escaped = settings.get("escapechar") and dialect.keeps_backslashes
        texts = _with_backslashes_kept(lines, settings) if is_escaped else lines
        reader, line = csv.reader(texts, **settings), 1
        try:
            for cells in reader:
                if guessed_quote and any("\t" in cell and "\n" in cell for cell in cells):
                    raise DataError(
                        f"{path}, line {line}: quotation marks enclose what may be several rows. "
                        "If they are only text, set data.quote=none; if not, data.quote=double"
                    )
                yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            raise DataError(
                f"{path}, line {line}: the quoting is broken ({error}); close the quotation and "
                "double any quotation mark inside it. If they are only text, set data.quote=none. "
                f"If the separator is not {settings['delimiter']!r}, set data.separator"
            ) from None


def _with_backslashes_kept(lines: Iterable[str], settings: dict[str, Any]) -> Iterator[str]:
    """Python's reader would drop one that stands before an ordinary character."""
    special = ("\\", "\n", settings["quotechar"], settings["delimiter"])
    for line in lines:
        yield _ESCAPE.sub(lambda found: found[0] if found[1] in special else "\\" + found[0], line)


def _find_header(path: Path, top: list[Record], needed: list[str], advice: str) -> int:
    """The position of the first row that names all the needed columns."""
    wanted = {loose(name): name for name in needed}
    missing = [wanted.keys() - set(map(loose, cells)) for _, cells in top]
    best = min(range(len(top)), key=lambda at: (len(missing[at]), len(top[at][1]) < 2, at))
    if not missing[best]:
        return best
    names = ", ".join(repr(name) for key, name in wanted.items() if key in missing[best])
    problem = (
        f"{path} has no column {names}" if all(needed) else f"data.label is not set for {path}"
    )
    raise DataError(
        f"{problem}. {list_columns(top[best][1])} If the file has no header, name its columns "
        f"as in 'data.columns=[label,text]'. {advice}"
    )


def _has_row_names(rows: list[Record], header: list[str]) -> bool:
    """R's write.table starts each row with its name, for which the header has no cell."""
    filled = [cells for _, cells in rows if cells]
    names = {cells[0] for cells in filled}
    are_longer = all(len(cells) == len(header) + 1 for cells in filled)
    are_numbered = len(names) == len(filled) and all(map(str.isdigit, names))
    return are_longer and are_numbered and any(cells[-1] for cells in filled)


def _given_header(
    top: list[Record], columns: list[str], label: str, labelled: bool
) -> tuple[list[str], int]:
    """The names of a file with no header, and the number of title rows."""
    widths = [len(cells) for _, cells in top]
    if not labelled and len(columns) not in widths and len(columns) - 1 in widths:
        columns = [name for name in columns if loose(name) != loose(label)]
    titles = next((at for at, width in enumerate(widths) if width > 1), 0)
    return columns, titles if len(columns) > 1 else 0


def _refuse_stray_header(path: Path, first: Record, header: list[str], columns: list[str]) -> None:
    """A header that repeats `header` is skipped. Any other would be read as a row."""
    line, cells = first
    is_skipped = len(header) > 1 and list(map(loose, cells)) == list(map(loose, header))
    words = {loose(word) for cell in cells for word in re.split("[,;|\t]", cell)}
    if words and words <= set(map(loose, columns)) and not is_skipped:
        raise DataError(
            f"{path}, line {line} looks like a header ({', '.join(cells)}), but data.columns says "
            "that there is none; set data.columns=null, or drop that line"
        )


def _data_rows(records: Iterable[Record], header: list[str], labelled: bool) -> Iterator[Record]:
    """The records without repeated headers and blank rows.

    A prediction is owed for each row, so there a row of empty cells stays. In a file of one
    column that is a blank line, which counts unless only blank lines follow it.
    """
    names = list(map(loose, header))
    blank_lines: list[Record] = []
    for line, cells in records:
        if not "".join(cells).strip():
            if labelled or len(cells) < len(header):
                if not labelled and len(header) == 1:
                    blank_lines.append((line, [""]))
                continue
        elif loose(cells[0]) == names[0] and list(map(loose, cells)) == names and len(names) > 1:
            continue
        yield from blank_lines
        blank_lines.clear()
        yield line, cells
