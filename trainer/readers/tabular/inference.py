"""Infers what a column holds from a sample of its training rows."""

import collections
import logging
import re
from collections.abc import Callable, Collection, Iterator

import numpy as np
import pyarrow as pa

from trainer.errors import DataError
from trainer.readers.labels import MISSING, plain_label, split_items
from trainer.readers.tabular.cells import Training, override
from trainer.readers.tabular.terms import LIST_SEPARATORS
from trainer.readers.tabular.texts import Packed, count_texts
from trainer.readers.tabular.values import NO_NUMBER, is_number, read_number, vector_items

log = logging.getLogger("trainer")

# Digits with the marks that spreadsheets put around them, as in 1,5 or $1,200 or 12%.
_AMOUNT = re.compile(
    r"[-+(]?[$€£]? ?-?(?:[0-9]+(?:[,.'\s][0-9]{3})*(?:[.,][0-9]+)?|(?i:inf|infinity)) ?[%$€£)-]?"
)
_WITH_UNIT = re.compile(r"-?[0-9][0-9.,]* ?([^\W\d_]{1,5})")
_THOUSANDS = re.compile(r"-?[1-9][0-9]{0,2}[.,][0-9]{3}")
_WHOLE = re.compile(r"-?[0-9]+(?:\.0+)?")
_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_MOMENT = re.compile(
    rf"(?:\d{{4}}[-/]\d\d[-/]\d\d|\d\d?[-./]\d\d?[-./]\d{{4}}|\d\d?/\d\d?/\d\d"
    rf"|(?:\d\d?[- ]{_MONTH}|{_MONTH} \d\d?),?[- ]\d\d(?:\d\d)?)"
    r"(?:,?[ T]\d\d?:\d\d[-+:.0-9 A-Z]*)?"
)
_LIST = re.compile(r"\[(?:[-0-9'\"\s[{].*)?\]", re.DOTALL)
_RECORDS = re.compile(r"""(?:\["?[\[({]|\{(?:['"]|\}))""")
# Thai, Lao, Burmese, Khmer, Japanese and Chinese.
_UNSPACED = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u4e00-\u9fff]{8}")
# What pandas and R's readr call row numbers that they have read back.
_INDEX_NAME = re.compile(r"Unnamed: [0-9]+(?:\.[0-9]+)?|__index_level_[0-9]+__|\.\.\.[0-9]+")
# These are matched against a name's words.
_NO_COUNT = r"(?!(?:n|num|number|count) |.* (?:of|per|by) )(?:.* )?"
_ID_NAME = re.compile(_NO_COUNT + r"(?:user|item|movie|[gu]?u)?ids?|id .*")
_CODE_NAME = re.compile(_NO_COUNT + r"(?:(?:zip|post)?code|zip|sku)|user|item|movie")
_MOST_PHRASES = 200  # Short phrases that keep coming back are categories, such as Plan A.
_FEW_COLUMNS = 4  # In a table of no more, one column may be meant to decide the label.
_NEVER_REPEATS = "has another value in every row"
_SAMPLE_TEXTS = 1000
_SPREADSHEET_DIGITS = 15
_FEWEST_ROWS = 10  # In fewer, a pattern may well be a coincidence.
_FEWEST_TO_REPEAT = 50  # In fewer, ordinary values may all differ.


