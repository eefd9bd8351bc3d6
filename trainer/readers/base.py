"""The base class of readers, which handles labels, weighting, splitting and the saved state."""

import abc
import copy
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch

from trainer import migrate
from trainer.batches import GROUP, METRIC_GROUP, WEIGHT
from trainer.errors import CheckpointError, ConfigError, DataError, suggest
from trainer.readers import options
from trainer.readers.classes import fit_classes, grown_classes, stated_classes
from trainer.readers.columns import drop_columns, hash_columns, report_dropped
from trainer.readers.companions import add_companions
from trainer.readers.files import describe
from trainer.readers.folders import Source, find_files
from trainer.readers.holdout import Rows, Split, split_rows
from trainer.readers.labels import TASKS, Labels, are_soft, as_numbers, class_numbers, encode_labels
from trainer.readers.weighting import Weighting, scaling_for
from trainer.sparse import SparseDataset, SparseRows
from trainer.sparse.dataset import MAX_WIDTH

log = logging.getLogger("trainer")
_BINARY_CODINGS = ([0, 1], [-1, 1], [1, 2])
Parts = tuple[SparseDataset, SparseDataset | None]  # The training and validation sets.


class CachedSplit:
    """Splits the rows once, so that a reader which needs them early gets the same as `fit`."""

    def __init__(self, split: Split, kind: str) -> None:
        self._split, self._kind = split, kind
        self._rows: Rows | None = None

    def __call__(self, rows: int, labels: Labels | None = None) -> Rows:
        if self._rows is None:
            has_classes = labels and self._kind == "classes" and not are_soft(labels)
            classes = labels.one_for_each_row() if labels and has_classes else None
            self._rows = split_rows(self._split, rows, classes, labels.groups if labels else None)
        return self._rows


