"""From a file's own labels to class numbers, real values or label sets."""

import collections
import dataclasses
import functools
import logging
import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import scipy.sparse

from trainer.errors import DataError
from trainer.readers.columns import join_offsets, row_of
from trainer.readers.files import shorten
from trainer.sparse import SparseRows

log = logging.getLogger("trainer")

TASKS = {"classes": "classification", "values": "regression", "sets": "multilabel"}
MAX_DECLARED_LABELS = 1 << 25
NUMBER = re.compile(r"[+-]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?")
MISSING = frozenset(["", "?", "na", "n/a", "#n/a", "nan", "null", "none", "\\n"])
_CODE = re.compile(r"0[0-9]+|[+-]?[0-9]{16,}")  # As a number, 007 or a long id would lose digits.
_EXACT = 2.0**53


@dataclasses.dataclass
class Labels:
    """Row i has `values[offsets[i]:offsets[i + 1]]`: float64 numbers, or strings as objects."""

    offsets: np.ndarray
    values: np.ndarray
    name: str
    locate: Callable[[int], str]  # The file and line of a row.
    declared: range | None = None  # All labels, where the file says which there are.

    @classmethod
    def from_cells(
        cls, cells: Sequence[str], separator: str | None, name: str, locate: Callable[[int], str]
    ) -> Self:
        """One string for each row, holding a label or, with a separator, a set of them."""
        split = functools.cache(lambda cell: _split(cell, separator))
        rows = [split(cell) for cell in cells]
        values = np.array([label for row in rows for label in row], object)
        return cls(np.cumsum([0, *map(len, rows)]), values, name, locate)

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        first_rows = np.cumsum([0, *(len(part.offsets) - 1 for part in parts)])

        def locate(row: int) -> str:
            part = row_of(first_rows, row)
            return parts[part].locate(row - first_rows[part])

        values = [part.values for part in parts]
        if any(part.dtype == object for part in values):
            values = [np.array(list(map(_text, part)), object) for part in values]
        declared = [part.declared for part in parts if part.declared is not None]
        offsets = join_offsets([part.offsets for part in parts])
        widest = max(declared, key=len) if declared else None
        return cls(offsets, np.concatenate(values), parts[0].name, locate, widest)

    def fault(self, entry: int | np.integer, problem: str) -> DataError:
        where = self.locate(row_of(self.offsets, entry))
        return DataError(f"{where}: the label {_show(self.values[entry])} {problem}")


def fit_classes(labels: Labels, kind: str) -> list[Any] | None:
    """The distinct labels in order: ints if all are numbers, else strings. None for "values"."""
    _check_counts(labels, kind)
    if kind == "values":
        return None
    if kind == "sets" and labels.declared is not None:
        return list(labels.declared)
    texts = sorted(set(labels.values)) if labels.values.dtype == object else []
    if any(_CODE.fullmatch(text) or not NUMBER.fullmatch(text) for text in texts):
        classes: list[Any] = texts
        _check_texts(labels, texts, kind)
    else:
        numbers = _numbers(labels)
        if len(bad := np.flatnonzero((numbers != np.rint(numbers)) | (abs(numbers) >= _EXACT))):
            raise labels.fault(
                bad[0],
                "cannot name a class, which takes a whole number below 2**53. To predict real "
                f"values, {_choose('values')}",
            )
        classes = np.unique(numbers).astype(np.int64).tolist()
    rows = len(labels.offsets) - 1
    if not classes:
        raise DataError(f"{labels.name}: no row has a label; training needs labelled rows")
    if kind == "classes" and len(classes) == 1:
        raise DataError(
            f"{labels.name}: every row has the label {_show(classes[0])}, and classification "
            f"needs two classes. Add rows of another class or, for real values, {_choose('values')}"
        )
    if kind == "classes" and len(classes) > max(rows / 2, 50):
        log.warning(
            f"{labels.name} has {len(classes):,} classes in {rows:,} rows. If the labels are "
            f"amounts, {_choose('values')}"
        )
    return classes


