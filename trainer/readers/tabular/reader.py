"""The reader for `data=table`."""

import codecs
import dataclasses
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import scipy.sparse

from trainer.errors import ConfigError, DataError, suggest
from trainer.readers import options
from trainer.readers.base import CachedSplit, Reader
from trainer.readers.folders import Source
from trainer.readers.labels import Labels
from trainer.readers.tabular import one_row, store, targets
from trainer.readers.tabular.cells import Cells, Frame, Training, loose
from trainer.readers.tabular.delimited import Dialect
from trainer.readers.tabular.drift import Drift
from trainer.readers.tabular.encoding import Encoding, Options
from trainer.readers.tabular.roles import Roles
from trainer.readers.tabular.sources import has_named_columns, read_rows
from trainer.readers.tabular.terms import LIST_SEPARATORS
from trainer.readers.tabular.texts import Spelling, Texts
from trainer.sparse import SparseDataset, SparseRows

log = logging.getLogger("trainer")

_QUERY_NAMES = ("qid", "query id")
MAX_BUCKETS = 10_000
_SAMPLE_ROWS = 20  # For fewer rows in memory, as in a server, each drift warning is given once.
_NAME_THE_COLUMNS = (
    "give raw rows as a frame, a list of dicts or a file, and encoded ones as a SciPy sparse matrix"
)
_POOLINGS = ("auto", "mean", "sum")
_QUOTES = {"double": '"', "single": "'"}


