"""What the estimators share: their parameters as config keys, fitting, scoring and saving."""

import abc
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa
import scipy.sparse
from sklearn.base import BaseEstimator
from sklearn.utils import Tags, check_array, check_consistent_length, column_or_1d
from sklearn.utils.validation import check_is_fitted, validate_data

from trainer.errors import ConfigError, DataError, OutputError
from trainer.estimators import files
from trainer.estimators.files import Examples
from trainer.experiment.config.keywords import composed
from trainer.experiment.config.spelling import check_key
from trainer.experiment.held_run import train_and_hold
from trainer.experiment.trained import TrainedModel
from trainer.readers.tabular.sources import has_named_columns

# Keys that `options` may not have, and what to do in their place.
_NOT_OPTIONS = {
    **dict.fromkeys(("data", "data._target_"), "X chooses the reader, whose keys start with data."),
    **dict.fromkeys(
        ("task", "task._target_"), "the class is the task, whose keys start with task."
    ),
    "data.train": "give the rows to fit",
    **dict.fromkeys(("mode", "resume", "checkpoint"), "save the run, and use the command"),
    "data.classes": "the classes are the labels in y",
}
_MATRIX: dict[str, Any] = {"accept_sparse": "csr", "dtype": [np.float64, np.float32]}


class Estimator(BaseEstimator, abc.ABC):
    """The base class of `Classifier` and `Regressor`."""

    _task: ClassVar[str]

    def __init__(
        self,
        model: str | type | None = None,
        *,
        roles: Mapping[str, str] | None = None,
        options: Mapping[str, Any] | None = None,
        random_state: int | np.random.RandomState | None = None,
        verbose: bool = False,
    ) -> None:
        self.model, self.roles, self.options = model, roles, options
        self.random_state, self.verbose = random_state, verbose

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the parameters and, if `deep`, each key of `options` too."""
        own = super().get_params(deep=False)
        return {**self.options, **own} if deep and isinstance(self.options, Mapping) else own

    def set_params(self, **params: Any) -> Self:
        """Set parameters. Any other name is a key for `options`, so a search can vary it."""
        own = self.get_params(deep=False)
        keys = {name: value for name, value in params.items() if name not in own}
        for key in keys:
            check_key(key)
        super().set_params(**{name: params[name] for name in params.keys() & own})
        if keys:
            self.options = {**(self.options or {}), **keys}
        return self

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train a new model on a frame, a SciPy matrix or an array, and keep its best weights."""
        for name in [name for name in vars(self) if name.endswith("_")]:
            delattr(self, name)  # A fit that fails must not leave the last one's model.
        keys = self._keys()
        examples = self._examples(X, y, sample_weight, keys.get("data.decimal", "."), reset=True)
        keys |= {"task": self._task} | _data_keys(keys, examples, getattr(y, "name", None))
        keys |= self._learn_labels(examples.labels, examples.weights)
        with tempfile.TemporaryDirectory(prefix="trainer-") as scratch:
            names = keys.get("data.label"), keys.get("data.weight")
            file = keys["data.train"] = self._write(examples, Path(scratch), *names)
            del examples  # The reader makes its own copy.
            try:
                held = train_and_hold(composed(keys), Path(scratch), bool(self.verbose))
            except (DataError, ConfigError) as error:  # The user has never seen that file.
                error.args = (str(error).replace(str(file), "X"),)
                raise
        self._run_, outcome = held
        self.history_, self.metrics_ = self._run_.history, outcome.metrics
        return self

    def save(
        self,
        folder: str | os.PathLike[str],
        X: Any = None,
        y: Any = None,
        sample_weight: Any = None,
    ) -> Path:
        """Write an ordinary run into a new folder, and return its path.

        Given the arguments of `fit` again, it also writes those rows, which a resume will read.
        """
        check_is_fitted(self)
        path, data, train = Path(folder).expanduser().absolute(), self._run_.config["data"], None
        if path.exists() and (not path.is_dir() or any(path.iterdir())):
            raise OutputError(f"{path} is in use; save to a new or empty folder")
        if any(each is not None for each in (X, y, sample_weight)):
            examples = self._examples(X, y, sample_weight, data.get("decimal", "."), reset=False)
            if sample_weight is not None and "label" in data and "weight" not in data:
                raise DataError("fit got no sample_weight; give save the same arguments")
            train = self._write(examples, path / "data", data.get("label"), data.get("weight"))
        self._run_.save(path, train)
        return path

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_run_")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    @property
    def model_(self) -> TrainedModel:
        return self._run_.model

    @abc.abstractmethod
    def _learn_labels(self, y: np.ndarray, weights: np.ndarray | None) -> dict[str, Any]:
        """Note what predicting needs to know of the labels, and return any keys that say so."""

    @abc.abstractmethod
    def _labels_to_write(self, y: np.ndarray) -> np.ndarray:
        """Return the labels as the numbers or texts that a data file has."""

    def _keys(self) -> dict[str, Any]:
        """Return the config keys that the parameters set."""
        if not isinstance(self.options, Mapping | None):
            raise ConfigError(
                f"options is {self.options!r}; give a dict, as in {{'optimizer.lr': 0.1}}"
            )
        keys = {str(key): value for key, value in (self.options or {}).items()}
        for key in keys.keys() & _NOT_OPTIONS:
            raise ConfigError(f"options has {key}={keys[key]}; leave it out: {_NOT_OPTIONS[key]}")
        for name, key in (("model", "model"), ("roles", "data.roles"), ("random_state", "seed")):
            if (value := getattr(self, name)) is not None:
                if key in keys:
                    raise ConfigError(f"{name}={value!r} and options both set {key}; keep one")
                keys[key] = value
        if isinstance(self.random_state, np.random.RandomState):
            keys["seed"] = self.random_state.randint(2**31)
        return keys

    def _examples(self, X: Any, y: Any, weights: Any, decimal: str, reset: bool) -> Examples:
        """Check the arguments of `fit`. With `reset`, take note of the columns."""
        names = files.column_names(X)
        if not reset and (names is not None) != hasattr(self, "feature_names_in_"):
            raise DataError("X is of another kind than in fit; give save the same arguments")
        if names is None:
            X, y = validate_data(self, X, y, reset=reset, ensure_min_samples=2, **_MATRIX)
            return Examples(X, y, _checked_weights(weights, len(y)))
        if y is None:
            raise DataError("y is None; give the labels apart from the frame, as y")
        y = column_or_1d(check_array(y, ensure_2d=False, dtype=None, input_name="y"), warn=True)
        table = files.as_table(X, names, decimal)
        check_consistent_length(range(len(table)), y)
        if reset:
            self.feature_names_in_, self.n_features_in_ = np.array(names, object), len(names)
        return Examples(table, y, _checked_weights(weights, len(y)))

    def _write(self, examples: Examples, folder: Path, label: Any, weight: Any) -> Path:
        labels = self._labels_to_write(examples.labels)
        return files.write(examples._replace(labels=labels), folder, label, weight)

    def _scores(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        if not hasattr(self, "feature_names_in_"):
            X = scipy.sparse.csr_array(validate_data(self, X, reset=False, **_MATRIX))
        elif not has_named_columns(X):  # The reader would take a matrix for encoded rows.
            raise DataError(
                f"X is a {type(X).__name__}, but the model was fitted on a frame; give a frame or "
                "a list of dicts, with the same column names"
            )
        return self.model_.scores(X).double().numpy()


def _checked_weights(weights: Any, rows: int) -> np.ndarray | None:
    if weights is None:
        return None
    weights = check_array(weights, ensure_2d=False, dtype=np.float64, input_name="sample_weight")
    if weights.shape != (rows,):
        raise DataError(
            f"sample_weight has shape {weights.shape}; give one for each of {rows} rows"
        )
    if weights.min() < 0 or not weights.any():
        raise DataError(
            f"sample_weight runs from {weights.min():g} to {weights.max():g}; give weights from "
            "zero up, and not all zero"
        )
    return weights


def _data_keys(keys: Mapping[str, Any], examples: Examples, y_name: Any) -> dict[str, Any]:
    """Choose the reader, and for a frame the names of its label and weight columns."""
    table = examples.features
    if not isinstance(table, pa.Table):
        if any(key.startswith(("data.roles", "data.group")) for key in keys):
            raise ConfigError("roles and data.group name columns, but X has no names; give a frame")
        return {"data": "matrix"}
    names = table.column_names
    label = keys.get("data.label") or (y_name if y_name and isinstance(y_name, str) else "label")
    if label in names and table[names.index(label)].to_pylist() == examples.labels.tolist():
        raise DataError(f"X has the labels as its column {label!r}; drop that column")
    chosen = {"data": "table", "data.label": files.unused_name(label, names)}
    if examples.weights is None:
        return chosen
    if weight := keys.get("data.weight"):
        raise ConfigError(f"data.weight={weight} and sample_weight both weigh the rows; keep one")
    return chosen | {"data.weight": files.unused_name("weight", [*names, chosen["data.label"]])}
