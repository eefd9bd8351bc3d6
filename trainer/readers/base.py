"""What every reader does: labels, weighting, the validation split and the saved state."""

import abc
import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch

from trainer.errors import CheckpointError, ConfigError, DataError, suggest
from trainer.readers import options
from trainer.readers.columns import drop_columns, hash_columns, report_dropped
from trainer.readers.files import Source, find_files
from trainer.readers.labels import TASKS, Labels, encode_labels, fit_classes
from trainer.readers.weighting import Weighting
from trainer.sparse import SparseDataset, SparseRows
from trainer.sparse.dataset import MAX_WIDTH

Split = Callable[[int], tuple[np.ndarray, np.ndarray]]
STATE_VERSION = 1


class Reader(abc.ABC):
    """Learns from a training file how to read every later file of its format.

    `labels` is "classes", "values" or "sets". `width` and `classes` are known after `fit` or
    `load_state_dict`.
    """

    format: ClassVar[str]

    def __init__(
        self, labels: str, weighting: Sequence[str] | None, hash_features: int | None
    ) -> None:
        if labels not in list(TASKS):
            raise ConfigError(f"labels is {labels!r}. {suggest(str(labels), TASKS)}")
        self.labels = labels
        self.hash_features = options.whole_number("hash_features", hash_features, 1, MAX_WIDTH)
        self.width = 0
        self.classes: list[Any] | None = None
        self.weighting = Weighting(weighting)

    def fit(self, source: Source, split: Split) -> tuple[SparseDataset, SparseDataset | None]:
        """Read the training source. `split(n_rows)` gives its training and validation rows."""
        split, self.width = functools.cache(split), 0
        rows, labels = self._fit(find_files(source), split)
        self.classes = fit_classes(labels, self.labels)
        training, validation = split(len(rows))
        self.weighting.fit(rows, training)
        whole = self._dataset(rows, labels)
        self.width = rows.width
        return (
            whole if len(training) == len(whole) else whole.subset(training),
            whole.subset(validation) if len(validation) else None,
        )

    def read(self, source: Source, *, labelled: bool = True) -> SparseDataset:
        """Read a later file as the training one was. With `labelled=False`, ignore any labels."""
        self._require_fitted()
        return self._dataset(*self._read(find_files(source), labelled))

    def encode(self, matrix: Any) -> SparseDataset:
        """Give a SciPy matrix with the training file's columns the treatment that the file had."""
        self._require_fitted()
        return self._dataset(self._conform(SparseRows.from_scipy(matrix), "the matrix"), None)

    def state_dict(self) -> dict[str, Any]:
        """All that was fitted, as plain data and tensors. docs/data.md gives the layout."""
        self._require_fitted()
        classes: Any = self.classes and list(self.classes)
        if classes and not isinstance(classes[0], str):
            classes = torch.tensor(classes, dtype=torch.int64, device="cpu")
        return {
            "version": STATE_VERSION,
            "format": self.format,
            "labels": self.labels,
            "classes": classes,
            "width": self.width,
            "hash_features": self.hash_features,
            "weighting": self.weighting.state(),
            **self._state(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take on a fitted state. It overrides the options that shaped it."""
        if (version := state.get("version")) != STATE_VERSION:
            raise CheckpointError(
                f"the saved reader has version {version!r}, but this release reads version "
                f"{STATE_VERSION}; use the release that wrote it, or a later one"
            )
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
    def _fit(self, files: list[Path], split: Split) -> tuple[SparseRows, Labels]:
        """Learn the format's own state, and return every row, not yet weighted."""

    @abc.abstractmethod
    def _read(self, files: list[Path], labelled: bool) -> tuple[SparseRows, Labels | None]:
        """Every row at the fitted width, not yet weighted."""

    def _state(self) -> dict[str, Any]:
        return {}

    def _load_state(self, state: Mapping[str, Any]) -> None:
        return

    def _conform(self, rows: SparseRows, name: str) -> SparseRows:
        """Bring raw columns to the fitted width."""
        if self.hash_features:
            return hash_columns(rows.offsets, rows.columns, rows.values, self.hash_features)
        kept = drop_columns(rows.offsets, rows.columns, rows.values, self.width)
        report_dropped(name, len(rows.values) - len(kept.values), self.width)
        return kept

    def _dataset(self, rows: SparseRows, labels: Labels | None) -> SparseDataset:
        targets = labels and encode_labels(labels, self.labels, self.classes)
        return SparseDataset(self.weighting.apply(rows), targets, self.classes)

    def _require_fitted(self) -> None:
        if not self.width:
            raise DataError("the reader is not fitted; call fit or load_state_dict first")
