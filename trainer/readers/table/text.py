"""A file of delimited text as pieces of whole lines, and those as records."""

import csv
import io
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from trainer.errors import DataError
from trainer.readers.table.dialect import Dialect
from trainer.readers.table.header import Record, separator_advice

MAX_CHARACTERS = 1 << 42
MAX_CELL = 1 << 24
ENCODING_REPAIR = ", or set data.encoding (Excel on Windows writes cp1252 or utf-16)"

_ESCAPE = re.compile(r"\\(.)", re.DOTALL)


class Text:
    def __init__(self, path: Path, stream: IO[str], dialect: Dialect) -> None:
        self.path, self._stream, self._dialect = path, stream, dialect
        self._lines = self._characters = 0
        self._require_within_limits(path.stat().st_size, 0)

    def read(self, size: int) -> tuple[int, str]:
        """The number of the next line, and whole lines from there: about `size` characters."""
        first = self._lines + 1
        start, end = self._stream.read(size), self._stream.readline(MAX_CELL)
        # Files that were joined end to end may each have begun with a byte-order mark.
        piece = (start + end).removeprefix("\ufeff").replace("\n\ufeff", "\n")
        self._characters += len(piece)
        self._require_within_limits(self._characters, len(start) - start.rfind("\n") - 1 + len(end))
        if (nul := piece.find("\0")) >= 0:
            line = first + piece.count("\n", 0, nul)
            raise DataError(
                f"{self.path}, line {line} holds a NUL character, so it is not "
                f"{self._dialect.encoding} text; save it as CSV in that encoding{ENCODING_REPAIR}"
            )
        self._lines += piece.count("\n")
        return first, piece

    def _require_within_limits(self, characters: int, on_a_line: int) -> None:
        if characters > MAX_CHARACTERS or on_a_line >= MAX_CELL:
            raise DataError(
                f"{self.path} is beyond the limits for a table's file, which are "
                f"{MAX_CHARACTERS:,} characters in all and {MAX_CELL:,} on a line"
            )

    def records(
        self, first: int, piece: str, settings: dict[str, Any], at_least: int = 0
    ) -> Iterator[Record]:
        """Those of the piece that was read last. It reads on to finish one, or to give enough."""
        csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL))
        own = io.StringIO(piece, newline="\n").readlines()
        lines: Iterable[str] = itertools.chain(own, iter(lambda: self.read(0)[1], ""))
        if settings.get("escapechar") and self._dialect.keeps_backslashes:
            lines = _with_backslashes_kept(lines, settings)
        guessed_quote = settings["delimiter"] == "\t" and self._dialect.quote is None
        reader, line = csv.reader(lines, **settings), first
        try:
            for count, cells in enumerate(reader, 1):
                following = first + reader.line_num
                may_be_rows = guessed_quote and following > line + 1
                if may_be_rows and any("\t" in cell and "\n" in cell for cell in cells):
                    raise DataError(
                        f"{self.path}, line {line}: quotation marks enclose what may be several "
                        "rows. If they are only text, set data.quote=none; if not, "
                        "data.quote=double"
                    )
                yield line, cells
                line = following
                if reader.line_num >= len(own) and count >= at_least:
                    return
        except csv.Error as error:
            raise DataError(
                f"{self.path}, line {line}: the quoting is broken ({error}); close the quotation "
                "and double any quotation mark inside it. If they are only text, set "
                f"data.quote=none. {separator_advice(settings['delimiter'])}"
            ) from None


def _with_backslashes_kept(lines: Iterable[str], settings: dict[str, Any]) -> Iterator[str]:
    """Python's reader would drop one that stands before an ordinary character."""
    special = ("\\", "\n", settings["quotechar"], settings["delimiter"])
    for line in lines:
        yield _ESCAPE.sub(lambda found: found[0] if found[1] in special else "\\" + found[0], line)
