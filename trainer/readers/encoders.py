"""From a table's columns to features: standardised numbers, one-hot categories, TF-IDF of text."""

import collections
import logging
import math
import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import scipy.sparse

from trainer.errors import DataError
from trainer.readers.cells import Table
from trainer.readers.files import shorten
from trainer.readers.labels import MISSING, NUMBER
from trainer.readers.weighting import Weighting
from trainer.sparse import SparseRows

log = logging.getLogger("trainer")

_FLOAT32_MAX = float(np.finfo(np.float32).max)
# Digits with the marks that spreadsheets put around them, as in 1,5 or $1,200 or 12%.
_AMOUNT = re.compile(r"[-+(]?[$€£]? ?-?[0-9]+(?:[,.'\s][0-9]{3})*(?:[.,][0-9]+)? ?[%$€£)-]?")
_POINT_ZERO = re.compile(r"-?[0-9]+\.0+")


def read_number(cell: str, decimal: str) -> float | None:
    """The cell's value, NaN if it is missing, or None if it is something else."""
    text = cell.replace("\N{MINUS SIGN}", "-")
    if NUMBER.fullmatch(text := text.replace(decimal, ".")) and (decimal == "." or "." not in cell):
        return float(text)
    return math.nan if cell.casefold() in MISSING else None


def choose_role(cells: Sequence[str], decimal: str) -> str | None:
    """The role of a column that no list names, from its training cells. None if it is empty."""
    counts = {c: n for c, n in collections.Counter(cells).items() if c.casefold() not in MISSING}
    if not (total := sum(counts.values())):
        return None
    # A few other cells among numbers are more likely mistakes, which `Numeric` will report.
    numbers = sum(
        count
        for cell, count in counts.items()
        if read_number(cell, decimal) is not None or _AMOUNT.fullmatch(cell)
    )
    if numbers > total / 2 and total - numbers <= max(1, total / 10):
        return "numeric"
    words = sum(len(cell.split()) for cell in counts)
    return "text" if words >= 2 * len(counts) else "categorical"


class Numeric:
    """One column: the number less its mean, over its standard deviation."""

    def __init__(self, column: str, mean: float = 0.0, deviation: float = 1.0) -> None:
        self.column, self.mean, self.deviation = column, mean, deviation

    def fit(self, table: Table, training: np.ndarray, decimal: str) -> None:
        values = self._values(table, decimal)[training]
        if len(known := values[~np.isnan(values)]):
            self.mean = float(known.mean())
            self.deviation = float(np.ptp(known) and known.std()) or 1.0

    def encode(self, table: Table, decimal: str) -> np.ndarray:
        """NaN where the number is missing."""
        with np.errstate(over="ignore"):
            scaled = (self._values(table, decimal) - self.mean) / self.deviation
        if (huge := abs(scaled) > _FLOAT32_MAX).any():
            raise DataError(
                f"{table.locate(int(huge.argmax()))}: {self.column!r} is too large for float32 "
                "once standardised; correct that value"
            )
        return scaled.astype(np.float32)

    def state(self) -> dict[str, Any]:
        return {"column": self.column, "mean": self.mean, "deviation": self.deviation}

    def _values(self, table: Table, decimal: str) -> np.ndarray:
        cells = table.column(self.column)
        values = {cell: read_number(cell, decimal) for cell in dict.fromkeys(cells)}
        for cell, value in values.items():
            if value is None or abs(value) > _FLOAT32_MAX:
                raise DataError(
                    f"{table.locate(cells.index(cell))}: {shorten(cell)} in the numeric column "
                    f"{self.column!r} is not a finite number such as 1234{decimal}5. Remove any "
                    "unit or % sign, set the decimal mark as in \"data.decimal=','\", or name "
                    "the column in data.categorical or data.ignore"
                )
        return np.array([values[cell] for cell in cells], np.float64)


