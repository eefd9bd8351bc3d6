"""Tables of text, categories and numbers."""

import codecs
import dataclasses
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse

from trainer.errors import ConfigError, DataError, require_extra
from trainer.readers import options
from trainer.readers.base import Reader, Split
from trainer.readers.cells import Table, loose
from trainer.readers.delimited import Dialect, read_delimited
from trainer.readers.encoders import Numeric, Terms, choose_role
from trainer.readers.labels import Labels
from trainer.readers.parquet import read_parquet
from trainer.sparse import SparseRows

log = logging.getLogger("trainer")

MAX_NGRAM = 10
_QUOTES = {"double": '"', "single": "'"}


class TableReader(Reader):
    """CSV, TSV or Parquet. The features are the numbers, then the categories, then the text."""

    format = "table"

    def __init__(
        self,
        labels: str,
        *,
        label: str | None = None,
        text: Sequence[str] | None = None,
        categorical: Sequence[str] | None = None,
        numeric: Sequence[str] | None = None,
        ignore: Sequence[str] | None = None,
        columns: Sequence[str] | None = None,
        encoding: str = "utf-8",
        separator: str | None = None,
        quote: str | None = None,
        decimal: str = ".",
        label_separator: str = ",",
        ngrams: int = 1,
        char_ngrams: Sequence[int] | None = None,
        min_count: int = 1,
        weighting: Sequence[str] | None = (),
        hash_features: int | None = None,
    ) -> None:
        super().__init__(labels, weighting, hash_features)
        require_extra("tables", "data=table", "duckdb", "scikit-learn")
        self.label = "" if label is None else options.names("label", [label])[0]
        lists = {"numeric": numeric, "categorical": categorical, "text": text}
        self._roles = {role: options.names(role, names) for role, names in lists.items()}
        self._ignore = options.names("ignore", ignore)
        quote = options.character("quote", quote, "none", *_QUOTES)
        self._dialect = Dialect(
            options.names("columns", columns),
            _codec(encoding),
            options.character("separator", separator),
            _QUOTES.get(quote or "", quote),
        )
        if decimal not in (".", ","):
            raise ConfigError(f"data.decimal is {decimal!r}; give '.' or ','")
        self._decimal = decimal
        self._label_separator = options.character("label_separator", label_separator) or ","
        self._analyzers = _analyzers(ngrams, char_ngrams)
        self._min_count = options.whole_number("min_count", min_count, 1, 10**9) or 1
        if self._min_count > 1 and hash_features:
            raise ConfigError(
                f"data.min_count={min_count} needs a vocabulary, which data.hash_features does "
                "not keep; give one of them"
            )
        self._numbers: list[Numeric] = []
        self._terms: list[Terms] = []
        self._training_separator: str | None = None

    def _fit(self, files: list[Path], split: Split) -> tuple[SparseRows, Labels]:
        listed = [name for names in self._roles.values() for name in names]
        self._training_separator = None
        table = self._open(files, listed, labelled=True)
        self._training_separator = table.parts[0].separator
        training, _ = split(len(table))
        roles = self._assign_roles(table, training)
        self._numbers = [Numeric(name) for name in roles["numeric"]]
        buckets = self._buckets()
        self._terms = [Terms(name, "category", (1, 1), buckets) for name in roles["categorical"]]
        for name in roles["text"]:
            self._terms += [Terms(name, *kind, buckets) for kind in self._analyzers.items()]
        for number in self._numbers:
            number.fit(table, training, self._decimal)
        for terms in self._terms:
            terms.fit(table, training, self._min_count)
        if not self._numbers and not any(terms.width for terms in self._terms):
            raise DataError(
                f"{table.name} gives no features; it needs a column of numbers, categories or "
                f"words beside the label {self.label!r}"
            )
        return self._features(table), self._labels(table)

    def _read(self, files: list[Path], labelled: bool) -> tuple[SparseRows, Labels | None]:
        used = [n.column for n in self._numbers] + [terms.column for terms in self._terms]
        table = self._open(files, used, labelled)
        return self._features(table), self._labels(table) if labelled else None

    def _conform(self, rows: SparseRows, name: str) -> SparseRows:
        if rows.width != self.width:
            raise DataError(
                f"{name} has {rows.width:,} columns, but the table was encoded into "
                f"{self.width:,}; give rows encoded that way, or the table's file"
            )
        return rows

    def _state(self) -> dict[str, Any]:
        return {
            "label": self.label,
            "separator": self._training_separator,
            "numeric": [number.state() for number in self._numbers],
            "terms": [terms.state() for terms in self._terms],
        }

    def _load_state(self, state: Mapping[str, Any]) -> None:
        self.label = self.label or state["label"]
        self._training_separator = options.character("separator", state["separator"])
        self._numbers = [Numeric(**item) for item in state["numeric"]]
        self._terms = [Terms.from_state(item, self._buckets()) for item in state["terms"]]
        width = self.hash_features or len(self._numbers) + sum(t.width for t in self._terms)
        if width != self.width:
            raise ValueError(f"the encoders give {width} columns, not {self.width}")

    def _open(self, files: list[Path], needed: list[str], labelled: bool) -> Table:
        dialect = dataclasses.replace(self._dialect, usual_separator=self._training_separator)
        parts = [
            read_parquet(path, self._label_separator)
            if path.suffix.lower() in (".parquet", ".pq")
            else read_delimited(path, dialect, self.label, needed, labelled)
            for path in files
        ]
        return Table(parts)

    def _assign_roles(self, table: Table, training: np.ndarray) -> dict[str, list[str]]:
        first, taken = table.parts[0], dict[int, str]()
        for key, names in {"label": [self.label], "ignore": self._ignore, **self._roles}.items():
            for name in names:
                if (at := first.position(name)) in taken:
                    raise ConfigError(
                        f"data.{taken[at]} and data.{key} both name the column {name!r}; keep one"
                    )
                taken[at] = key
        others = sorted((n for at, n in enumerate(first.header) if at not in taken), key=loose)
        if any(self._roles.values()):
            if others:
                log.info(f"{table.name}: the columns {others} are in no list, and are not used")
            return self._roles
        roles: dict[str, list[str]] = {role: [] for role in self._roles}
        unused: list[str] = []
        for name in others:
            # A column with no name is usually the row numbers that pandas and R write.
            cells = table.column(name) if name else []
            role = cells and choose_role([cells[row] for row in training], self._decimal)
            (roles[role] if role else unused).append(name)
        chosen = " ".join(f"'data.{role}=[{','.join(n)}]'" for role, n in roles.items() if n)
        log.info(f"{table.name}: no columns were listed, so using {chosen}")
        if unused:
            log.info(f"{table.name}: the columns {unused} are empty or unnamed, and are not used")
        return roles

    def _buckets(self) -> int | None:
        """The columns that hashed terms share. Each number keeps a column of its own."""
        if self.hash_features and self.hash_features <= len(self._numbers):
            raise ConfigError(
                f"data.hash_features is {self.hash_features}; give more than the "
                f"{len(self._numbers)} that the numeric columns take"
            )
        return self.hash_features and self.hash_features - len(self._numbers)

    def _features(self, table: Table) -> SparseRows:
        numbers = [number.encode(table, self._decimal) for number in self._numbers]
        blocks = [terms.encode(table) for terms in self._terms]
        if buckets := self._buckets():
            blocks = [sum(blocks, scipy.sparse.csr_array((len(table), buckets), dtype=np.float32))]
        if numbers:
            dense = np.stack(numbers, axis=1)
            if missing := np.count_nonzero(np.isnan(dense)):
                log.info(f"{table.name}: {missing:,} missing numbers take their column's mean")
            blocks.insert(0, scipy.sparse.csr_array(np.nan_to_num(dense)))
        return SparseRows.from_scipy(scipy.sparse.hstack(blocks, format="csr"))

    def _labels(self, table: Table) -> Labels:
        separator = self._label_separator if self.labels == "sets" else None
        cells = table.column(self.label)
        if self.labels == "values":
            cells = [cell.replace("\N{MINUS SIGN}", "-") for cell in cells]
            if self._decimal == ",":  # Swapped, so that a point is not taken for the decimal mark.
                cells = [cell.translate(str.maketrans(",.", ".,")) for cell in cells]
        return Labels.from_cells(cells, separator, table.name, table.locate)


