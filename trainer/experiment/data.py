"""The `data` part of a config, as datasets and loaders."""

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from trainer.errors import ConfigError
from trainer.experiment.config import components
from trainer.experiment.config.schema import DATA_KEYS, Component, Config, Data
from trainer.experiment.models import wanted_sizes
from trainer.readers import Reader, TorchData
from trainer.readers.folders import without_held_out
from trainer.readers.holdout import Holdout
from trainer.sparse import SparseDataset, SparseLoader
from trainer.tasks.constant import class_totals

PARTS = ("train", "val", "test")


def checked_data(data: Data) -> Data:
    """Refuse unknown keys, and make paths absolute so that a resume works from any folder."""
    kind = components.check_keys(data.reader, "data", DATA_KEYS)
    if not (isinstance(kind, type) and issubclass(kind, Reader)):
        return data
    paths: dict[str, Any] = {}
    for part in PARTS:
        source = getattr(data, part)
        if part == "val" and (sets := named_sets(source)):
            paths[part] = {name: _paths(each, f"val.{name}") for name, each in sets.items()}
        elif source is not None:
            paths[part] = _paths(source, part)
    return dataclasses.replace(data, **paths)


def named_sets(val: Any) -> dict[str, Any]:
    """Return the named sources in `data.val`, if it has several. One that is null is left out."""
    if not isinstance(val, dict) or "_target_" in val:
        return {}
    return {str(name): source for name, source in val.items() if source is not None}


def _paths(source: Any, part: str) -> str | list[str]:
    if isinstance(source, dict):
        raise ConfigError(f"data.{part} is {source}; give a path, or use data=torch")
    return [_absolute(path) for path in source] if isinstance(source, list) else _absolute(source)


def _absolute(path: Any) -> str:
    return os.path.abspath(os.path.expanduser(str(path)))


def make_reader(config: Config) -> Any:
    options = dict(config.data.reader)
    if isinstance(path := options.get("collate_fn"), str):
        options["collate_fn"] = {"_target_": path, "_partial_": True}
    task = components.locate(config.task, "task")
    named = components.parameters_of(components.locate(options, "data"))
    if "by_field" in named and "fields" in wanted_sizes(config.model):
        options.setdefault("by_field", True)
    reader = components.build(options, "data", labels=getattr(task, "labels", "classes"))
    if isinstance(reader, Reader):
        reader.labels_are_ids = getattr(task, "has_label_table", False)
    return reader


