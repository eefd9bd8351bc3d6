"""From a table's columns to features: standardised numbers, one-hot categories, TF-IDF of text."""

import collections
import logging
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import scipy.sparse
import torch

from trainer.errors import DataError
from trainer.readers.files import shorten
from trainer.readers.table.cells import Table
from trainer.readers.table.drift import Drift
from trainer.readers.table.values import NULLS, read_number, splitter
from trainer.readers.weighting import Weighting
from trainer.sparse import SparseRows

log = logging.getLogger("trainer")

_FLOAT32_MAX = float(np.finfo(np.float32).max)


class Numeric:
    """One column: the number less its mean, over its standard deviation."""

    def __init__(
        self, column: str, mean: float = 0.0, deviation: float = 1.0, empty: float | None = None
    ) -> None:
        self.column, self.mean, self.deviation = column, mean, deviation
        self.empty = empty  # The share of training rows that have no value.

    def fit(self, table: Table, training: np.ndarray, decimal: str) -> None:
        values = self._values(table, decimal)[training]
        known = values[~np.isnan(values)]
        self.empty = 1 - len(known) / len(values)
        if len(known):
            self.mean = float(known.mean())
            self.deviation = float(np.ptp(known) and known.std()) or 1.0

    def encode(self, table: Table, decimal: str, drift: Drift) -> np.ndarray:
        """NaN where the number is missing."""
        with np.errstate(over="ignore"):
            scaled = (self._values(table, decimal) - self.mean) / self.deviation
        if (huge := abs(scaled) > _FLOAT32_MAX).any():
            raise DataError(
                f"{table.locate(int(huge.argmax()))}: {self.column!r} is too large for float32 "
                "once standardised; correct that value"
            )
        known = scaled[~np.isnan(scaled)]
        drift.note_empty(self.column, len(scaled) - len(known), self.empty)
        if len(known):
            drift.note_shift(self.column, float(np.median(known)))
        return scaled.astype(np.float32)

    def state(self) -> dict[str, Any]:
        return dict(vars(self))

    def _values(self, table: Table, decimal: str) -> np.ndarray:
        cells = table.column(self.column)
        values = {cell: read_number(cell, decimal) for cell in dict.fromkeys(cells)}
        for cell, value in values.items():
            if value is None or abs(value) > _FLOAT32_MAX:
                raise DataError(
                    f"{table.locate(cells.index(cell))}: {shorten(cell)} in the numeric column "
                    f"{self.column!r} is not a finite number such as 1234{decimal}5. Empty the "
                    "cell, remove any unit or % sign, set the decimal mark as in "
                    "\"data.decimal=','\", or make the column categorical or ignore it, as in "
                    f"'data.roles={{{self.column}:categorical}}'"
                )
        return np.array([values[cell] for cell in cells], np.float64)


class Terms:
    """Counts of a column's terms. A category is one term; text has many, weighted by TF-IDF.

    `analyzer` is "category", "id", "word" or "char_wb"; `sizes` are the shortest and longest
    n-gram. With `buckets`, terms are hashed to that many columns and no vocabulary is kept.
    """

    def __init__(
        self, column: str, analyzer: str, sizes: Sequence[int], buckets: int | None, rules: int
    ) -> None:
        self.column, self.analyzer, self.sizes, self.buckets = column, analyzer, sizes, buckets
        self.is_text, self.rules = analyzer in ("word", "char_wb"), rules
        self.vocabulary: list[str] = []
        self.empty: float | None = None  # The share of training rows that have no value.
        self.nulls: list[str] = []  # How those rows spell it, commonest first.
        self.used_buckets: np.ndarray | None = None  # They tell a hashed category that is new.
        self._split = splitter(analyzer, sizes, rules)
        self._weighting = Weighting(["tfidf"] if self.is_text else [])

    @property
    def width(self) -> int:
        return self.buckets or len(self.vocabulary)

    def fit(self, table: Table, training: np.ndarray, min_count: int) -> None:
        column = table.column(self.column)
        cells = [column[row] for row in training]
        repeats = collections.Counter(cells)
        nulls = [cell for cell, _ in repeats.most_common() if cell.casefold() in NULLS]
        self.empty = sum(repeats[cell] for cell in nulls) / len(cells)
        self.nulls = nulls if self.rules > 1 else []
        if not self.buckets:
            self._fit_vocabulary(table, repeats, min_count)
        if self.is_text:
            self._weighting.fit(self._count(cells), np.arange(len(cells)))
        elif self.buckets:
            self.used_buckets = np.unique(self._count(list(repeats)).columns)

    def _fit_vocabulary(self, table: Table, cells: Mapping[str, int], min_count: int) -> None:
        counts = collections.Counter[str]()
        for cell, repeats in cells.items():
            for term in set(self._split(cell)):
                counts[term] += repeats
        self.vocabulary = sorted(term for term, count in counts.items() if count >= min_count)
        if not self.vocabulary:
            log.warning(f"{table.name}: the column {self.column!r} gives no features")
        elif not self.is_text and len(counts) > max(0.9 * sum(cells.values()), 50):
            log.warning(
                f"{table.name}: nearly every row has its own category in {self.column!r}. "
                "Name an identifier in data.ignore, and text in data.text"
            )

    def encode(self, table: Table, drift: Drift) -> scipy.sparse.csr_array:
        cells = table.column(self.column)
        nulls = {cell for cell in set(cells) if cell.casefold() in NULLS}
        if self.nulls:  # One writer's NA is another's empty cell.
            usual = {cell.casefold() for cell in self.nulls}
            foreign = {cell for cell in nulls if cell.casefold() not in usual}
            cells = [self.nulls[0] if cell in foreign else cell for cell in cells]
            nulls.add(self.nulls[0])
        counts = self._count(cells)

        is_empty = np.array([cell in nulls for cell in cells], bool)
        is_known = np.diff(counts.offsets) > 0
        if self.used_buckets is not None:  # A row has one entry at most.
            is_known[is_known] = np.isin(counts.columns, self.used_buckets)
        drift.note_empty(self.column, int(is_empty.sum()), self.empty)
        drift.note_unseen(self.column, int((~is_known & ~is_empty).sum()))
        return self._weighting.apply(counts).to_scipy()

    def state(self) -> dict[str, Any]:
        used = self.used_buckets
        return {
            "column": self.column,
            "analyzer": self.analyzer,
            "sizes": list(self.sizes),
            "vocabulary": list(self.vocabulary),
            "weighting": self._weighting.state(),
            "empty": self.empty,
            "nulls": list(self.nulls),
            "used_buckets": None if used is None else torch.tensor(used, device="cpu"),
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any], buckets: int | None, rules: int) -> Self:
        terms = cls(state["column"], state["analyzer"], state["sizes"], buckets, rules)
        terms.vocabulary = list(state["vocabulary"])
        terms._weighting = Weighting.from_state(state["weighting"], terms.width)
        terms.empty, terms.nulls = state.get("empty"), list(state.get("nulls", ()))
        if (used := state.get("used_buckets")) is not None:
            terms.used_buckets = used.numpy(force=True)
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