def encode_labels(labels: Labels, kind: str, classes: list[Any] | None) -> np.ndarray | SparseRows:
    _check_counts(labels, kind)
    if classes is None:
        return _real_values(labels)
    if isinstance(classes[0], str):
        number_of = {label: number for number, label in enumerate(classes)}
        numbers = np.fromiter((number_of.get(_text(v), -1) for v in labels.values), np.int64)
        unseen = numbers < 0
    else:
        known, found = np.array(classes, np.float64), _numbers(labels)
        numbers = np.searchsorted(known[:-1], found)
        unseen = known[numbers] != found
    if unseen.any():
        listed = ", ".join(map(_show, classes[:10])) + (", ..." if len(classes) > 10 else "")
        raise labels.fault(
            unseen.argmax(),
            f"is not among the training file's labels ({listed}); spell every label as that file "
            "does, and drop rows of other classes",
        )
    if kind == "classes":
        return numbers
    arrays = np.ones(len(numbers), bool), numbers, np.array(labels.offsets)
    sets = scipy.sparse.csr_array(arrays, shape=(len(labels.offsets) - 1, len(classes)))
    sets.sum_duplicates()  # Of booleans, so a label given twice counts once.
    return SparseRows.from_scipy(sets)


def _real_values(labels: Labels) -> np.ndarray:
    with np.errstate(over="ignore"):
        values = _numbers(labels).astype(np.float32)
    if not (finite := np.isfinite(values)).all():
        raise labels.fault(
            finite.argmin(),
            "is not a number that float32 holds; write numbers as in 1234.5, or set a table's "
            f"data.decimal. If the labels name classes, {_choose('classes')}",
        )
    return values


def _numbers(labels: Labels) -> np.ndarray:
    """The labels as float64, with NaN for any that is not a number."""
    if labels.values.dtype != object:
        return labels.values
    return np.array([float(v) if NUMBER.fullmatch(v) else np.nan for v in labels.values])


def _check_counts(labels: Labels, kind: str) -> None:
    counts = np.diff(labels.offsets)
    if kind == "sets" or not len(bad := np.flatnonzero(counts != 1)):
        return
    where, count = labels.locate(bad[0]), counts[bad[0]]
    if count:
        raise DataError(
            f"{where}: the row has {count} labels, but task={TASKS[kind]} takes one. For sets of "
            f"labels, {_choose('sets')}"
        )
    raise DataError(
        f"{where}: the row has no label; give it one or drop it. If a row may have any number "
        f"of labels, {_choose('sets')}"
    )


def _check_texts(labels: Labels, texts: list[str], kind: str) -> None:
    """Catch text labels that would train without complaint, but not as the user means."""

    def first(text: str) -> np.integer:
        return (labels.values == text).argmax()

    known, words = set(texts), [text for text in texts if not NUMBER.fullmatch(text)]
    if len(words) == 1 < len(texts) - 1 and (
        words[0].casefold() in MISSING or np.count_nonzero(labels.values == words[0]) == 1
    ):
        raise labels.fault(
            first(words[0]),
            "is the only one that is not a number; correct it or drop that row. If it is a class, "
            "give it a number too",
        )
    for word in words:
        parts = [part.strip() for part in re.split("[,;|]", word)]
        if len(parts) > 1 and all(part in known or NUMBER.fullmatch(part) for part in parts):
            repair = (
                "separate them with commas or, in a table, set data.label_separator"
                if kind == "sets"
                else f"for sets of labels, {_choose('sets')}. If it is an amount, "
                f"{_choose('values')}"
            )
            raise labels.fault(first(word), f"looks like several labels in one; {repair}")
    rare = [text for text, count in collections.Counter(labels.values).items() if count == 1]
    if kind == "classes" and rare == [labels.values[0]]:
        log.warning(labels.fault(0, "is in no other row; if the row is a title, remove it"))
    spellings: dict[str, str] = {}
    for word in words:
        spelling = unicodedata.normalize("NFKC", word).casefold().rstrip(".")
        # Single letters may well be classes in both cases.
        if len(spelling) > 1 and (other := spellings.setdefault(spelling, word)) != word:
            error = labels.fault(
                first(word),
                f"is spelled almost like {_show(other)}; spell them alike if they mean the same, "
                "or else rename one",
            )
            if kind == "classes":
                raise error
            log.warning(error)  # Free-form tags are seldom tidy.
            break


def _split(cell: str, separator: str | None) -> list[str]:
    cell = unicodedata.normalize("NFC", cell.strip())
    if separator is None:
        parts = [cell]
    elif cell.startswith("[") and cell.endswith("]"):  # A list, as Python or JSON writes it.
        parts = [part.strip().strip("'\"") for part in cell[1:-1].split(separator)]
    else:
        parts = [part.strip() for part in cell.split(separator)]
    return [part for part in parts if part]


def _choose(kind: str) -> str:
    return f'use task={TASKS[kind]} (labels="{kind}" in Python)'


def _text(label: Any) -> str:
    return label if isinstance(label, str) else repr(float(label)).removesuffix(".0")


def _show(label: Any) -> str:
    return shorten(label) if isinstance(label, str) else _text(label)
