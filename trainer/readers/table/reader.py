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
from trainer.notices import Notices
from trainer.readers import options
from trainer.readers.base import Reader, SplitOnce
from trainer.readers.labels import Labels
from trainer.readers.table.cells import Table, loose
from trainer.readers.table.delimited import Dialect, read_delimited
from trainer.readers.table.drift import Drift
from trainer.readers.table.encoders import Numeric, Terms
from trainer.readers.table.frames import has_named_columns, read_frame
from trainer.readers.table.inference import warn_of_partitions, warn_of_script
from trainer.readers.table.parquet import read_parquet
from trainer.readers.table.roles import Roles
from trainer.sparse import SparseDataset, SparseRows

log = logging.getLogger("trainer")

MAX_NGRAM = 10
_FEWEST_TO_JUDGE = 20  # Rows in memory. A server that scores one at a time must not warn of each.
_QUOTES = {"double": '"', "single": "'"}


class TableReader(Reader):
    """CSV, TSV or Parquet. The features are the numbers, then the categories, then the text."""

    format = "table"
    fitted_options = (
        *Reader.fitted_options,
        *("numeric", "categorical", "text", "ignore", "roles"),
        *("ngrams", "char_ngrams", "min_count"),
    )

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
        roles: Mapping[str, str] | None = None,
        classes: Sequence[Any] | None = None,
        rules: int = 1,
    ) -> None:
        super().__init__(labels, weighting, hash_features, classes, rules)
        require_extra("tables", "data=table", "duckdb", "scikit-learn")
        self.label = "" if label is None else options.names("label", [label])[0]
        lists = {"ignore": ignore, "numeric": numeric, "categorical": categorical, "text": text}
        self._roles = Roles(lists, roles)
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
        self._optional: list[str] = []  # Columns that further training has gone without.
        self._notices = Notices()
        self._drifted: set[tuple[str, str]] = set()

    def encode(self, matrix: Any) -> SparseDataset:
        """Raw rows by column name: a frame of pandas, polars or Arrow, or a list of dicts."""
        if not has_named_columns(matrix):
            return super().encode(matrix)
        self._require_fitted()
        part = read_frame(matrix, self._used_columns(), self._decimal)
        if not len(part.places):
            return super()._dataset(SparseRows.from_scipy(np.empty((0, self.width))), None)
        table = Table([part], self._optional)
        return self._dataset(
            self._later_features(table, is_a_sample=len(table) < _FEWEST_TO_JUDGE), None
        )

    def _fit(self, files: list[Path], split: SplitOnce) -> tuple[SparseRows, Labels]:
        self._training_separator, self._optional = None, []
        table = self._open(files, self._roles.listed, labelled=True)
        self._training_separator = table.parts[0].separator
        warn_of_partitions(table)
        labels = self._labels(table)
        training, _ = split(len(table), labels)
        self._make_encoders(table, training)
        for number in self._numbers:
            number.fit(table, training, self._decimal)
        for terms in self._terms:
            terms.fit(table, training, self._min_count)
        if not self._numbers and not any(terms.width for terms in self._terms):
            raise DataError(
                f"{table.name} gives no features; it needs a column of numbers, categories or "
                f"words beside the label {self.label!r}"
            )
        return self._features(table, Drift(len(table))), labels

    def _make_encoders(self, table: Table, training: np.ndarray) -> None:
        roles = self._roles.assign(table, self.label, training, self._decimal, self.rules)
        self._numbers = [Numeric(name) for name in roles["numeric"]]
        kinds: list[tuple[str, str, Sequence[int]]] = []
        kinds += [(name, "category", (1, 1)) for name in roles["categorical"]]
        kinds += [(name, "id", (1, 1)) for name in roles["id"]]
        kinds += [(name, *kind) for name in roles["text"] for kind in self._analyzers.items()]
        self._terms = [Terms(*kind, self._buckets(), self.rules) for kind in kinds]
        for name in roles["text"]:
            warn_of_script(table, name, self.rules, "char_wb" in self._analyzers)

    def _read(self, files: list[Path], labelled: bool) -> tuple[SparseRows, Labels | None]:
        needed = [name for name in self._used_columns() if name not in self._optional]
        table = self._open(files, needed, labelled)
        return self._later_features(table), self._labels(table) if labelled else None

    def _read_further(self, files: list[Path]) -> tuple[SparseRows, Labels]:
        """A column that has gone is read as empty, and later files may then lack it too."""
        table, used = self._open(files, [], labelled=True), self._used_columns()
        if loose(self.label) in map(loose, used):
            raise ConfigError(
                f"data.label={self.label} is a feature of the checkpoint's model, which would see "
                "the answer. Train a new model for that label, without checkpoint="
            )
        known = set(map(loose, [*used, self.label, ""]))
        if unused := [name for name in table.parts[0].header if loose(name) not in known]:
            log.info(f"{table.name}: the columns {unused} are not used, as the model lacks them")
        gone = {name for name in used for part in table.parts if not part.has(name)}
        if gone != set(used):  # If all have, it is the wrong file, and reading it says so.
            table.optional = self._optional = sorted(gone.union(self._optional))
            if gone:
                log.warning(
                    f"{table.name} lacks the columns {sorted(gone)}, so they count as empty"
                )
        return self._later_features(table), self._labels(table)

    def _used_columns(self) -> list[str]:
        return [number.column for number in self._numbers] + [t.column for t in self._terms]

    def _later_features(self, table: Table, is_a_sample: bool = False) -> SparseRows:
        drift = Drift(len(table))
        rows = self._features(table, drift)
        if is_a_sample:
            drift.keep_only_news(self._drifted)
        drift.report(table.name)
        return rows

    def _conform(self, rows: SparseRows, name: str) -> SparseRows:
        repair = "give a frame or a list of dicts with the table's column names, or its file"
        if rows.width != self.width:
            raise DataError(
                f"{name} has {rows.width:,} columns, but the table was encoded into "
                f"{self.width:,}; {repair}"
            )
        self._notices.warn(
            f"The model was trained on a table, and {name} has no column names, so it is taken "
            f"to be encoded already. If it holds raw values, the result is wrong: {repair}."
        )
        return rows

    def _state(self) -> dict[str, Any]:
        return {
            "label": self.label,
            "separator": self._training_separator,
            "optional": list(self._optional),
            "numeric": [number.state() for number in self._numbers],
            "terms": [terms.state() for terms in self._terms],
        }

    def _load_state(self, state: Mapping[str, Any]) -> None:
        self.label = self.label or state["label"]
        self._training_separator = options.character("separator", state["separator"])
        self._optional = list(state.get("optional", ()))
        self._numbers = [Numeric(**item) for item in state["numeric"]]
        self._terms = [
            Terms.from_state(item, self._buckets(), self.rules) for item in state["terms"]
        ]
        width = self.hash_features or len(self._numbers) + sum(t.width for t in self._terms)
        if width != self.width:
            raise ValueError(f"the encoders give {width} columns, not {self.width}")

    def _open(self, files: list[Path], needed: list[str], labelled: bool) -> Table:
        dialect = dataclasses.replace(
            self._dialect,
            usual_separator=self._training_separator,
            keeps_backslashes=self.rules > 1,
        )
        parts = [
            read_parquet(path, *self._parquet_marks())
            if path.suffix.lower() in (".parquet", ".pq")
            else read_delimited(path, dialect, self.label, needed, labelled)
            for path in files
        ]
        return Table(parts, self._optional)

    def _parquet_marks(self) -> tuple[str | None, str]:
        """What joins a list's items, if it is not to be JSON; and the decimal mark."""
        return (self._label_separator, ".") if self.rules == 1 else (None, self._decimal)

    def _buckets(self) -> int | None:
        """The columns that hashed terms share. Each number keeps a column of its own."""
        if self.hash_features and self.hash_features <= len(self._numbers):
            raise ConfigError(
                f"data.hash_features is {self.hash_features}; give more than the "
                f"{len(self._numbers)} that the numeric columns take"
            )
        return self.hash_features and self.hash_features - len(self._numbers)

    def _features(self, table: Table, drift: Drift) -> SparseRows:
        numbers = [number.encode(table, self._decimal, drift) for number in self._numbers]
        blocks = [terms.encode(table, drift) for terms in self._terms]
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
        return Labels.from_cells(cells, separator, table.name, table.locate, self.rules)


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