def _codec(encoding: Any) -> str:
    try:
        "".encode(encoding)  # Unlike a look-up, this refuses codecs that are not for text.
        return codecs.lookup(encoding).name
    except (LookupError, TypeError, ValueError):
        raise ConfigError(
            f"data.encoding is {encoding!r}; give a text encoding such as utf-8, cp1252 or utf-16"
        ) from None


def _analyzers(ngrams: int, char_ngrams: Sequence[int] | None) -> dict[str, Sequence[int]]:
    analyzers: dict[str, Sequence[int]] = {}
    if longest := options.whole_number("ngrams", ngrams, 0, MAX_NGRAM):
        analyzers["word"] = 1, longest
    if char_ngrams is not None:
        sizes = list(char_ngrams) if isinstance(char_ngrams, Sequence) else []
        if list(map(type, sizes)) != [int, int] or not 1 <= sizes[0] <= sizes[1] <= MAX_NGRAM:
            raise ConfigError(
                f"data.char_ngrams is {char_ngrams!r}; give the shortest and longest length, from "
                f"1 to {MAX_NGRAM}, as in 'data.char_ngrams=[2,5]'"
            )
        analyzers["char_wb"] = sizes
    if not analyzers:
        raise ConfigError(f"data.ngrams is {ngrams!r}; give 1 or more, or set data.char_ngrams")
    return analyzers
