"""Tables of text, categories and numbers."""

import codecs
import dataclasses
import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trainer.errors import ConfigError, DataError, require_extra
from trainer.notices import Notices
from trainer.readers import options
from trainer.readers.base import Reader, SplitOnce
from trainer.readers.files import Source, find_files
from trainer.readers.labels import Labels
from trainer.readers.table import inference, targets
from trainer.readers.table.cells import Table, Training, loose
from trainer.readers.table.delimited import parse_delimited
from trainer.readers.table.dialect import Dialect
from trainer.readers.table.drift import Drift
from trainer.readers.table.encoding import Encoding
from trainer.readers.table.frames import has_named_columns, read_frame
from trainer.readers.table.header import Wanted
from trainer.readers.table.numbers import Buckets, Numeric
from trainer.readers.table.parquet import parse_parquet
from trainer.readers.table.roles import Roles
from trainer.readers.table.store import Sink, open_table
from trainer.readers.table.terms import Analyzer
from trainer.sparse import SparseDataset, SparseRows

log = logging.getLogger("trainer")

MAX_NGRAM = 10
MAX_BUCKETS = 10_000
_FEWEST_TO_JUDGE = 20  # Rows in memory. A server that scores one at a time must not warn of each.
_QUOTES = {"double": '"', "single": "'"}


