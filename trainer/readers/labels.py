"""Parses a file's labels, and encodes them as class numbers, real values or label sets."""

import ast
import contextlib
import dataclasses
import json
import logging
import re
import unicodedata
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import scipy.sparse

from trainer.errors import DataError
from trainer.readers.columns import join_offsets, row_of
from trainer.readers.files import shorten
from trainer.sparse import SparseRows
from trainer.sparse.dataset import FLOAT32_MAX

log = logging.getLogger("trainer")

TASKS = {
    "classes": "classification",
    "values": "regression",
    "sets": "multilabel",
    "grades": "ranking",
}
REAL_KINDS = ("values", "grades")  # These have no classes.
MAX_DECLARED_LABELS = 1 << 25
NUMBER = re.compile(r"[+-]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?")
MISSING = frozenset(["", "?", "na", "n/a", "#n/a", "nan", "null", "none", "\\n"])
CODE = re.compile(r"0[0-9]+|[+-]?[0-9]{16,}")  # As a number, 007 or a long id would lose digits.
TRUTHS = {"true": "1", "false": "0"}
# A whole number as pandas or R saves a float.
_WHOLE_FLOAT = re.compile(r"-?(?:0|[1-9][0-9]{0,14})\.0+|[1-9]e\+(?:0[5-9]|1[0-4])")
_COMMA_IN_PROSE = re.compile(r", [^\d\s]")
_QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_DECIMAL = r"[+-]?[0-9]+(?:\.[0-9]*)?"
_ITEM = re.compile(rf"(?:np\.\w+\()?({_QUOTED}|{_DECIMAL})\)?(?:[\s,]++|\Z)", re.DOTALL)
_WRAPPED = re.compile(r"\[(.*)\]|\{(.*)\}|(?:c|set|list|character)?\((.*)\)", re.DOTALL)


@dataclasses.dataclass
class Labels:
    """A file's labels. Row i has `values[offsets[i]:offsets[i + 1]]`."""

    offsets: np.ndarray
    values: np.ndarray  # float64 numbers, or indices into `texts`.
    name: str
    locate: Callable[[int], str]  # The file and line of a row.
    declared: range | None = None  # All labels, where the file says which there are.
    texts: list[str] | None = None  # Sorted and distinct.
    weights: np.ndarray | None = None  # One for each row.
    groups: np.ndarray | None = None  # Each row's query, by a number.

    @classmethod
    def from_cells(
        cls,
        cells: Sequence[str],
        separator: str | None,
        name: str,
        locate: Callable[[int], str],
        parses_lists: bool = True,
        are_ids: bool = False,
    ) -> Self:
        """Parse one string for each row, holding a label or, with a separator, a set of them."""
        rules = separator, parses_lists, are_ids
        split = {cell: split_labels(cell, *rules) for cell in dict.fromkeys(cells)}
        texts = sorted({label for labels in split.values() for label in labels})
        places = {text: place for place, text in enumerate(texts)}
        rows = [split[cell] for cell in cells]
        values = np.array([places[label] for row in rows for label in row], np.int32)
        return cls(np.cumsum([0, *map(len, rows)]), values, name, locate, texts=texts)

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        first_rows = np.cumsum([0, *(len(part.offsets) - 1 for part in parts)])
        locators = [part.locate for part in parts]

        def locate(row: int) -> str:
            part = row_of(first_rows, row)
            return locators[part](row - first_rows[part])

        values, texts = [part.values for part in parts], None
        if any(part.texts is not None for part in parts):
            coded = [part.as_texts() for part in parts]
            texts = sorted({text for own, _ in coded for text in own})
            places = {text: place for place, text in enumerate(texts)}
            values = [np.array([places[t] for t in own], np.int32)[codes] for own, codes in coded]
        declared = [part.declared for part in parts if part.declared is not None]
        offsets = join_offsets([part.offsets for part in parts])
        widest = max(declared, key=len) if declared else None
        return cls(offsets, np.concatenate(values), parts[0].name, locate, widest, texts)

    def as_texts(self) -> tuple[list[str], np.ndarray]:
        """Return the distinct labels as strings, and each entry's index among them."""
        if self.texts is not None:
            return self.texts, self.values
        distinct, places = np.unique(self.values, return_inverse=True)
        return list(map(_text, distinct)), places

    def one_for_each_row(self) -> np.ndarray | None:
        return self.values if (np.diff(self.offsets) == 1).all() else None

    def fault(self, entry: int | np.integer, problem: str) -> DataError:
        where = self.locate(row_of(self.offsets, entry))
        label = self.values[entry] if self.texts is None else self.texts[self.values[entry]]
        return DataError(f"{where}: the label {show(label)} {problem}")


