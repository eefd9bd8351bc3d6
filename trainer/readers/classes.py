"""Finds a run's classes, from `data.classes` or from the training labels."""

import logging
import re
import unicodedata
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from trainer.errors import ConfigError, DataError
from trainer.readers.labels import (
    CODE,
    MISSING,
    NUMBER,
    REAL_KINDS,
    TASKS,
    TRUTHS,
    IdFinder,
    Labels,
    are_soft,
    as_numbers,
    check_counts,
    choose_task,
    plain_id,
    refuse_stray_rate,
    show,
)

log = logging.getLogger("trainer")

_EXACT = 2.0**53
_AS_CLASSES = "To take the labels as they are, name them all, as in 'data.classes=[a,b,c]'"


def stated_classes(classes: Any, kind: str) -> list[Any] | None:
    """Return `data.classes` in its order, as ints if all are whole numbers and else as strings."""
    if classes is None:
        return None
    if kind in REAL_KINDS:
        raise ConfigError(f"data.classes is {classes!r}, but task={TASKS[kind]} has none; drop one")
    is_list = isinstance(classes, Sequence | np.ndarray) and not isinstance(classes, str)
    names = [unicodedata.normalize("NFC", str(each).strip()) for each in classes] if is_list else []
    if len(set(names)) != len(names) or len(names) < (2 if kind == "classes" else 1):
        raise ConfigError(
            f"data.classes is {classes!r}; name each class once, as in 'data.classes=[no,yes]'"
        )
    return _typed(names)


def _typed(names: Collection[str]) -> list[Any]:
    are_whole = all(re.fullmatch(r"0|-?[1-9][0-9]{0,14}", name) for name in names)
    return list(map(int, names)) if are_whole else list(names)


def fit_classes(labels: Labels, kind: str, are_ids: bool = False) -> list[Any] | None:
    """Return the sorted distinct labels: ints if all are numbers, else strings; None for reals."""
    check_counts(labels, kind)
    if kind in REAL_KINDS:
        return None
    if kind == "classes" and are_soft(labels):
        log.warning(
            f"{labels.name}: the labels lie between 0 and 1, and are taken for probabilities of "
            "class 1. If they are, 'data.classes=[0,1]' says so; if not, " + choose_task("values")
        )
        return [0, 1]
    if kind == "sets" and labels.declared is not None:
        return list(labels.declared)
    texts = labels.texts or []
    if are_ids and texts:
        _check_texts(labels, texts, kind, are_ids=True)
        return sorted(_typed(set(map(plain_id, texts))))
    if {text.casefold() for text in texts} == TRUTHS.keys():  # Each writer has its own spelling.
        texts = sorted({text.casefold(): text for text in texts}.values(), key=str.casefold)
    if any(CODE.fullmatch(text) or not NUMBER.fullmatch(text) for text in texts):
        classes: list[Any] = texts
        _check_texts(labels, texts, kind, are_ids=False)
    else:
        numbers = as_numbers(labels)
        if len(bad := np.flatnonzero((numbers != np.rint(numbers)) | (abs(numbers) >= _EXACT))):
            refuse_stray_rate(labels)
            raise labels.fault(
                bad[0],
                "cannot name a class, which takes a whole number below 2**53. To predict real "
                f"values, {choose_task('values')}",
            )
        classes = np.unique(numbers).astype(np.int64).tolist()
    rows = len(labels.offsets) - 1
    if not classes:
        raise DataError(f"{labels.name}: no row has a label; training needs labelled rows")
    if kind == "classes" and len(classes) == 1:
        raise DataError(
            f"{labels.name}: every row has the label {show(classes[0])}, and classification "
            f"needs two classes. Add rows of another class or, for real values, "
            + choose_task("values")
        )
    # Class numbers leave no wide gaps. Amounts do, and few rows share one.
    is_spread = isinstance(classes[0], int) and classes[-1] - classes[0] > 2 * len(classes)
    if kind == "classes" and is_spread and len(classes) > max(rows / 2, 50):
        raise DataError(
            f"{labels.name} has {len(classes):,} different numbers as the labels of {rows:,} rows. "
            f"If they are amounts, {choose_task('values')}. {_AS_CLASSES}"
        )
    return classes