class Column:
    def __init__(self, training: Training, name: str) -> None:
        self.training, self.frame, self.name = training, training.frame, name
        self.counts = _sample(training, name)
        self.filled = {c: n for c, n in self.counts.items() if c.casefold() not in NO_NUMBER}
        self._filled_rows = max(sum(self.filled.values()), 1)
        self._is_typed_category = name in self.frame.first.parsed.categories
        self._is_named_id = bool(_ID_NAME.fullmatch(_words(name)))
        self._is_named_code = self._is_named_id or bool(_CODE_NAME.fullmatch(_words(name)))

    def infer_role(self, label: str) -> str:
        """Return the column's role. A surprising one is logged, with the key that overrides it."""
        role = self._role_by_cells()
        are_whole = role == "id" and self._share(_WHOLE.fullmatch) == 1
        if role != "ignore" and (reason := self._reason_to_leave_out(role, label)):
            useful = "numeric" if are_whole and not self._is_named_id else role
            useful = "text" if role == "categorical" and reason == _NEVER_REPEATS else useful
            self._log_finding(logging.WARNING, f"{reason}, so it is left out. To use it", useful)
            return "ignore"
        is_settled = self._is_named_code or self._is_typed_category
        if role == "id":
            other = "numeric" if are_whole else "categorical"
            self._log_finding(logging.INFO, "is taken for identifiers. If it holds none", other)
        elif not is_settled and (doubt := self._misreading(role)):
            problem, other = doubt
            raise DataError(
                f"{self.frame.name}: the column {self.name!r} {problem}. If it is right as it is, "
                f"add {override(self.name, other)}"
            )
        return role

    def _role_by_cells(self) -> str:
        words = [cell for cell in self.counts if cell.casefold() not in MISSING]
        if self._are_numbers():
            if len(self.filled) == 1 < len(self.counts):  # As numbers, all would take the mean.
                return "categorical"
            if self._are_numeric_codes():
                return "id"
            return "categorical" if self._is_typed_category else "numeric"
        if not words:
            return "ignore"
        if self._share(_LIST.fullmatch) > 0.9:
            return self._role_of_lists()
        if self._share(_RECORDS.match) > 0.9 or self._share(_MOMENT.fullmatch) > 0.9:
            return "categorical"
        if self._are_joined_lists():
            return "multi"
        are_phrases = len(words) <= min(_MOST_PHRASES, self._filled_rows / 5)
        if _mean_words(words) >= (4 if are_phrases else 2):
            return "text"
        if len(self.filled) > self.counts.total() / 2 and self.is_unspaced():
            return "text"
        return "id" if self._is_named_id or _are_codes(self.filled) else "categorical"

    def _are_joined_lists(self) -> bool:
        """Detect lists such as a|b. Commas have other uses, so their items must recombine often."""
        if self._share(re.compile("[|^;]").search) > 0.2:
            return _mean_words(self._items("|^;")) < 3
        has_commas = self._share(re.compile(",").search) > 0.2
        return has_commas and len(self._items(",")) < 0.8 * len(self.filled)

    def _are_numbers(self) -> bool:
        """Detect numbers. A few other cells are probably mistakes, which `Numeric` will report."""
        total = sum(self.filled.values())
        others = [rows for cell, rows in self.filled.items() if not self._is_amount(cell)]
        if len(self.filled) <= _FEWEST_TO_REPEAT and max(others, default=0) >= _FEWEST_ROWS:
            return False  # A scale with a word on it, such as 0, 1, 2 and 3+.
        return sum(others) <= max(1, total / 10) and sum(others) < total / 2

    def _is_amount(self, cell: str) -> bool:
        is_read = read_number(cell, self.frame.spelling.decimal) is not None
        return is_read or bool(_AMOUNT.fullmatch(cell))

    def _are_numeric_codes(self) -> bool:
        """Detect whole numbers that are codes, by the column's name, leading zeros or length."""
        if self._share(re.compile(rf"{_WHOLE.pattern}|[0-9.,]+[eE]\+?\d\d").fullmatch) < 0.9:
            return False
        long = [cell for cell in self.filled if re.fullmatch(r"[0-9]{16,}", cell)]
        most_digits = max((len(cell.rstrip("0")) for cell in long), default=0)
        if len(long) > _FEWEST_ROWS and most_digits == _SPREADSHEET_DIGITS:
            raise DataError(
                f"{self.frame.name}: the numbers in {self.name!r} end in zeros after 15 digits, as "
                f"{long[0]} does, so a spreadsheet has cut them; export the column again, as text. "
                f"If they are amounts, add {override(self.name, 'numeric')}"
            )
        with_zeros = self._share(re.compile("0[0-9]+").fullmatch)
        is_padded = with_zeros > (0 if len(set(map(len, self.filled))) == 1 else 0.05)
        return self._is_named_code or is_padded or len(long) > len(self.filled) / 2

    def _role_of_lists(self) -> str:
        lists = [items for items in map(vector_items, self.filled) if items]
        items = {item for each in lists[:100] for item in each if item.casefold() not in NO_NUMBER}
        are_numbers = all(is_number(item, ".") for item in items) and not self._is_named_id
        are_floats = are_numbers and not all(item.lstrip("-").isdigit() for item in items)
        # A few of another length are more likely mistakes, which `Vector` will report.
        commonest = max(collections.Counter(map(len, lists)).values(), default=0)
        return "vector" if are_floats and commonest > 0.9 * len(lists) else "multi"

    def _items(self, separators: str) -> set[str]:
        return {item for cell in self.filled for item in split_items(cell, separators) if item}

    def _share(self, fits: Callable[[str], object]) -> float:
        return sum(map(self.filled.__getitem__, filter(fits, self.filled))) / self._filled_rows

    def _reason_to_leave_out(self, role: str, label: str) -> str | None:
        if _INDEX_NAME.fullmatch(self.name) or self._counts_rows():
            return "counts the rows, and may give their order away"
        if self._share(_MOMENT.fullmatch) > 0.9:
            return "holds dates or times, of which later rows will have new ones"
        if self._share(_RECORDS.match) > 0.9:
            return "holds records or lists of lists"
        if role == "multi" and self._share(re.compile(r'\[[\s"]*-?\d+\.\d*[1-9]').match) > 0.9:
            return "holds lists of numbers that differ in length"
        if self._copies_label(label):
            return "is a copy of the label"
        if role in ("id", "categorical") and self._never_repeats():
            return _NEVER_REPEATS
        return None

    def _counts_rows(self) -> bool:
        """Return whether the column rises by one in each file, or otherwise numbers the rows."""
        if len(self.frame) < _FEWEST_ROWS or self._share(_WHOLE.fullmatch) < 1:
            return False
        if "year" in _words(self.name).split():  # A table may well have one row for each.
            return False
        if any(counts.max() > 1 for _, counts in self.training.counted(self.name)):
            return False
        blocks = [texts.numbers()[codes] for texts, codes in self.frame.column(self.name)]
        numbers = np.concatenate(blocks)
        if np.count_nonzero(np.diff(numbers) != 1) < len(self.frame.parts):
            return bool(np.isfinite(numbers).all())
        is_dense = len(numbers) >= _FEWEST_TO_REPEAT and np.ptp(numbers) < 2 * len(numbers)
        return bool(is_dense and len(np.unique(numbers)) == len(numbers))

    def _copies_label(self, label: str) -> bool:
        """Return whether the column has the label's values, or one value for each label."""
        is_named = set(_words(label).split()) <= set(_words(self.name).split())
        may_recode = is_named or len(self.frame.first.header) > _FEW_COLUMNS
        may_recode &= len(self.filled) <= self.counts.total() / _FEWEST_ROWS
        labels, cells = dict[str, str](), dict[str, str]()
        for own, theirs in self._pairs_with(label):
            if own != theirs and not may_recode:
                return False
            if labels.setdefault(own, theirs) != theirs or cells.setdefault(theirs, own) != own:
                return False
        return len(labels) > 1 and len(self.frame) >= 2 * _FEWEST_ROWS

    def _pairs_with(self, label: str) -> Iterator[tuple[str, str]]:
        """Yield the pairs of this column's cell and the label that occur, block by block."""
        for block in self.frame.blocks:
            own, theirs = block.cells(self.name), block.cells(label)
            for rows in (slice(_FEWEST_ROWS), slice(None)):  # The first few nearly always tell.
                pairs = np.unique(np.stack([own.codes[rows], theirs.codes[rows]]), axis=1)
                cells = own.texts.take(pairs[0]).strings, theirs.texts.take(pairs[1]).strings
                for cell, other in zip(*cells, strict=True):
                    if cell:
                        yield plain_label(cell), plain_label(other)

    def _never_repeats(self) -> bool:
        if len(self.filled) < _FEWEST_TO_REPEAT or sum(self.filled.values()) > len(self.filled):
            return False
        counted = self.training.counted(self.name)
        texts, counts = count_texts((Packed.from_arrow(t.array), n) for t, n in counted)
        filled = counts[~texts.are_empty()]
        return len(filled) > 0.99 * filled.sum()

    def _misreading(self, role: str) -> tuple[str, str] | None:
        """Return why `role` would misread the column's numbers, and a role that settles it."""
        if role == "numeric":
            marked = [cell for cell in self.filled if not cell.lstrip("-").isdigit()]
            are_grouped = len(marked) > _FEWEST_ROWS and all(map(_THOUSANDS.fullmatch, marked))
            if are_grouped and self._share(re.compile("-?[1-9][0-9]{2}").fullmatch) > 0.02:
                return f"seems to have thousands separators, as in {marked[0]}; remove them", role
        elif len(self.filled) > _FEWEST_TO_REPEAT:
            words = [cell for cell in self.filled if not self._is_amount(cell)]
            if 0 < len(words) <= 3 and self._share(self._is_amount) > 0.5:
                return f"holds {words[0]!r:.40} beside numbers; empty such cells", "categorical"
            units = {found and found[1] for found in map(_WITH_UNIT.fullmatch, words)}
            if len(units) == 1 and all(units):
                return f"holds amounts with a unit, as in {words[0]}; remove it", "categorical"
        return None

    def is_unspaced(self) -> bool:
        """Return whether the column is text in a script that has no spaces between words."""
        return self._share(_UNSPACED.search) > 0.2

    def list_separator(self) -> str | None:
        """Return what separates the items of the column's lists, if it is no usual separator."""
        joined = "".join(self.filled)
        if any(mark in joined for mark in "[" + LIST_SEPARATORS):
            return None
        if mark := next((mark for mark in "^\1\2\3" if mark in joined), None):
            log.info(f"{self.frame.name}: the lists in {self.name!r} are split at {mark!r}")
            return mark
        for mark in " \t/:+#~&":
            if self._share(re.compile(re.escape(mark)).search) > 0.2:
                raise DataError(
                    f"{self.frame.name}: each list in {self.name!r} would have one item. If "
                    f"{mark!r} separates them, add \"data.list_separator='{mark}'\"; if not, "
                    "\"data.list_separator='|'\""
                )
        return None

    def padded_width(self) -> int:
        """Return how many digits each cell has if they are padded with zeros, or else 0."""
        widths = {len(cell) if cell.isdigit() else 0 for cell in self.filled}
        return max(widths) if len(widths) == 1 and min(self.filled).startswith("0") else 0

    def lists_identifiers(self, separator: str | None) -> bool:
        return self._is_named_id or _are_codes(self._items(separator or LIST_SEPARATORS))

    def _log_finding(self, level: int, finding: str, role: str) -> None:
        key = override(self.name, role)
        log.log(level, f"{self.frame.name}: the column {self.name!r} {finding}, add {key}")