class TableReader(Reader):
    """Reads columns of numbers, categories and text from CSV, Parquet and similar files.

    It also takes TSV, Feather, ORC and JSON lines. Each file is parsed once, into a mapped cache.
    """

    format = "table"
    can_grow = True
    fitted_options = (
        *Reader.fitted_options,
        *("numeric", "categorical", "text", "ignore", "roles"),
        *("ngrams", "char_ngrams", "min_count", "buckets", "list_separator", "list_pooling"),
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
        list_pooling: str = "auto",
    ) -> None:
        # A table scales its own numbers, so no weighting is chosen for it.
        super().__init__(labels, weighting or (), hash_features, classes)
        self.label = options.name("label", label)
        self.weight, self.group = options.name("weight", weight), options.name("group", group)
        if self.group and loose(self.group) == loose(self.label):
            raise ConfigError(f"data.group={group} is the label; name the column of queries")
        self.keep = options.names("keep", keep, merge=loose)
        lists = {"ignore": ignore, "numeric": numeric, "categorical": categorical, "text": text}
        if list_pooling not in _POOLINGS:
            hint = suggest(str(list_pooling), _POOLINGS)
            raise ConfigError(f"data.list_pooling is {list_pooling!r}. {hint}")
        # Among a row's fields, the sum for a long list would drown the others' single vectors.
        averages = bool(by_field) if list_pooling == "auto" else list_pooling == "mean"
        self._roles = Roles(lists, roles, ngrams, char_ngrams, list_separator, averages)
        quote = options.character("quote", quote, "none", *_QUOTES)
        self._dialect = Dialect(
            options.names("columns", columns),
            _codec(encoding),
            options.character("separator", separator),
            _QUOTES.get(quote or "", quote),
        )
        if decimal not in (".", ","):
            raise ConfigError(f"data.decimal is {decimal!r}; give '.' or ','")
        self._spelling = Spelling(decimal)
        self._label_separator = options.character("label_separator", label_separator) or ","
        min_count = options.whole_number("min_count", min_count, 1, 10**9) or 1
        if min_count > 1 and hash_features:
            raise ConfigError(
                f"data.min_count={min_count} needs a vocabulary, which data.hash_features does "
                "not keep; give one of them"
            )
        buckets = options.whole_number("buckets", buckets, 2, MAX_BUCKETS) or 2
        self._encoding = Encoding(Options(self.hash_features, bool(by_field), min_count, buckets))
        self._separator: str | None = None  # The training file's separator.
        self._optional: list[str] = []  # Columns that further training has gone without.
        self._reported_drift: set[tuple[str, str]] = set()

    def encode(self, matrix: Any) -> SparseDataset:
        """Encode raw rows by column name, from a pandas, polars or Arrow frame or from dicts."""
        self._require_fitted()
        if not has_named_columns(matrix):
            if isinstance(matrix, list | tuple) and np.isscalar(matrix[0]):
                raise DataError(f"the list holds values with no column's name; {_NAME_THE_COLUMNS}")
            if not scipy.sparse.issparse(matrix) and self.width == len(self._encoding.encoders):
                raise DataError(f"an array may hold raw or encoded rows; {_NAME_THE_COLUMNS}")
            return super().encode(matrix)
        if isinstance(matrix, Mapping) and self._has_only_lists():
            raise DataError(
                "every column of this model holds lists, so a dict may be one row or several; "
                "give a list of dicts, or a frame"
            )
        spelling = Spelling(self._spelling.decimal)
        if (row := one_row.only_row(matrix)) is not None:
            drift = Drift(1)
            rows = one_row.encode(self._encoding, row, matrix, spelling, self._optional, drift)
            if drift.has_findings():
                drift.drop_reported(self._reported_drift)
                drift.report(f"the {type(matrix).__name__}")
            return self._dataset(rows, None)
        part = read_rows(matrix, spelling)
        if not part.blocks:
            return self._dataset(SparseRows.from_scipy(np.empty((0, self.width))), None)
        frame = Frame([part], spelling)
        return self._dataset(self._features(frame, len(frame) < _SAMPLE_ROWS), None)

    def _has_only_lists(self) -> bool:
        lists = [each for each in self._encoding.terms if each.analyzer.name == "multi"]
        return len(lists) == len(self._encoding.encoders)

    def read_with_kept(
        self, source: Source, *, labelled: bool, exact: bool = False
    ) -> tuple[SparseDataset, dict[str, pa.ChunkedArray]]:
        """Read a later file as `read` does, and also return the cells of the `keep` columns.

        They are texts without outer spaces or, if `exact`, the file's own values in its own type.
        """
        self._require_fitted()
        frame = self._open_later(self._files(source), labelled)
        kept = {name: _kept(list(frame.column(name)), exact) for name in self.keep}
        return self._dataset(self._features(frame), self._labels(frame) if labelled else None), kept

    def prepare_to_serve(self) -> None:
        """Encode an empty row, so that the first served rows wait for no kernel or index."""
        row = dict.fromkeys(self._encoding.columns)
        self._encoding.encode(Frame([read_rows([row], self._spelling)], self._spelling))
        one_row.encode(self._encoding, row, [row], self._spelling, (), Drift(1))

    def exported_state(self) -> dict[str, Any]:
        """Return `state_dict`, with what else a program needs to encode rows by itself."""
        state = self.state_dict()
        state["decimal"] = self._spelling.decimal
        items = [
            item for kind in ("numeric", "buckets", "vectors", "terms") for item in state[kind]
        ]
        encoders, starts = self._encoding.encoders, self._encoding.starts()
        for item, encoder, start in zip(items, encoders, starts, strict=True):
            item.update(start=start, width=encoder.width)
            if item.get("analyzer") == "multi":
                item["separator"] = item["separator"] or LIST_SEPARATORS
        return state

    def fields(self) -> list[int]:
        if self._encoding.is_mixed:
            raise ConfigError(
                "the model asks for fields, but this encoding hashes all columns into one range; "
                "train a new model, with data.by_field=true"
            )
        return self._encoding.fields()

    def name_of(self, feature: int) -> str:
        return self._encoding.name_of(feature)

    def _fit(self, files: list[Path], split: CachedSplit) -> tuple[SparseRows, Labels]:
        self._optional, self._spelling = [], Spelling(self._spelling.decimal)
        self._dialect = dataclasses.replace(self._dialect, keeps_backslashes=True)
        dialect = self._dialect_for(self._roles.listed, is_later=False)
        frame = self._open(files, dialect)
        self._separator = frame.first.parsed.separator
        if lacking := [name for name in self.keep if not frame.has(name)]:
            log.warning(f"{frame.name} lacks {lacking} of data.keep, which mode=predict will need")
        labels = self._labels(frame, is_training=True)
        training, encoding = self._training(frame, labels, split), Encoding(self._encoding.options)
        keyed = {"label": self.label} | ({"weight": self.weight} if self.weight else {})
        self._roles.add_encoders(encoding, training, keyed, self._group_in(frame))
        if encoding.encoders:
            encoding, rows = store.fit_and_encode(encoding, training, dialect)
        if not any(encoder.width for encoder in encoding.encoders):
            raise DataError(
                f"{frame.name} gives no features; it needs a column of numbers, categories or "
                f"words beside the label {self.label!r}, and data.roles for one that was left out"
            )
        if idle := [encoder.column for encoder in encoding.encoders if not encoder.width]:
            log.warning(f"{frame.name}: the columns {idle} give no features")
        if gaps := [number.column for number in encoding.numbers if number.empty]:
            log.info(f"{frame.name}: missing numbers take their column's mean, in {gaps}")
        self._encoding = encoding
        return rows, labels

    def _training(self, frame: Frame, labels: Labels, split: CachedSplit) -> Training:
        is_chosen = np.zeros(len(frame), bool)
        is_chosen[split(len(frame), labels)[0]] = True
        return Training(frame, is_chosen, labels.weights, self._optional)

    def _read(self, files: list[Path], labelled: bool) -> tuple[SparseRows, Labels | None]:
        frame = self._open_later(files, labelled)
        return self._features(frame), self._labels(frame) if labelled else None

    def _read_again(self, files: list[Path]) -> tuple[SparseRows, Labels]:
        # Opened as `_fit` opened it, so that the cache has it already.
        frame = self._open(files, self._dialect_for(self._roles.listed, is_later=False))
        return self._encoding.encode(frame, self._optional), self._labels(frame, is_training=True)

    def _read_further(self, files: list[Path]) -> tuple[SparseRows, Labels]:
        frame = self._open_further(files)
        rows, labels = self._features(frame), self._labels(frame, is_training=True)
        every_row = Training(frame, np.ones(len(frame), bool), optional=self._optional)
        for terms in self._encoding.terms:
            terms.note_buckets(every_row)
        return rows, labels

    def _grow(self, files: list[Path], split: CachedSplit) -> tuple[SparseRows, Labels, np.ndarray]:
        frame = self._open_further(files)
        labels = self._labels(frame, is_training=True)
        moved = self._encoding.grow(self._training(frame, labels, split))
        return self._features(frame), labels, moved

    def _open_further(self, files: list[Path]) -> Frame:
        """Open files to train further on. A missing column reads as empty, in later files too."""
        frame, used = self._open(files, self._dialect_for([])), self._encoding.columns
        for key, name in (("label", self.label), ("weight", self.weight)):
            if loose(name) in map(loose, used):
                raise ConfigError(
                    f"data.{key}={name} is a feature of the checkpoint's model, which would see "
                    f"the answer. Train a new model for that {key}, without checkpoint="
                )
        known = set(map(loose, [*used, self.label, self.weight, self.group, ""]))
        if unused := [name for name in frame.first.header if loose(name) not in known]:
            log.info(f"{frame.name}: the columns {unused} are not used, as the model lacks them")
        gone = {name for name in used if not frame.has(name)}
        if gone and gone != set(used):  # If all are gone, reading reports the wrong file.
            self._optional = sorted(gone.union(self._optional))
            log.warning(f"{frame.name} lacks the columns {sorted(gone)}, so they count as empty")
        return frame

    def _features(self, frame: Frame, is_a_sample: bool = False) -> SparseRows:
        drift = Drift(len(frame))
        rows = self._encoding.encode(frame, self._optional, drift)
        if is_a_sample:
            drift.drop_reported(self._reported_drift)
        drift.report(frame.name)
        return rows

    def _conform(self, rows: SparseRows, name: str) -> SparseRows:
        if rows.width != self.width:
            raise DataError(
                f"{name} has {rows.width:,} columns, but the table was encoded into "
                f"{self.width:,}; {_NAME_THE_COLUMNS}"
            )
        return rows

    def _state(self) -> dict[str, Any]:
        encoding = self._encoding.state()
        for terms in encoding["terms"]:
            terms["vocabulary"] = terms["vocabulary"].to_numpy(zero_copy_only=False).tolist()
        return {
            "label": self.label,
            "separator": self._separator,
            "keeps_backslashes": self._dialect.keeps_backslashes,
            "joins_parquet_lists": self._spelling.list_separator is not None,
            "spells_as_stored": self._spelling.as_stored,
            "optional": list(self._optional),
            **encoding,
        }

    def _load_state(self, state: Mapping[str, Any]) -> None:
        self.label = self.label or state["label"]
        self._separator = options.character("separator", state["separator"])
        self._optional = list(state["optional"])
        self._dialect = dataclasses.replace(
            self._dialect, keeps_backslashes=state["keeps_backslashes"]
        )
        joint = self._label_separator if state["joins_parquet_lists"] else None
        self._spelling = Spelling(self._spelling.decimal, joint, state["spells_as_stored"])
        hashed = self._encoding.options._replace(hash_features=self.hash_features)
        self._encoding = Encoding.from_state(state, hashed)
        if self._encoding.width != self.width:
            raise ValueError(f"the encoders give {self._encoding.width} columns, not {self.width}")

    def _open_later(self, files: list[Path], labelled: bool) -> Frame:
        needed = [name for name in self._encoding.columns if name not in self._optional]
        return self._open(files, self._dialect_for(needed, labelled))

    def _dialect_for(
        self, columns: list[str], labelled: bool = True, is_later: bool = True
    ) -> Dialect:
        return dataclasses.replace(
            self._dialect,
            usual_separator=self._separator if is_later else None,
            label=self.label,
            labelled=labelled,
            features=tuple(columns),
        )

    def _open(self, files: list[Path], dialect: Dialect) -> Frame:
        size = sum(path.stat().st_size for path in files)
        frame = Frame(store.parts_of(files, dialect), self._spelling, size)
        return targets.without_totals(frame) if dialect.labelled and self.screens_rows else frame

    def _group_in(self, frame: Frame) -> str:
        """Return the column of groups: the stated one, or else one with a name such as qid."""
        names = (name for name in frame.first.header if loose(name) in _QUERY_NAMES)
        found = next((name for name in names if loose(name) != loose(self.label)), "")
        return self.group or (found if self.finds_queries or self.labels == "grades" else "")

    def _labels(self, frame: Frame, is_training: bool = False) -> Labels:
        rules = self.labels, self._label_separator, self.parses_label_lists, self.labels_are_ids
        labels = targets.read_labels(frame, self.label, *rules)
        if self.weight and (is_training or any(part.has(self.weight) for part in frame.parts)):
            labels.weights = targets.read_weights(frame, self.weight)
        elif self.weight:
            log.warning(f"{frame.name} has no column {self.weight!r}, so each row weighs 1")
        group = self._group_in(frame)
        is_for_metrics = self.has_two_classes and all(part.has(group) for part in frame.parts)
        if group and (is_training or self.labels == "grades" or is_for_metrics):
            is_needed = (is_training and bool(self.group)) or self.labels == "grades"
            groups = targets.read_groups(frame, group, is_needed, self.screens_rows)
            labels.groups = groups if is_needed or self.group or groups.any() else None
            if is_training and not self.group and groups.any():
                log.info(f"{frame.name}: {group!r} names queries, as with data.group={group}")
        files = [Path(part.path) for part in frame.parts]
        self._add_companions(labels, files, list(map(len, frame.parts)))
        return labels


def _kept(blocks: list[Cells], exact: bool) -> pa.ChunkedArray:
    """Join a column's blocks. If they differ in type, only text can hold them all."""
    kinds = {texts.values.type for texts, _ in blocks if texts.values.null_count < len(texts)}
    if exact and len(kinds) == 1 and (kind := kinds.pop()) not in (pa.string(), pa.large_string()):
        return pa.chunked_array([texts.values.cast(kind).take(at) for texts, at in blocks])

    def as_text(texts: Texts) -> pa.Array:
        array = texts.array.cast(pa.large_string())
        if exact:
            return pc.if_else(texts.values.is_null(), None, array)
        return pc.utf8_trim_whitespace(array)

    return pa.chunked_array([as_text(texts).take(at) for texts, at in blocks])


def _codec(encoding: Any) -> str:
    try:
        "".encode(encoding)  # Unlike a look-up, this refuses codecs that are not for text.
        return codecs.lookup(encoding).name
    except (LookupError, TypeError, ValueError):
        raise ConfigError(
            f"data.encoding is {encoding!r}; give a text encoding such as utf-8, cp1252 or utf-16"
        ) from None