def are_soft(labels: Labels) -> bool:
    """Return whether the labels are probabilities: all from 0 to 1, and not only those two."""
    numbers = labels.values if labels.texts is None else _numbers_in(labels.texts)
    are_within = len(numbers) > 0 and numbers.min() >= 0 and numbers.max() <= 1
    return bool(are_within and ((numbers > 0) & (numbers < 1)).any())


def refuse_stray_rate(labels: Labels) -> None:
    """Refuse an outlier among probabilities, or a valid one would be blamed for being no class."""
    numbers = as_numbers(labels)
    is_outside, is_between = (numbers < 0) | (numbers > 1), (numbers > 0) & (numbers < 1)
    if 0 < is_outside.sum() < is_between.sum() / 10 and np.isfinite(numbers).all():
        raise labels.fault(
            is_outside.argmax(),
            "is outside 0 to 1, where the others lie. If they are probabilities, correct it; if "
            f"not, {choose_task('values')}",
        )


def class_numbers(labels: Labels, classes: list[Any], are_ids: bool = False) -> np.ndarray:
    """Return each label's index among the classes, or -1."""
    if labels.texts is None and not isinstance(classes[0], str):
        known = np.array(classes, np.float64)
        order = np.argsort(known)
        numbers = order[np.searchsorted(known[order][:-1], labels.values)]
        return np.where(known[numbers] == labels.values, numbers, -1)
    texts, places = labels.as_texts()
    finder = IdFinder(classes) if are_ids else _class_finder(classes)
    return np.fromiter(map(finder, texts), np.int64, len(texts))[places]


class IdFinder:
    """Finds an identifier's index among the classes, or -1. Letter case tells two apart."""

    def __init__(self, classes: Sequence[Any]) -> None:
        self._numbers = {plain_id(str(name)): number for number, name in enumerate(classes)}

    def __call__(self, text: str) -> int:
        return self._numbers.get(plain_id(text), -1)


def plain_id(text: str) -> str:
    """Spell 12.0 as 12. Any other identifier stays as it is, even if it looks like a number."""
    return str(int(float(text))) if _WHOLE_FLOAT.fullmatch(text) else text


def _class_finder(classes: list[Any]) -> Callable[[str], int]:
    """Return a function from any spelling of a label to its index among the classes, or to -1."""
    exact = {str(name): number for number, name in enumerate(classes)}
    similar: dict[str, int] = {}
    for name, number in exact.items():
        similar[plain_label(name)] = -1 if plain_label(name) in similar else number
    are_numbers = not isinstance(classes[0], str)

    def number_of(text: str) -> int:
        if are_numbers and NUMBER.fullmatch(text):
            text = _text(float(text) + 0)
        return exact.get(text, similar.get(plain_label(text), -1))

    return number_of


def plain_label(label: str) -> str:
    """Normalise the ways in which programs spell a label, so that True, TRUE, 1 and 1.0 match."""
    if NUMBER.fullmatch(label) and not CODE.fullmatch(label):
        return _text(float(label))
    return TRUTHS.get(label.casefold(), label.casefold())


def encode_labels(
    labels: Labels, kind: str, classes: list[Any] | None, are_ids: bool = False
) -> tuple[np.ndarray | SparseRows, np.ndarray | None]:
    """Return the targets and, if label sets hold unknown labels, how many each row has."""
    check_counts(labels, kind)
    if kind == "grades":
        return _grades(labels), None
    if classes is None or (kind == "classes" and classes == [0, 1] and are_soft(labels)):
        return _real_values(labels), None
    numbers = class_numbers(labels, classes, are_ids)
    unseen = numbers < 0
    listed = ", ".join(map(show, classes[:10])) + (", ..." if len(classes) > 10 else "")
    problem = f"is not among the training file's labels ({listed})"
    if unseen.any() and (kind == "classes" or (unseen.all() and not are_ids)):
        refuse_stray_rate(labels)
        raise labels.fault(
            unseen.argmax(),
            f"{problem}; spell every label as that file does, and drop rows of other classes, or "
            "train a new model, with all of them in data.classes or with data.refit=true",
        )
    if kind == "classes":
        return numbers, None

    offsets = np.array(labels.offsets)
    missed = None
    if unseen.any():
        note = f"{problem}. All {np.count_nonzero(unseen):,} such label(s) count as missed"
        log.warning(labels.fault(unseen.argmax(), note))
        before = np.searchsorted(np.flatnonzero(unseen), offsets)
        missed, offsets, numbers = np.diff(before), offsets - before, numbers[~unseen]
    arrays = np.ones(len(numbers), bool), numbers, offsets
    sets = scipy.sparse.csr_array(arrays, shape=(len(offsets) - 1, len(classes)))
    sets.sum_duplicates()  # Of booleans, so a label given twice counts once.
    return SparseRows.from_scipy(sets), missed