def _sample(training: Training, name: str) -> collections.Counter[str]:
    """Count each block's first texts, which include its commonest, and others from all over it."""
    counts = collections.Counter[str]()
    for texts, repeats in training.counted(name):
        most = _SAMPLE_TEXTS // (10 if pa.types.is_nested(texts.values.type) else 1)
        half = max(most // len(training.frame.blocks) // 2, 10)
        present = np.flatnonzero(repeats)
        chosen = np.concatenate([present[:half], present[half :: len(present) // half + 1]])
        chosen = present if len(present) <= 2 * half else chosen
        for text, rows in zip(texts.take(chosen).strings, repeats[chosen].tolist(), strict=True):
            counts[text] += rows
    return counts


def _mean_words(texts: Collection[str]) -> float:
    return sum(len(text.split()) for text in texts) / max(len(texts), 1)


def _words(name: str) -> str:
    """Split a name such as userId, user_id or USER ID into lower-case words."""
    return " ".join(re.findall(r"[^\W_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name))).lower()


def _are_codes(texts: Collection[str]) -> bool:
    """Return whether case tells the texts apart, as in base 62 but not in Red, red and RED."""
    words = [text for text in texts if " " not in text]
    odd = [w for w in words if w not in (w.lower(), w.upper(), w.title(), w.capitalize())]
    has_twins = len({word.lower() for word in odd}) < len(odd)
    return has_twins or len(odd) > max(len(texts) / 3, 2 * _FEWEST_ROWS)
