"""The estimators for classes and for real values."""

from typing import Any

import numpy as np
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils.multiclass import check_classification_targets

from trainer.errors import DataError
from trainer.estimators.base import Estimator
from trainer.readers.classes import stated_classes


class Classifier(ClassifierMixin, Estimator):
    """Trains as `task=classification` does. What you leave as None has the command's default.

    Args:
        model: A bundled model's name, such as "deepfm", or your own class or its dotted path.
        roles: The roles of a frame's columns, as `{"user": "id"}`. The others are inferred.
        options: Any other keys of the command, as `{"optimizer.lr": 0.1, "device_ids": [1]}`.
        random_state: The run's `seed`.
        verbose: Show the progress, and a line for each evaluation.

    Attributes:
        classes_: The sorted labels, in the order of `predict_proba`'s columns.
        metrics_: The best weights' metrics, under "val".
        history_: A dict for each evaluation, like a row of `history.csv`.
        model_: The model on the CPU, as `load_model` gives it.
    """

    _task = "classification"

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return each row's probability of each of the `classes_`."""
        scores = self._scores(X)
        if len(self.classes_) == 2:
            return np.column_stack([1 - scores, scores])
        return scores.reshape(-1, len(self.classes_))

    def predict(self, X: Any) -> np.ndarray:
        """Return each row's most probable label."""
        best = self.predict_proba(X).argmax(1)
        return self.classes_[best]

    def _learn_labels(self, y: np.ndarray, weights: np.ndarray | None) -> dict[str, Any]:
        check_classification_targets(y)
        self.classes_ = np.unique(y)
        if len(counted := np.unique(y if weights is None else y[weights > 0])) < 2:
            raise DataError(f"y has only one class that counts, {counted[0]}; add rows of another")
        # Stated, the run's classes have the order of `classes_`, whatever their spelling.
        return {"data.classes": self._names()}

    def _labels_to_write(self, y: np.ndarray) -> np.ndarray:
        if not (is_known := np.isin(y, self.classes_)).all():
            raise DataError(f"y has the label {y[is_known.argmin()]}, which fit did not get")
        return np.array(self._names())[np.searchsorted(self.classes_, y)]

    def _names(self) -> list[Any] | None:
        """Return the classes as a data file spells them, in which 1.0 is 1."""
        names = [int(each) if isinstance(each, float) else each for each in self.classes_.tolist()]
        return stated_classes(names, "classes")


class Regressor(RegressorMixin, Estimator):
    """Trains as `task=regression` does, with the parameters and attributes of `Classifier`."""

    _task = "regression"

    def predict(self, X: Any) -> np.ndarray:
        """Return a value for each row, in the units of `y`."""
        return self._scores(X)

    def _learn_labels(self, y: np.ndarray, weights: np.ndarray | None) -> dict[str, Any]:
        return {}

    def _labels_to_write(self, y: np.ndarray) -> np.ndarray:
        return y.astype(np.float64)