def _real_values(labels: Labels) -> np.ndarray:
    with np.errstate(over="ignore"):
        values = as_numbers(labels).astype(np.float32)
    if not (finite := np.isfinite(values)).all():
        raise labels.fault(
            finite.argmin(),
            "is not a number that float32 holds; write numbers as in 1234.5, or set a table's "
            f"data.decimal. If the labels name classes, {choose_task('classes')}",
        )
    return values


def _grades(labels: Labels) -> np.ndarray:
    grades = as_numbers(labels)
    if not (is_grade := (grades >= 0) & (grades <= FLOAT32_MAX)).all():
        raise labels.fault(
            is_grade.argmin(),
            "is no grade of relevance; give 0 to a row that is not relevant, more to better ones",
        )
    return grades.astype(np.float32)


def as_numbers(labels: Labels) -> np.ndarray:
    """Return the labels as float64, with NaN for any that is not a number."""
    return labels.values if labels.texts is None else _numbers_in(labels.texts)[labels.values]


def _numbers_in(texts: list[str]) -> np.ndarray:
    return np.array([float(text) if NUMBER.fullmatch(text) else np.nan for text in texts])


def check_counts(labels: Labels, kind: str) -> None:
    counts = np.diff(labels.offsets)
    if kind == "sets" or not len(bad := np.flatnonzero(counts != 1)):
        return
    where, count = labels.locate(bad[0]), counts[bad[0]]
    if count:
        raise DataError(
            f"{where}: the row has {count} labels, but task={TASKS[kind]} takes one. For sets of "
            f"labels, {choose_task('sets')}"
        )
    raise DataError(
        f"{where}: the row has no label; give it one or drop it. If a row may have any number "
        f"of labels, {choose_task('sets')}"
    )


def choose_task(kind: str) -> str:
    return f'use task={TASKS[kind]} (labels="{kind}" in Python)'


def _text(label: Any) -> str:
    return label if isinstance(label, str) else repr(float(label)).removesuffix(".0")


def show(label: Any) -> str:
    return shorten(label) if isinstance(label, str) else _text(label)


def split_labels(
    cell: str, separator: str | None, parses_lists: bool, are_ids: bool = False
) -> list[str]:
    """Split a cell into its labels. With no separator, the cell is one label."""
    cell = cell.strip()
    if separator is None:
        parts = [cell]
    elif parses_lists and (items := _literal_items(cell)) is not None:
        parts = [item.strip() for item in items]
    elif cell.startswith("[") and cell.endswith("]") and not are_ids:  # [REC] is a title.
        parts = [part.strip().strip("'\"") for part in cell[1:-1].split(separator)]
    else:
        parts = [part.strip() for part in cell.split(separator)]
    return [unicodedata.normalize("NFC", part) for part in parts if part]


def may_be_one_name(cell: str, separator: str) -> bool:
    """Return whether a cell that would be split may be a name, like [a, b] or "Matrix, The"."""
    has_brackets = cell.startswith("[") and cell.endswith("]")
    is_prose = separator == "," and bool(_COMMA_IN_PROSE.search(cell))
    return (has_brackets or is_prose) and separator in cell and _literal_items(cell) is None


def split_items(cell: str, separators: str) -> list[str]:
    """Return the items of a list literal, or else split the cell at any of the separators."""
    items = _literal_items(cell)
    if items is None:
        has_brackets = cell.startswith("[") and cell.endswith("]")
        items = re.split(f"[{re.escape(separators)}]", cell[1:-1] if has_brackets else cell)
    return [item.strip() for item in items]


def _literal_items(cell: str) -> list[str] | None:
    """Parse a Python, NumPy, JSON or R collection of quoted texts or numbers, or return None."""
    if cell == "character(0)":
        return []
    if not (wrapped := _WRAPPED.fullmatch(cell)):
        return None
    inside = next(group for group in wrapped.groups() if group is not None).strip()
    items, position = [], 0
    while position < len(inside):
        if not (item := _ITEM.match(inside, position)):
            return None
        items.append(_unquoted(item[1]))
        position = item.end()
    return items


def _unquoted(item: str) -> str:
    if item[0] not in "'\"":
        return item
    if "\\" in item:
        with contextlib.suppress(ValueError):
            return json.loads(item)
        with contextlib.suppress(ValueError, SyntaxError), warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(item)
    return item[1:-1]
