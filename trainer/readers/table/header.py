"""Where a file of delimited text has its header, and where its rows begin."""

import logging
import re
from pathlib import Path
from typing import NamedTuple

from trainer.errors import DataError
from trainer.readers.table.cells import list_columns, loose

MAX_TITLE_ROWS = 100

Record = tuple[int, list[str]]  # A row's first line, and its cells.


class Header(NamedTuple):
    names: list[str]
    start: int  # The first record that may be data.
    notices: list[tuple[int, str]]  # Each with its level. They follow the file's name.


class Wanted(NamedTuple):
    label: str
    others: list[str]
    labelled: bool

    @property
    def names(self) -> list[str]:
        return [self.label] * self.labelled + self.others


def read_header(
    path: Path, top: list[Record], columns: list[str], wanted: Wanted, separator: str
) -> Header:
    """From the file's first records. `columns` are the names for a file that has no header."""
    if not any(cells for _, cells in top):
        raise DataError(f"{path} has no rows; check that it is the right file")
    notices = []
    if columns:
        names, titles = _given_header(top, columns, wanted.label, wanted.labelled)
        start = titles
        _refuse_stray_header(path, top[start], names, columns)
    else:
        titles = _find_header(path, top, wanted.names, separator_advice(separator))
        names, start = [name.strip() for name in top[titles][1]], titles + 1
        if _has_row_names(top[start:], names):
            names = ["", *names]
            notice = (
                ": each row has one more cell than the header, so its first is taken for a row "
                "number"
            )
            notices.append((logging.INFO if separator == " " else logging.WARNING, notice))
    if skipped := [line for line, cells in top[:titles] if any(cells)]:
        notices.append((logging.WARNING, f": skipped a title, which ends on line {skipped[-1]}"))
    return Header(names, start, notices)


def separator_advice(separator: str) -> str:
    return f"If the separator is not {separator!r}, set data.separator"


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