class Datasets:
    """Reads the files or builds the datasets that a config names, and makes their loaders."""

    def __init__(self, config: Config) -> None:
        self.data, self.seed, self.reader = config.data, config.seed, make_reader(config)
        self.split_ends: list[int] = []  # As `Holdout.ends`, once rows have been held out.
        self._fits_its_own = config.checkpoint is None or config.data.refit

    def training(
        self, encoding: Mapping[str, Any] | None, grow: bool, earlier_ends: Sequence[int]
    ) -> dict[str, Any]:
        """Read `train`, and `val` or each `val.NAME`. With no `encoding`, the reader is fitted."""
        data, source = self.data, self._source("train")
        parts = [f"val.{name}" for name in named_sets(data.val)] or ["val"] * (data.val is not None)
        left_out: list[str] = []
        if isinstance(self.reader, Reader) and (encoding is None or encoding["screens_rows"]):
            held = [self._source(part) for part in parts + ["test"] * (data.test is not None)]
            # What the checkpoint's run left out stays out, until another test set takes its place.
            is_kept = self._fits_its_own or data.test is None
            earlier = encoding["left_out"] if encoding and is_kept else []
            source, left_out = without_held_out(source, held, earlier)
        fraction = data.val_fraction if data.val is None else 0
        split = Holdout(fraction, data.val_split, self.seed, earlier_ends)
        if encoding is None:
            train, val = self.reader.fit(source, split)
        elif self._fits_its_own:  # It is resumed.
            train, val = self.reader.read_again(encoding, source, split)
        else:
            train, val = self.reader.fit_like(encoding, source, split, grow)
        self.reader.left_out = left_out
        if val is not None:
            self.split_ends = split.ends(len(train) + len(val))
        if data.val is None:
            return {"train": train} | ({} if val is None else {"val": val})
        return {"train": train} | {part: self.read(part) for part in parts}

    def read(self, part: str, labelled: bool = True) -> Any:
        return self.reader.read(self._source(part), labelled=labelled)

    def _source(self, part: str) -> Any:
        key, _, name = part.partition(".")
        source = named_sets(self.data.val)[name] if name else getattr(self.data, key)
        if source is None:
            example = "._target_=my_data.Rows" if isinstance(self.reader, TorchData) else "=FILE"
            raise ConfigError(f"data.{part} is not set; add data.{part}{example}")
        return components.build(source, f"data.{part}") if isinstance(source, dict) else source

    def loader(self, dataset: Any, is_training: bool = False) -> Iterable[Any]:
        data, shuffle = self.data, is_training and self.data.shuffle
        drop_last = is_training and data.drop_last
        if isinstance(dataset, SparseDataset):
            order = data.batch_size, None, shuffle, self.seed
            return SparseLoader(dataset, *order, data.layout, data.resident, drop_last)
        return self.reader.loader(dataset, data.batch_size, shuffle, self.seed, drop_last)

    def read_with_kept(self, part: str, labelled: bool, exact: bool) -> tuple[Any, dict[str, Any]]:
        """Read a part of the data, and with it the cells of the columns in `data.keep`."""
        if hasattr(self.reader, "read_with_kept") and self.reader.keep:
            return self.reader.read_with_kept(self._source(part), labelled=labelled, exact=exact)
        return self.read(part, labelled), {}

    def size(self, name: str) -> int | list[int]:
        """Return the `in_features`, `out_features` or `fields` that the training data has."""
        reader = self.reader
        if name == "fields":
            if not hasattr(reader, "fields"):
                raise ConfigError(
                    "the model asks for fields, which this data lacks; set model.fields"
                )
            return reader.fields()
        if name == "in_features":
            return int(reader.width)
        count = (
            reader.count_outputs() if isinstance(reader, TorchData) else len(reader.classes or [0])
        )
        return 1 if count == 2 and reader.labels == "classes" else count


def summary(part: str, dataset: Any) -> str:
    if isinstance(dataset, SparseDataset):
        return f"{part} {dataset.shape[0]:,} x {dataset.shape[1]:,}"
    return f"{part} {len(dataset):,} rows" if hasattr(dataset, "__len__") else f"{part} a stream"


def fitted_task(task: Component, train: Any, labels: str) -> Component:
    """Fill in the task's class weights, or its targets' mean and scale, from the training rows."""
    if task.get("class_weights") == "balanced":
        return task | {"class_weights": _balanced_weights(train, labels)}
    named = components.parameters_of(components.locate(task, "task"))
    if {"target_mean", "target_scale"} <= named.keys() and isinstance(train, SparseDataset):
        targets, weights = train.targets.astype(np.float64), train.weights
        mean = np.average(targets, weights=weights)
        scale = np.sqrt(np.average(np.square(targets - mean), weights=weights))
        return {"target_mean": float(mean), "target_scale": float(scale) or 1.0} | task
    return task


def _balanced_weights(dataset: Any, labels: str) -> list[float]:
    """Compute weights under which every class, or each label's yes and no, counts the same."""
    if not isinstance(dataset, SparseDataset) or dataset.classes is None:
        raise ConfigError("task.class_weights=balanced needs a data file; give a list of weights")
    counts, rows = class_totals(dataset.targets, dataset.weights, len(dataset.classes))
    counts = np.where(counts > 0, counts, 1)
    if labels == "sets":
        return (np.where(rows > counts, rows - counts, 1) / counts).tolist()
    return (rows / len(counts) / counts).tolist()
