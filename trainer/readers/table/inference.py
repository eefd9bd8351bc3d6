"""A column's role from its cells. Where the guess is unsafe, it says so and gives the override."""

import collections
import itertools
import logging
import re
import shlex
from collections.abc import Callable
from pathlib import Path

import numpy as np

from trainer.readers.labels import CODE, MISSING
from trainer.readers.table.cells import Table, Training
from trainer.readers.table.values import NO_NUMBER, is_infinite, is_number, list_items

log = logging.getLogger("trainer")

# Digits with the marks that spreadsheets put around them, as in 1,5 or $1,200 or 12%.
_AMOUNT = re.compile(r"[-+(]?[$€£]? ?-?[0-9]+(?:[,.'\s][0-9]{3})*(?:[.,][0-9]+)? ?[%$€£)-]?")
_WHOLE = re.compile(r"-?[0-9]+(?:\.0+)?")
_TIMESTAMP = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}[ T][0-9]{2}:[0-9]{2}[-+:.0-9 A-Z]*")
_DATE = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}|[0-9]{1,2}[./][0-9]{1,2}[./][0-9]{4}")
_NESTED = re.compile(r"\[(?:[-0-9'\"\s[{].*)?\]|\{(?:['\"].*)?\}", re.DOTALL)
# Thai, Lao, Burmese, Khmer, Japanese and Chinese.
_UNSPACED = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u4e00-\u9fff]{8}")
# What pandas and R's readr call row numbers that they have read back.
_INDEX_NAME = re.compile(r"Unnamed: [0-9]+(?:\.[0-9]+)?|__index_level_[0-9]+__|\.\.\.[0-9]+")
_COUNTER_NAMES = ("index", "level_0", "row_nr", "row.names", "rowid", "id", "X", "_c0")
_ID_NAME = re.compile(
    r"(?i:(?:^|[\W_])(?:id|code|zip|postcode|user|item|movie|sku)$|^(?:user|item|movie)id$)"
    r"|[a-z](?:Id|ID)$"
)
_MOST_TEXTS = 10_000  # A column that has more is judged by this many rows, spread evenly.
_FEWEST_TO_COUNT = 10  # Fewer numbers in a row may well be a coincidence.


class Column:
    def __init__(self, training: Training, name: str, decimal: str) -> None:
        self.table, self.name, self.decimal = training.table, name, decimal
        self.counts = _count_cells(training, name, _MOST_TEXTS)
        self.filled = {c: n for c, n in self.counts.items() if c.casefold() not in NO_NUMBER}

    def infer_role(self) -> str:
        role = self._role_by_cells()
        if role == "ignore":
            return role
        if kind := self._unfit_kind():
            fitting = "multi" if self._share(lambda cell: cell[0] == "[") > 0.9 else role
            self._warn(f"holds {kind}, so it is left out. To use it all the same", fitting)
            return "ignore"
        if role == "numeric":
            self._doubt_numbers()
        elif role == "categorical":
            self._doubt_categories()
        return role

    def _role_by_cells(self) -> str:
        counts = {c: n for c, n in self.counts.items() if c.casefold() not in MISSING}
        if self._are_numbers(self.filled, or_infinite=True):
            # One number and blanks are a flag. As a number, every row would take the mean.
            is_a_flag = len(self.filled) == 1 < len(self.counts)
            return "categorical" if is_a_flag else "numeric"
        if not counts:
            return "ignore"
        if self._are_numbers(counts):
            return "numeric"
        words = sum(len(cell.split()) for cell in counts)
        return "text" if words >= 2 * len(counts) else "categorical"

    def _are_numbers(self, counts: dict[str, int], or_infinite: bool = False) -> bool:
        """A few other cells among numbers are more likely mistakes, which `Numeric` will report."""
        total = sum(counts.values())
        others, allowed = 0, max(1, total / 10)
        for cell, count in counts.items():
            if not (self._is_amount(cell) or (or_infinite and is_infinite(cell))):
                others += count
            if others > allowed:
                return False
        return others < total / 2

    def _is_amount(self, cell: str) -> bool:
        return is_number(cell, self.decimal) or bool(_AMOUNT.fullmatch(cell))

    def _share(self, fits: Callable[[str], object]) -> float:
        fitting = sum(map(self.filled.__getitem__, filter(fits, self.filled)))
        return fitting / max(sum(self.filled.values()), 1)

    def _unfit_kind(self) -> str | None:
        is_a_counter = self.name in _COUNTER_NAMES and self._counts_rows()
        if is_a_counter or _INDEX_NAME.fullmatch(self.name):
            return "row numbers"
        if self._share(_TIMESTAMP.fullmatch) > 0.9:
            return "timestamps"
        if self._share(_NESTED.fullmatch) > 0.9:
            return "lists or records"
        return None

    def _counts_rows(self) -> bool:
        cells = self.table.cells(self.name)
        first = next(cells)
        if len(self.table) < _FEWEST_TO_COUNT or first not in ("0", "1"):
            return False
        return all(cell == str(n) for n, cell in enumerate(cells, int(first) + 1))

    def _doubt_numbers(self) -> None:
        if self._counts_rows():
            self._warn("counts the rows, and may give their order away. To leave it out", "ignore")
            return
        has_codes = self._share(CODE.fullmatch) > 0
        if (has_codes or _ID_NAME.search(self.name)) and self._share(_WHOLE.fullmatch) == 1:
            self._warn("is read as amounts, but looks like identifiers. If it is", "id")

    def _doubt_categories(self) -> None:
        amounts = [cell for cell in self.filled if self._is_amount(cell)]
        if len(amounts) > 10 and self._share(self._is_amount) > 0.5:
            others = [cell for cell in self.counts if cell and not self._is_amount(cell)]
            self._warn(
                f"is read as categories, since beside numbers it holds {others[0]!r:.40}. If it "
                "holds amounts, empty such cells and",
                "numeric",
            )
        elif self._share(_DATE.fullmatch) > 0.9:
            self._warn("holds dates, and no later one will be known. To leave it out", "ignore")
        elif self._share(_UNSPACED.search) > 0.5 and len(self.filled) > self.counts.total() / 2:
            self._warn("may be text with no spaces. If so, set data.char_ngrams and", "text")
        elif pair := self._merged_pair():
            self._warn(f"has {pair}, which count as one category. To keep them apart", "id")

    def _merged_pair(self) -> str | None:
        """Two cells that differ only in case, and not as Red, red and RED do."""
        seen: dict[str, str] = {}
        for cell in self.filled:
            other = seen.setdefault(cell.casefold(), cell)
            if other != cell and _has_odd_case(cell) and _has_odd_case(other):
                return f"{other!r:.40} and {cell!r:.40}"
        return None

    def _warn(self, finding: str, role: str) -> None:
        is_plain = re.fullmatch(r"[\w.]+", self.name, re.ASCII)
        pattern = self.name if is_plain else re.sub(r"[^\w.]", "?", self.name, flags=re.ASCII)
        override = shlex.quote(f"data.roles={{{pattern}:{role}}}")
        joint = " " if finding.endswith(" and") else ", "
        log.warning(f"{self.table.name}: the column {self.name!r} {finding}{joint}add {override}")


