"""How a file of delimited text is written: as the user says, or as DuckDB finds in a sample."""

import contextlib
import csv
import dataclasses
import re
import tempfile
from pathlib import Path
from typing import Any

from trainer.errors import ConfigError
from trainer.readers.files import uncompressed_name
from trainer.readers.table.cells import connect, loose
from trainer.readers.table.header import MAX_TITLE_ROWS

_NAMES_AS_R_WRITES_THEM = re.compile(r'"[^"]*"(?: "[^"]*")+\n')
_QUOTE_WITHIN_A_CELL = re.compile(r'"(?<=\w")(?= ?\w)')  # As in 5" disk.


@dataclasses.dataclass(frozen=True)
class Dialect:
    """What the user says of the files. A separator or quote of None is found from each file."""

    columns: list[str]
    encoding: str
    separator: str | None
    quote: str | None
    usual_separator: str | None = None  # That of the training file.
    keeps_backslashes: bool = True  # Where they escape nothing, as in Spark's and R's files.


def usual_separator(path: Path, head: str, dialect: Dialect, needed: list[str]) -> str | None:
    """The training file's separator, or the tab of a .tsv file, unless the header refutes it.

    A file of one column, or of text with many commas, cannot show its separator by itself.
    """
    if not dialect.columns and _NAMES_AS_R_WRITES_THEM.match(head):
        return " "
    is_tsv = uncompressed_name(path).suffix.lower() in (".tsv", ".tab")
    usual = "\t" if is_tsv else dialect.usual_separator
    if usual is None or dialect.columns:
        return usual
    wanted = set(map(loose, needed))
    top = head.split("\n", MAX_TITLE_ROWS)[:MAX_TITLE_ROWS]
    rows = (line.replace('"', "").split(usual) for line in top)
    return usual if any(wanted <= set(map(loose, cells)) for cells in rows) else None


def csv_settings(sample: str, dialect: Dialect, separator: str | None) -> dict[str, Any]:
    """Arguments for `csv.reader`.

    DuckDB only finds the dialect. Its own reader would take an apostrophe for a quote, and skip
    as a title all the rows above one that has too many cells.
    """
    separator, quote, escape = _sniff(sample, separator)
    # Tab-separated files often have no quoting, and then a quotation mark is only text.
    quote = dialect.quote or ("none" if separator == "\t" and quote != '"' else '"')
    settings = {"delimiter": separator, "skipinitialspace": True, "strict": True}
    if quote == "none":
        return settings | {"quoting": csv.QUOTE_NONE, "quotechar": None}
    if quote == separator:
        raise ConfigError(f"data.quote and the separator are both {quote!r}; change one")
    return settings | {"quotechar": quote, "escapechar": "\\" if escape == "\\" else None}


def _sniff(sample: str, separator: str | None) -> list[str]:
    import duckdb

    found = [separator or ",", '"', '"']
    if separator and not any(mark in sample for mark in "\"'\\"):
        return [separator, "", ""]
    with tempfile.TemporaryDirectory() as folder, connect() as database:
        copy = Path(folder, "sample.csv")
        filled = "".join(f"{line}\n" for line in sample.split("\n") if line.strip())
        copy.write_text(filled, encoding="utf-8", errors="replace")
        query = (
            "SELECT Delimiter, Quote, Escape, len(Columns) FROM sniff_csv($path, comment = '', "
            "all_varchar = true, sample_size = -1, ignore_errors = $lenient"
            + (", delim = $separator)" if separator else ")")
        )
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
    return found


def whole_rows(text: str) -> str:
    """Without the last lines, if they may end inside a quoted cell."""
    marks = _QUOTE_WITHIN_A_CELL.sub("_", text)
    end, quotes = len(marks), marks.count('"')
    while quotes % 2:
        start = marks.rfind("\n", 0, marks.rfind('"', 0, end)) + 1
        end, quotes = start, quotes - marks.count('"', start, end)
    return text[:end] or text