class Terms:
    """Counts of a column's terms. A category is one term; text has many, weighted by TF-IDF.

    `analyzer` is "category", "word" or "char_wb", and `sizes` the shortest and longest n-gram.
    With `buckets`, terms are hashed to that many columns and no vocabulary is kept.
    """

    def __init__(self, column: str, analyzer: str, sizes: Sequence[int], buckets: int | None):
        self.column, self.analyzer, self.sizes, self.buckets = column, analyzer, sizes, buckets
        self.vocabulary: list[str] = []
        self._split = _splitter(analyzer, sizes)
        self._weighting = Weighting([] if analyzer == "category" else ["tfidf"])

    @property
    def width(self) -> int:
        return self.buckets or len(self.vocabulary)

    def fit(self, table: Table, training: np.ndarray, min_count: int) -> None:
        column = table.column(self.column)
        cells = [column[row] for row in training]
        if not self.buckets:
            counts = collections.Counter[str]()
            for cell, repeats in collections.Counter(cells).items():
                for term in set(self._split(cell)):
                    counts[term] += repeats
            self.vocabulary = sorted(term for term, count in counts.items() if count >= min_count)
            if not self.vocabulary:
                log.warning(f"{table.name}: the column {self.column!r} gives no features")
            elif self.analyzer == "category" and len(counts) > max(0.9 * len(cells), 50):
                log.warning(
                    f"{table.name}: nearly every row has its own category in {self.column!r}. "
                    "Name an identifier in data.ignore, and text in data.text"
                )
        if self._weighting.steps:
            self._weighting.fit(self._count(cells), np.arange(len(cells)))

    def encode(self, table: Table) -> scipy.sparse.csr_array:
        cells = table.column(self.column)
        counts = self._count(cells)
        unseen = np.count_nonzero(np.diff(counts.offsets) == 0) - cells.count("")
        if unseen > len(cells) / 2:
            log.warning(
                f"{table.name}: in {unseen:,} of {len(cells):,} rows, {self.column!r} holds "
                "nothing that was seen in training. Check that it is the right column"
            )
        return self._weighting.apply(counts).to_scipy()

    def state(self) -> dict[str, Any]:
        return {
            "column": self.column,
            "analyzer": self.analyzer,
            "sizes": list(self.sizes),
            "vocabulary": list(self.vocabulary),
            "weighting": self._weighting.state(),
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any], buckets: int | None) -> Self:
        terms = cls(state["column"], state["analyzer"], state["sizes"], buckets)
        terms.vocabulary = list(state["vocabulary"])
        terms._weighting = Weighting.from_state(state["weighting"], terms.width)
        return terms

    def _count(self, cells: list[str]) -> SparseRows:
        from sklearn.feature_extraction.text import CountVectorizer, HashingVectorizer

        distinct = {cell: number for number, cell in enumerate(dict.fromkeys(cells))}
        if self.buckets:
            # The prefix keeps the same term in two columns apart.
            prefix = f"{self.column}\t{self.analyzer}\t"
            counts = HashingVectorizer(
                analyzer=lambda cell: [prefix + term for term in self._split(cell)],
                n_features=self.buckets,
                alternate_sign=False,
                norm=None,
            ).transform(distinct)
        elif self.vocabulary:
            vectorizer = CountVectorizer(analyzer=self._split, vocabulary=self.vocabulary)
            counts = vectorizer.transform(distinct)
        else:
            counts = scipy.sparse.csr_array((len(distinct), 0))
        return SparseRows.from_scipy(counts[np.array([distinct[cell] for cell in cells], int)])


def _splitter(analyzer: str, sizes: Sequence[int]) -> Callable[[str], list[str]]:
    from sklearn.feature_extraction.text import CountVectorizer

    if analyzer == "category":
        return _category
    # Spelled out, so that a saved model outlives a change in scikit-learn's defaults.
    words = r"\b\w\w+\b" if analyzer == "word" else None
    return CountVectorizer(
        analyzer=analyzer, ngram_range=tuple(sizes), preprocessor=_fold, token_pattern=words
    ).build_analyzer()


def _fold(cell: str) -> str:
    return unicodedata.normalize("NFKC", cell).casefold()


def _category(cell: str) -> list[str]:
    # A column of whole numbers gains ".0" when pandas saves it with some missing.
    name = cell.partition(".")[0] if _POINT_ZERO.fullmatch(cell) else " ".join(_fold(cell).split())
    return [name] if name else []