class Reader(abc.ABC):
    """Learns from a training file how to read every later file of its format.

    `labels` is "classes", "values", "sets" or "grades". `width` and `classes` are known after
    `fit` or `load_state_dict`.
    """

    format: ClassVar[str]
    # The options that a saved state overrides.
    fitted_options: ClassVar[tuple[str, ...]] = ("weighting", "hash_features")
    can_grow = False  # Whether further training gives new features columns, unless told not to.

    def __init__(
        self,
        labels: str,
        weighting: Sequence[str] | None,
        hash_features: int | None,
        classes: Sequence[Any] | None = None,
    ) -> None:
        if labels not in list(TASKS):
            raise ConfigError(f"labels is {labels!r}. {suggest(str(labels), TASKS)}")
        self.labels = labels
        self.hash_features = options.whole_number("hash_features", hash_features, 1, MAX_WIDTH)
        self.width = 0
        self.classes: list[Any] | None = None
        self.weighting = Weighting(weighting)
        self._chooses_scaling = weighting is None
        self.screens_rows = True  # Whether to drop totals and repeated files, and use companions.
        self.finds_queries = True  # Whether the split uses queries that no option names.
        self.left_out: list[str] = []  # Held-out files that the training glob took in.
        self.parses_label_lists = True  # Whether a cell such as ('a', 'b') is read as Python's.
        self.moved: np.ndarray | None = None  # After growing: where each earlier feature now is.
        self.labels_are_ids = False  # Whether they are items, whose spelling must match exactly.
        self.grows_labels = False  # Whether `fit_like` adds new labels to the classes.
        self.moved_labels: np.ndarray | None = None  # If it did: where each earlier one now is.
        self.has_new_labels = False  # After `fit_like`: whether the outputs get a new meaning.
        self._stated_classes = stated_classes(classes, labels)

    @property
    def has_two_classes(self) -> bool:
        return self.labels == "classes" and len(self.classes or ()) == 2

    def fit(self, source: Source, split: Split) -> Parts:
        """Read the training source. `split(n_rows)` gives its training and validation rows."""
        cached, self.width = CachedSplit(split, self.labels), 0
        self.parses_label_lists = self.screens_rows = self.finds_queries = True
        rows, labels = self._fit(files := self._files(source), cached)
        self.classes = self._classes_of(labels)
        if self._chooses_scaling:
            steps, reason = scaling_for(rows)
            self.weighting = Weighting(steps)
            if steps:
                log.info(f"{describe(files)} {reason}, so it gets 'data.weighting=[{steps[0]}]'")
        self.weighting.fit(rows, cached(len(rows), labels)[0])
        parts = self._parts(rows, labels, cached)
        self.width = rows.width
        return parts

    def read_again(self, state: Mapping[str, Any], source: Source, split: Split) -> Parts:
        """Return what `fit` gave for this source, using the state that it left, without fitting."""
        self.load_state_dict(state)
        rows, labels = self._read_again(self._files(source))
        return self._parts(rows, labels, CachedSplit(split, self.labels))

    def _read_again(self, files: list[Path]) -> tuple[SparseRows, Labels]:
        return self._read_further(files)

    def fit_like(
        self, state: Mapping[str, Any], source: Source, split: Split, grow: bool = False
    ) -> Parts:
        """Read training data with the encoding and classes of a model that is trained further.

        With `grow`, the training rows' new features are added to the encoding.
        """
        self.load_state_dict({**state, "labels": self.labels})
        files, cached = self._files(source), CachedSplit(split, self.labels)
        if grow and not self.hash_features:  # A hashed feature has a row already.
            rows, labels = self._read_growing(files, cached)
        else:
            rows, labels = self._read_further(files)
        if self.labels_are_ids and self.classes and state["labels"] == self.labels:
            if self.grows_labels:
                self._grow_labels(self.classes, labels)
        else:
            self.has_new_labels = state["labels"] != self.labels or self._has_other_classes(labels)
        if self.has_new_labels:
            self.classes = self._classes_of(labels)
            log.warning(
                f"{labels.name} has other labels than the checkpoint was trained on, so the "
                "model's outputs have to learn a new meaning"
            )
        return self._parts(rows, labels, cached)

    def _classes_of(self, labels: Labels) -> list[Any] | None:
        return self._stated_classes or fit_classes(labels, self.labels, self.labels_are_ids)

    def _grow_labels(self, earlier: list[Any], labels: Labels) -> None:
        found = self._classes_of(labels) or []
        self.classes, self.moved_labels = grown_classes(earlier, found, self.moved, self.width)
        if len(self.classes) > len(earlier):
            log.info(f"{labels.name}: {len(self.classes):,} labels, up from {len(earlier):,}.")
        if type(self.classes[0]) is not type(earlier[0]):
            log.warning("A new label is no plain whole number, so all labels are now texts.")
        if self._stated_classes and len(self.classes) == len(earlier):  # It may be inherited.
            is_new = class_numbers(labels, earlier, are_ids=True) < 0
            if is_new.any():
                raise labels.fault(
                    is_new.argmax(),
                    "is new, but data.classes names no new label. To learn it, set "
                    "data.classes=null or add it there; to leave it out, set data.grow=false",
                )

    def _read_growing(self, files: list[Path], split: CachedSplit) -> tuple[SparseRows, Labels]:
        rows, labels, self.moved = self._grow(files, split)
        earlier, self.weighting = self.weighting, Weighting(self.weighting.steps)
        self.weighting.fit(rows, split(len(rows), labels)[0])
        self.weighting.keep(earlier, self.moved)
        if rows.width > self.width:
            log.info(f"{labels.name}: {rows.width:,} features, up from {self.width:,}.")
        self.width = rows.width
        return rows, labels

    def _grow(self, files: list[Path], split: CachedSplit) -> tuple[SparseRows, Labels, np.ndarray]:
        """Return the rows at the new width, their labels, and each earlier feature's new column."""
        raise ConfigError(f"data.grow is for data=table and data=libsvm, not data={self.format}")

    def fields(self) -> list[int]:
        """Return how many features each field has. A field's features are consecutive."""
        raise ConfigError(
            "the model asks for fields, but only a table's columns and libffm's field:index:value "
            "have them. If each field's features lie together, give their numbers, as in "
            "'model.fields=[943,1682]'"
        )

    def name_of(self, feature: int) -> str:
        """Return a feature's name in the terms of the user's file."""
        return f"{'hashed ' * bool(self.hash_features)}column {feature}"

    def _has_other_classes(self, labels: Labels) -> bool:
        if self._stated_classes is not None:
            return set(self._stated_classes) != set(self.classes or ())
        if self.classes is None or (self.classes == [0, 1] and are_soft(labels)):
            return False
        is_new = class_numbers(labels, self.classes) < 0
        found = np.unique(as_numbers(labels)).tolist() if is_new.any() else None
        is_another_coding = self.classes in _BINARY_CODINGS and found in _BINARY_CODINGS
        return bool(is_new.all()) or is_another_coding

    def _read_further(self, files: list[Path]) -> tuple[SparseRows, Labels]:
        rows, labels = self._read(files, labelled=True)
        assert labels is not None
        return rows, labels

    def read(self, source: Source, *, labelled: bool = True) -> SparseDataset:
        """Read a later file as the training one was. With `labelled=False`, ignore any labels."""
        self._require_fitted()
        return self._dataset(*self._read(self._files(source), labelled))

    def encode(self, matrix: Any) -> SparseDataset:
        """Encode a SciPy matrix with the training file's columns in the same way as that file."""
        self._require_fitted()
        return self._dataset(self._conform(SparseRows.from_scipy(matrix), "the matrix"), None)

    def state_dict(self) -> dict[str, Any]:
        """Return the fitted state as plain data and tensors (see docs/reference/formats.md)."""
        self._require_fitted()
        classes: Any = self.classes and list(self.classes)
        if classes and not isinstance(classes[0], str):
            classes = torch.tensor(classes, dtype=torch.int64, device="cpu")
        return {
            "version": migrate.READER_VERSION,
            "format": self.format,
            "labels": self.labels,
            "classes": classes,
            "width": self.width,
            "hash_features": self.hash_features,
            "weighting": self.weighting.state(),
            "parses_label_lists": self.parses_label_lists,
            "screens_rows": self.screens_rows,
            "finds_queries": self.finds_queries,
            "left_out": list(self.left_out),
            **self._state(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load a fitted state, which overrides the options that shaped it."""
        state = migrate.reader_state(state)
        if (saved := state.get("format")) != self.format:
            raise ConfigError(f"data={self.format}, but the model was trained with data={saved}")
        if (kind := state.get("labels")) != self.labels:
            raise ConfigError(
                f'task={TASKS[self.labels]} (labels="{self.labels}"), but the model was trained '
                f'with task={TASKS.get(str(kind))} (labels="{kind}")'
            )
        try:
            width, classes = state["width"], state["classes"]
            self.hash_features = state["hash_features"]
            self.parses_label_lists = state["parses_label_lists"]
            self.screens_rows, self.finds_queries = state["screens_rows"], state["finds_queries"]
            self.left_out = list(state["left_out"])
            if not 0 < width <= MAX_WIDTH or self.hash_features not in (None, width):
                raise ValueError(f"width {width} with hash_features {self.hash_features}")
            self.classes = classes.tolist() if isinstance(classes, torch.Tensor) else classes
            self.weighting = Weighting.from_state(state["weighting"], width)
            self.width = width
            self._load_state(state)
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            self.width = 0
            raise CheckpointError(
                f"the saved reader is malformed ({error!r}); use another checkpoint"
            ) from None

    @abc.abstractmethod
    def _fit(self, files: list[Path], split: CachedSplit) -> tuple[SparseRows, Labels]:
        """Learn the format's own state, and return every row, not yet weighted."""

    @abc.abstractmethod
    def _read(self, files: list[Path], labelled: bool) -> tuple[SparseRows, Labels | None]:
        """Return every row at the fitted width, not yet weighted."""

    def _state(self) -> dict[str, Any]:
        return {}

    def _load_state(self, state: Mapping[str, Any]) -> None:
        return

    def _files(self, source: Source) -> list[Path]:
        return find_files(source, keep_repeats=not self.screens_rows)

    def _add_companions(self, labels: Labels, files: list[Path], rows: Sequence[int]) -> None:
        if self.screens_rows:
            add_companions(labels, files, rows, self.finds_queries or self.labels == "grades")
        if self.labels == "grades" and labels.groups is None:
            raise ConfigError(
                f"task=ranking needs each row's query; name a table's column of them in "
                f"data.group, or give the queries' sizes in {files[0]}.query"
            )

    def _conform(self, rows: SparseRows, name: str) -> SparseRows:
        """Bring raw columns to the fitted width."""
        if self.hash_features:
            return hash_columns(rows.offsets, rows.columns, rows.values, self.hash_features)
        kept = drop_columns(rows.offsets, rows.columns, rows.values, self.width)
        report_dropped(name, len(rows.values) - len(kept.values), self.width)
        return kept

    def _dataset(self, rows: SparseRows, labels: Labels | None) -> SparseDataset:
        if labels is None:
            return SparseDataset(self.weighting.apply(rows), None, self.classes)
        targets, unseen = encode_labels(labels, self.labels, self.classes, self.labels_are_ids)
        named = {
            "unseen_labels": unseen,
            WEIGHT: labels.weights,
            GROUP: labels.groups if self.labels == "grades" else None,
            METRIC_GROUP: labels.groups if self.has_two_classes else None,
        }
        extras = {name: column for name, column in named.items() if column is not None}
        return SparseDataset(self.weighting.apply(rows), targets, self.classes, extras)

    def _parts(self, rows: SparseRows, labels: Labels, split: CachedSplit) -> Parts:
        whole = self._dataset(rows, labels)
        training, validation = split(len(rows), labels)
        for name, part in (("training", training), ("validation", validation)):
            if labels.weights is not None and len(part) and not labels.weights[part].any():
                raise DataError(
                    f"{labels.name}: every {name} row has the weight 0; drop such rows, or change "
                    "data.val_split or data.val_fraction"
                )
        if GROUP in whole.stored_extras and whole.stored_extras[GROUP].max() + 1 == len(whole):
            raise DataError(
                f"{labels.name}: every query has one row, so there is nothing to rank; check "
                "data.group or qid"
            )
        train = copy.copy(whole) if len(training) == len(whole) else whole.subset(training)
        # Training computes no metrics, so its batches need not carry the groups.
        train.stored_extras = {k: v for k, v in whole.stored_extras.items() if k != METRIC_GROUP}
        return train, whole.subset(validation) if len(validation) else None

    def _require_fitted(self) -> None:
        if not self.width:
            raise DataError("the reader is not fitted; call fit or load_state_dict first")
