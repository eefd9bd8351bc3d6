"""From a file's own labels to class numbers, real values or label sets."""

import dataclasses
import functools
import logging
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import scipy.sparse

from trainer.errors import DataError
from trainer.readers.columns import join_offsets, row_of
from trainer.readers.files import shorten
from trainer.readers.label_cells import split_labels
from trainer.sparse import SparseRows

log = logging.getLogger("trainer")

TASKS = {"classes": "classification", "values": "regression", "sets": "multilabel"}
MAX_DECLARED_LABELS = 1 << 25
NUMBER = re.compile(r"[+-]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?")
MISSING = frozenset(["", "?", "na", "n/a", "#n/a", "nan", "null", "none", "\\n"])
CODE = re.compile(r"0[0-9]+|[+-]?[0-9]{16,}")  # As a number, 007 or a long id would lose digits.
TRUTHS = {"true": "1", "false": "0"}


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
        cls,
        cells: Sequence[str],
        separator: str | None,
        name: str,
        locate: Callable[[int], str],
        rules: int = 1,
    ) -> Self:
        """One string for each row, holding a label or, with a separator, a set of them."""
        split = functools.cache(lambda cell: split_labels(cell, separator, rules))
        rows = [split(cell) for cell in cells]
        if (
            rules == 1
            and separator
            and rows[:100] != [split_labels(c, separator, 2) for c in cells[:100]]
        ):
            log.warning(
                f"{name}: its lists of labels are misread. For a new model, set data.rules=2"
            )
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

    def one_for_each_row(self) -> np.ndarray | None:
        return self.values if (np.diff(self.offsets) == 1).all() else None

    def fault(self, entry: int | np.integer, problem: str) -> DataError:
        where = self.locate(row_of(self.offsets, entry))
        return DataError(f"{where}: the label {show(self.values[entry])} {problem}")


def class_numbers(labels: Labels, classes: list[Any]) -> np.ndarray:
    """Each label's place among the classes, or -1."""
    if labels.values.dtype != object and not isinstance(classes[0], str):
        known = np.array(classes, np.float64)
        order = np.argsort(known)
        numbers = order[np.searchsorted(known[order][:-1], labels.values)]
        return np.where(known[numbers] == labels.values, numbers, -1)
    exact = {str(name): number for number, name in enumerate(classes)}
    similar: dict[str, int] = {}
    for name, number in exact.items():
        similar[_plain(name)] = -1 if _plain(name) in similar else number
    are_numbers = not isinstance(classes[0], str)

    @functools.cache
    def number_of(label: Any) -> int:
        text = _text(label)
        if are_numbers and NUMBER.fullmatch(text):
            text = _text(float(text) + 0)
        return exact.get(text, similar.get(_plain(text), -1))

    return np.fromiter(map(number_of, labels.values), np.int64, len(labels.values))


def _plain(label: str) -> str:
    """What stays of a label when another program writes it: True is TRUE is 1 is 1.0."""
    if NUMBER.fullmatch(label) and not CODE.fullmatch(label):
        return _text(float(label))
    return TRUTHS.get(label.casefold(), label.casefold())


class Targets(NamedTuple):
    values: np.ndarray | SparseRows
    unseen: np.ndarray | None = None  # For label sets: each row's labels that are no class.


def encode_labels(labels: Labels, kind: str, classes: list[Any] | None) -> Targets:
    check_counts(labels, kind)
    if classes is None:
        return Targets(_real_values(labels))
    numbers = class_numbers(labels, classes)
    unseen = numbers < 0
    listed = ", ".join(map(show, classes[:10])) + (", ..." if len(classes) > 10 else "")
    problem = f"is not among the training file's labels ({listed})"
    if unseen.any() and (kind == "classes" or unseen.all()):
        raise labels.fault(
            unseen.argmax(),
            f"{problem}; spell every label as that file does, and drop rows of other classes, or "
            "train a new model, with all of them in data.classes or with data.refit=true",
        )
    if kind == "classes":
        return Targets(numbers)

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
    return Targets(SparseRows.from_scipy(sets), missed)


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


def as_numbers(labels: Labels) -> np.ndarray:
    """The labels as float64, with NaN for any that is not a number."""
    if labels.values.dtype != object:
        return labels.values
    return np.array([float(v) if NUMBER.fullmatch(v) else np.nan for v in labels.values])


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