def _count_cells(training: Training, name: str, most: int) -> collections.Counter[str]:
    counts = collections.Counter[str]()
    for texts, repeats in training.counted(name):
        distinct = int(np.count_nonzero(repeats))
        if distinct <= most:
            for text, rows in zip(texts.strings, repeats.tolist(), strict=True):
                if rows:
                    counts[text] += rows
        if max(len(counts), distinct) > most:
            sample = _count_sample(training, name, most)
            # One with few texts may have missed what is filled in.
            return (
                sample if len(sample) > most / 100 else _count_cells(training, name, training.rows)
            )
    return counts


def _count_sample(training: Training, name: str, rows: int) -> collections.Counter[str]:
    counts, step = collections.Counter[str](), -(-training.rows // rows)
    for block in training.table.blocks:
        texts, codes = block.cells(name)
        counts.update(map(texts.string, codes[training.is_chosen[block.rows]][::step].tolist()))
    return counts


def _has_odd_case(cell: str) -> bool:
    is_ordinary = cell in (cell.lower(), cell.upper(), cell.title(), cell.capitalize())
    return not is_ordinary or any(map(str.isdigit, cell))


def warn_of_script(table: Table, name: str, has_characters: bool) -> None:
    """Of text whose words would not be found."""
    sample = list(itertools.islice(table.cells(name), 1000))
    if not has_characters and sum(bool(_UNSPACED.search(c)) for c in sample) > len(sample) / 5:
        log.warning(
            f"{table.name}: the column {name!r} seems to be written without spaces, so it has no "
            "words to go by. Add 'data.char_ngrams=[1,3]'"
        )


def warn_of_unsplit_lists(table: Table, name: str) -> None:
    sample = list(itertools.islice(table.cells(name), 1000))
    if any(" " in cell for cell in sample) and all(len(list_items(c, None)) < 2 for c in sample):
        log.warning(
            f"{table.name}: the lists in {name!r} seem to have one item each. If spaces separate "
            "them, add \"data.list_separator=' '\""
        )


def warn_of_partitions(table: Table) -> None:
    """Spark and DuckDB keep a partitioning column only in the names of folders, as city=Oslo."""
    folders = {name for part in table.parts for name in Path(part.path).parent.parts if "=" in name}
    keys = collections.Counter(name.partition("=")[0] for name in folders)
    for key in sorted(key for key, count in keys.items() if count > 1):
        if not table.parts[0].has(key):
            log.warning(
                f"{table.name}: {key!r} is only in the names of the folders, and is not read. To "
                "use it, write the table without partitioning by it"
            )
