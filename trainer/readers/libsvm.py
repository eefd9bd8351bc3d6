"""LIBSVM and svmlight files."""

import bisect
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trainer.errors import ConfigError, DataError
from trainer.readers import options
from trainer.readers.base import Reader, SplitOnce
from trainer.readers.cache import Entry
from trainer.readers.columns import report_dropped
from trainer.readers.files import Source, describe
from trainer.readers.labels import Labels
from trainer.readers.parsing import Rules, parse
from trainer.sparse import SparseDataset, SparseRows
from trainer.sparse.dataset import MAX_WIDTH

log = logging.getLogger("trainer")


class LibsvmReader(Reader):
    """Rows such as `1 3:0.5 10:2`, parsed once into a mapped cache."""

    format = "libsvm"
    fitted_options = (*Reader.fitted_options, "index_base", "features")

    def __init__(
        self,
        labels: str,
        *,
        index_base: int | None = None,
        features: int | None = None,
        weighting: Sequence[str] | None = (),
        hash_features: int | None = None,
        classes: Sequence[Any] | None = None,
    ) -> None:
        super().__init__(labels, weighting, hash_features, classes)
        self.index_base = self._given_base = options.whole_number("index_base", index_base, 0, 1)
        self.features = options.whole_number("features", features, 1, MAX_WIDTH)
        if features and hash_features:
            raise ConfigError(
                f"data.features={features} and data.hash_features={hash_features} both set the "
                "width; give one of them"
            )

    def _fit(self, files: list[Path], split: SplitOnce) -> tuple[SparseRows, Labels]:
        width, hashed = self.hash_features or self.features, bool(self.hash_features)
        entry = parse(files, Rules(self._given_base, width, hashed, drop=False, labelled=True))
        rows = _rows(files, entry, need_features=True)
        self.index_base = entry.facts["base"]
        if self._given_base is None:
            log.info(f"{describe(files)}: indices are taken to count from {self.index_base}")
        if entry.facts["has_qid"]:
            log.warning(f"{describe(files)}: qid is ignored, so rows are not grouped by query")
        return rows, self._labels(files, entry)

    def _read(self, files: list[Path], labelled: bool) -> tuple[SparseRows, Labels | None]:
        hashed = bool(self.hash_features)
        entry = parse(files, Rules(self.index_base, self.width, hashed, True, labelled))
        # With labels ignored, any file with one word on each line would pass for empty rows.
        rows = _rows(files, entry, need_features=not labelled)
        report_dropped(describe(files), entry.facts["dropped"], self.width)
        return rows, self._labels(files, entry) if labelled else None

    def _labels(self, files: list[Path], entry: Entry) -> Labels:
        labels = _labels(files, entry)
        if self.labels != "sets" and not len(labels.values):
            raise DataError(
                f"{labels.locate(0)}: the row has no label, and nor has any other. If rows begin "
                "with label:weight, as in LIBSVM with instance weights, remove the weights. To "
                "predict for unlabelled rows, use mode=predict"
            )
        return labels

    def _state(self) -> dict[str, Any]:
        return {"index_base": self.index_base}

    def _load_state(self, state: Mapping[str, Any]) -> None:
        self.index_base = (0, 1).index(state["index_base"])


def _rows(files: list[Path], entry: Entry, need_features: bool) -> SparseRows:
    arrays = entry.arrays
    if not len(arrays["lines"]):
        raise DataError(f"{describe(files)} has no rows; check that it is the right file")
    if need_features and not len(arrays["values"]) + entry.facts["dropped"]:
        raise DataError(
            f"{describe(files)} has no index:value pairs. A LIBSVM row looks like '1 3:0.5 10:2'; "
            "for CSV files use data=table"
        )
    return SparseRows(arrays["offsets"], arrays["columns"], arrays["values"], entry.facts["width"])


def _labels(files: list[Path], entry: Entry) -> Labels:
    def locate(row: int) -> str:
        path = files[bisect.bisect_right(entry.facts["first_rows"], row) - 1]
        return f"{path}, line {entry.arrays['lines'][row]}"

    labels = Labels(entry.arrays["label_offsets"], entry.arrays["labels"], describe(files), locate)
    if count := entry.facts["declared_labels"]:
        first = int(labels.values.min(initial=1) > 0 and labels.values.max(initial=0) == count)
        labels.declared = range(first, first + count)
        if not (known := np.isin(labels.values, np.arange(first, first + count))).all():
            raise labels.fault(
                known.argmin(),
                f"is not one of the {count:,} that the counts line gives ({first} to "
                f"{first + count - 1}); correct one or the other",
            )
    return labels


class _LibsvmDataset(SparseDataset):
    """Keeps the reader that made it, for `like=`."""

    def __init__(self, dataset: SparseDataset, reader: LibsvmReader) -> None:
        super().__init__(
            dataset.features, dataset.stored_targets, dataset.classes, dataset.stored_extras
        )
        self.reader = reader


def read_libsvm(
    path: Source,
    *,
    labels: str = "classes",
    like: SparseDataset | None = None,
    index_base: int | None = None,
    features: int | None = None,
    weighting: Sequence[str] = (),
    hash_features: int | None = None,
    labelled: bool = True,
) -> SparseDataset:
    """Read LIBSVM or svmlight text from a path, a glob or a list of them.

    `labels` is "classes" (targets are class numbers, and `dataset.classes` has the file's own
    labels), "values" (float32) or "sets" (a sparse 0/1 matrix whose columns `classes` names).

    `like=train` reads a later file with the base, width, labels and weighting of an earlier
    result; add `labelled=False` to ignore that file's labels.
    """
    settings: dict[str, Any] = {
        "index_base": index_base,
        "features": features,
        "weighting": weighting or None,
        "hash_features": hash_features,
    }
    if like is None:
        if not labelled:
            raise ConfigError("labelled=False needs like=, the training set whose columns to use")
        reader = LibsvmReader(labels, **settings)
        dataset, _ = reader.fit(path, lambda rows: (np.arange(rows), np.arange(0)))
        return _LibsvmDataset(dataset, reader)
    if not isinstance(like, _LibsvmDataset):
        raise ConfigError(f"like is a {type(like).__name__}; give a result of read_libsvm")
    reader = like.reader
    settings["labels"] = None if labels == "classes" else labels
    for key, value in settings.items():
        used = reader.weighting.steps if key == "weighting" else getattr(reader, key)
        if value is not None and (list(value) if key == "weighting" else value) != used:
            raise ConfigError(f"{key} is {value!r}, but like was read with {used!r}; leave it out")
    return _LibsvmDataset(reader.read(path, labelled=labelled), reader)