def grown_classes(
    classes: list[Any], found: list[Any], moved: np.ndarray | None, width: int
) -> tuple[list[Any], np.ndarray]:
    """Add the new ones among the identifiers `found`. Also return where each old class now is.

    `moved` and `width` say how the features have grown. Only its height tells a table of labels
    from one of features, so where both heights agree, the classes move just as the features did.
    """
    number_of = IdFinder(classes)
    new = [each for each in found if number_of(str(each)) < 0]
    joined, places = [*classes, *new], np.arange(len(classes))
    if any(isinstance(each, str) for each in joined):
        joined = list(map(str, joined))
    if moved is not None and (len(moved), width) == (len(classes), len(joined)):
        order = np.concatenate([moved, np.setdiff1d(np.arange(width), moved)]).argsort()
        joined, places = [joined[number] for number in order], moved
    return joined, places


def _check_texts(labels: Labels, texts: list[str], kind: str, are_ids: bool) -> None:
    """Catch text labels that would train without complaint, but not as the user means."""
    names, places = labels.as_texts()
    counts = dict(zip(names, np.bincount(places).tolist(), strict=True))

    def first(text: str) -> np.integer:
        return (places == names.index(text)).argmax()

    known, words = set(texts), [text for text in texts if not NUMBER.fullmatch(text)]
    if len(words) == 1 < len(texts) - 1 and (
        words[0].casefold() in MISSING or (counts[words[0]] == 1 and not are_ids)
    ):
        raise labels.fault(
            first(words[0]),
            "is the only one that is not a number; correct it or drop that row. " + _AS_CLASSES,
        )
    for word in words:
        parts = [part.strip() for part in re.split("[,;|]", word)]
        if len(parts) > 1 and all(part in known or NUMBER.fullmatch(part) for part in parts):
            repair = (
                "separate them with commas or, in a table, set data.label_separator"
                if kind == "sets"
                else f"for sets of labels, {choose_task('sets')}. If it is an amount, "
                f"{choose_task('values')}"
            )
            raise labels.fault(
                first(word), f"looks like several labels in one; {repair}. {_AS_CLASSES}"
            )
    for word in words:
        if _is_no_label(word, words):
            problem = f"stands for a missing value, in {counts[word]:,} row(s); drop those rows. "
            repair = "If it is an item's name, rename that item" if are_ids else _AS_CLASSES
            raise labels.fault(first(word), problem + repair)
    if are_ids:  # They may well differ only in case.
        return
    rare = [text for text, count in counts.items() if count == 1]
    if kind == "classes" and rare == [names[places[0]]]:
        log.warning(labels.fault(0, "is in no other row; if the row is a title, remove it"))
    spellings: dict[str, str] = {}
    for word in words:
        spelling = unicodedata.normalize("NFKC", word).casefold().rstrip(".")
        # Single letters may well be classes in both cases.
        if len(spelling) > 1 and (other := spellings.setdefault(spelling, word)) != word:
            error = labels.fault(
                first(word),
                f"is spelled almost like {show(other)}; spell them alike if they mean the same. "
                + _AS_CLASSES,
            )
            if kind == "classes":
                raise error
            log.warning(error)  # Free-form tags are seldom tidy.
            break


def _is_no_label(word: str, words: list[str]) -> bool:
    """Return whether a word marks a missing label. "none" beside "mild" and "severe" does not."""
    if word.casefold() != "none":
        return word.casefold() in MISSING | {"<na>"}
    others = (other for other in words if other.casefold() not in (*TRUTHS, "none"))
    return not any(other[0].isupper() == word[0].isupper() for other in others)