class TableReader(Reader):
    """CSV, TSV or Parquet, parsed once into a mapped cache."""

    format = "table"
    fitted_options = (
        *Reader.fitted_options,
        *("numeric", "categorical", "text", "ignore", "roles"),
        *("ngrams", "char_ngrams", "min_count", "buckets", "list_separator"),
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
        weight: str | None = None,
        group: str | None = None,
        keep: Sequence[str] | None = None,
        buckets: int = 16,
        list_separator: str | None = None,
        by_field: bool = False,
    ) -> None:
        super().__init__(labels, weighting, hash_features, classes)
        require_extra("tables", "data=table", "duckdb", "pyarrow", "scikit-learn")
        self.label = options.name("label", label)
        self.weight, self.group = options.name("weight", weight), options.name("group", group)
        if self.group and loose(self.group) == loose(self.label):
            raise ConfigError(f"data.group={group} is the label; name the column of queries")
        self.keep = options.names("keep", keep)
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
        self._buckets = options.whole_number("buckets", buckets, 2, MAX_BUCKETS) or 2
        self._list_separator = options.character("list_separator", list_separator)
        self._encoding = Encoding(self.hash_features, bool(by_field))
        self._training_separator: str | None = None
        self._joins_parquet_lists = False  # With `label_separator`. Otherwise they become JSON.
        self._optional: list[str] = []  # Columns that further training has gone without.
        self._notices = Notices()
        self._drifted: set[tuple[str, str]] = set()

    def encode(self, matrix: Any) -> SparseDataset:
        """Raw rows by column name: a frame of pandas, polars or Arrow, or a list of dicts."""
        if not has_named_columns(matrix):
            return super().encode(matrix)
        self._require_fitted()
        lists = [each for each in self._encoding.terms if each.analyzer.name == "multi"]
        if isinstance(matrix, Mapping) and len(lists) == len(self._encoding.encoders):
            raise DataError(
                "every column of this model holds lists, so a dict may be one row or several; "
                "give a list of dicts, or a frame"
            )
        part = read_frame(matrix, self._decimal)
        if not part.blocks:
            return super()._dataset(SparseRows.from_scipy(np.empty((0, self.width))), None)
        table = Table([part])
        return self._dataset(self._features(table, len(table) < _FEWEST_TO_JUDGE), None)

    def read_with_kept(
        self, source: Source, *, labelled: bool
    ) -> tuple[SparseDataset, dict[str, Iterator[str]]]:
        """As `read`, and the cells of each column in `keep`."""
        self._require_fitted()
        table = self._open_later(find_files(source), labelled)
        for part in table.parts:
            for name in self.keep:
                part.position(name)
        dataset = self._dataset(self._features(table), self._labels(table) if labelled else None)
        return dataset, {name: table.cells(name) for name in self.keep}

    def prepare_to_serve(self) -> None:
        """Do now what the first rows would wait for."""
        nothing = read_frame([dict.fromkeys(self._encoding.columns)], self._decimal)
        self._encoding.encode(Table([nothing]), self._decimal, (), None)

    def fields(self) -> list[int]:
        if self._encoding.is_mixed:
            raise ConfigError(
                "the model asks for fields, but this encoding hashes all columns into one range; "
                "train a new model, with data.by_field=true"
            )
        return self._encoding.fields()

    def name_of(self, feature: int) -> str:
        return self._encoding.name_of(feature)

    def _fit(self, files: list[Path], split: SplitOnce) -> tuple[SparseRows, Labels]:
        self._training_separator, self._optional = None, []
        self._dialect = dataclasses.replace(self._dialect, keeps_backslashes=True)
        self._joins_parquet_lists = False
        table = self._open(files, self._roles.listed, labelled=True)
        self._training_separator = table.parts[0].separator
        inference.warn_of_partitions(table)
        if lacking := [name for name in self.keep if not table.has(name)]:
            log.warning(f"{table.name} lacks {lacking} of data.keep, which mode=predict will need")
        labels = self._labels(table, is_training=True)
        self._fit_encoding(self._training(table, labels, split))
        if not any(encoder.width for encoder in self._encoding.encoders):
            raise DataError(
                f"{table.name} gives no features; it needs a column of numbers, categories or "
                f"words beside the label {self.label!r}"
            )
        return self._encoding.encode(table, self._decimal, (), None), labels

    def _training(self, table: Table, labels: Labels, split: SplitOnce) -> Training:
        is_chosen = np.zeros(len(table), bool)
        is_chosen[split(len(table), labels)[0]] = True
        return Training(table, is_chosen, labels.weights, self._optional)

    def _fit_encoding(self, training: Training) -> None:
        keyed = {"label": self.label} | ({"weight": self.weight} if self.weight else {})
        roles = self._roles.assign(training, keyed, self.group, self._decimal)
        encoding = Encoding(self.hash_features, self._encoding.by_field)
        encoding.numbers = [Numeric(name) for name in roles["numeric"]]
        encoding.numbers += [Numeric(name, is_log=True) for name in roles["log"]]
        encoding.buckets = [Buckets(name) for name in roles["buckets"]]
        by_role = {
            "categorical": [Analyzer("category")],
            "id": [Analyzer("id")],
            "multi": [Analyzer("multi", separator=self._list_separator)],
            "text": list(map(Analyzer, self._analyzers, self._analyzers.values())),
        }
        analyzers = [
            (name, each) for role in by_role for name in roles[role] for each in by_role[role]
        ]
        for name in roles["text"]:
            inference.warn_of_script(training.table, name, "char_wb" in self._analyzers)
        for name in () if self._list_separator else roles["multi"]:
            inference.warn_of_unsplit_lists(training.table, name)
        encoding.fit(training, analyzers, self._decimal, self._min_count, self._buckets)
        self._encoding = encoding

    def _read(self, files: list[Path], labelled: bool) -> tuple[SparseRows, Labels | None]:
        table = self._open_later(files, labelled)
        return self._features(table), self._labels(table) if labelled else None

    def _read_again(self, files: list[Path]) -> tuple[SparseRows, Labels]:
        # Opened as `_fit` opened it, so that the cache has it already.
        separator, self._training_separator = self._training_separator, None
        table = self._open(files, self._roles.listed, labelled=True)
        self._training_separator = separator
        rows = self._encoding.encode(table, self._decimal, self._optional, None)
        return rows, self._labels(table, is_training=True)

    @property
    def can_grow(self) -> bool:
        return True

    def _read_further(self, files: list[Path]) -> tuple[SparseRows, Labels]:
        table = self._open_further(files)
        rows, labels = self._features(table), self._labels(table, is_training=True)
        every_row = Training(table, np.ones(len(table), bool), optional=self._optional)
        for terms in self._encoding.terms:
            terms.note_buckets(every_row)
        return rows, labels

    def _grow(self, files: list[Path], split: SplitOnce) -> tuple[SparseRows, Labels, np.ndarray]:
        table = self._open_further(files)
        labels = self._labels(table, is_training=True)
        moved = self._encoding.grow(self._training(table, labels, split), self._min_count)
        return self._features(table), labels, moved

    def _open_further(self, files: list[Path]) -> Table:
        """A column that has gone is read as empty, and later files may then lack it too."""
        table, used = self._open(files, [], labelled=True), self._encoding.columns
        for key, name in (("label", self.label), ("weight", self.weight)):
            if loose(name) in map(loose, used):
                raise ConfigError(
                    f"data.{key}={name} is a feature of the checkpoint's model, which would see "
                    f"the answer. Train a new model for that {key}, without checkpoint="
                )
        known = set(map(loose, [*used, self.label, self.weight, self.group, ""]))
        if unused := [name for name in table.parts[0].header if loose(name) not in known]:
            log.info(f"{table.name}: the columns {unused} are not used, as the model lacks them")
        gone = {name for name in used if not table.has(name)}
        if gone and gone != set(used):  # If all have, it is the wrong file, and reading it says so.
            self._optional = sorted(gone.union(self._optional))
            log.warning(f"{table.name} lacks the columns {sorted(gone)}, so they count as empty")
        return table

    def _features(self, table: Table, is_a_sample: bool = False) -> SparseRows:
        drift = Drift(len(table))
        rows = self._encoding.encode(table, self._decimal, self._optional, drift)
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
            "keeps_backslashes": self._dialect.keeps_backslashes,
            "joins_parquet_lists": self._joins_parquet_lists,
            "optional": list(self._optional),
            **self._encoding.state(),
        }

    def _load_state(self, state: Mapping[str, Any]) -> None:
        self.label = self.label or state["label"]
        self._training_separator = options.character("separator", state["separator"])
        self._optional = list(state["optional"])
        self._dialect = dataclasses.replace(
            self._dialect, keeps_backslashes=state["keeps_backslashes"]
        )
        self._joins_parquet_lists = state["joins_parquet_lists"]
        self._encoding = Encoding.from_state(state, self.hash_features)
        if self._encoding.width != self.width:
            raise ValueError(f"the encoders give {self._encoding.width} columns, not {self.width}")

    def _open_later(self, files: list[Path], labelled: bool) -> Table:
        needed = [name for name in self._encoding.columns if name not in self._optional]
        return self._open(files, needed, labelled)

    def _open(self, files: list[Path], needed: list[str], labelled: bool) -> Table:
        dialect = dataclasses.replace(self._dialect, usual_separator=self._training_separator)
        wanted = Wanted(self.label, needed, labelled)
        # What joins a Parquet list's items, if it is not to be JSON; and the decimal mark.
        marks = (self._label_separator, ".") if self._joins_parquet_lists else (None, self._decimal)

        def parse(path: Path, sink: Sink) -> None:
            if path.suffix.lower() in (".parquet", ".pq"):
                parse_parquet(path, sink, *marks)
            else:
                parse_delimited(path, sink, dialect, wanted)

        return open_table(files, [dataclasses.astuple(dialect), wanted, marks], parse)

    def _labels(self, table: Table, is_training: bool = False) -> Labels:
        labels = targets.read_labels(
            table,
            self.label,
            self.labels,
            self._label_separator,
            self._decimal,
            self.parses_label_lists,
        )
        if self.weight and (is_training or any(part.has(self.weight) for part in table.parts)):
            labels.weights = targets.read_weights(table, self.weight, self._decimal)
        elif self.weight:
            log.warning(f"{table.name} has no column {self.weight!r}, so each row weighs 1")
        if self.labels == "grades" and not self.group:
            raise ConfigError("task=ranking needs the column of queries; name it in data.group")
        if self.group and (is_training or self.labels == "grades"):
            labels.groups = targets.read_groups(table, self.group)
        return labels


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
