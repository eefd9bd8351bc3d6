"""The best that a model can do if it ignores its features: its outputs, and their loss."""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from trainer.tasks.base import Task
from trainer.tasks.retrieval import Retrieval
from trainer.tasks.supervised import Classification, Multilabel, Regression

_MOST_CLASSES = 1 << 25
_BUNDLED = Classification, Multilabel, Regression
_PRIOR = 0.5  # Rows of each class that are added to those seen, so that no probability is 0.


class Targets(NamedTuple):
    values: Any  # An array, a SciPy matrix of label sets, or None if they are not at hand.
    weights: np.ndarray | None = None


def best_outputs(task: Task, train: Targets, outputs: int) -> np.ndarray | None:
    """Return the best constant logits or values for a bundled task, one for each output."""
    if type(task) is Retrieval:
        return _label_biases(train, outputs)
    if (targets := _usable(task, train)) is None:
        return None
    if isinstance(task, Regression):
        mean = np.average(targets.astype(np.float64), axis=0, weights=train.weights)
        best = np.ravel((mean - task.target_mean) / task.target_scale)
    elif (probabilities := _probabilities(task, train, max(outputs, 2))) is None:
        return None
    elif isinstance(task, Multilabel):
        best = np.log(probabilities) - np.log1p(-probabilities)
    else:
        logs = np.log(probabilities)
        best = logs[1:] - logs[0] if outputs == 1 else logs - logs.mean()
    return best if best.shape == (outputs,) else None


def _label_biases(train: Targets, labels: int) -> np.ndarray | None:
    """Return the labels' log frequencies. They are centred, as a later label gets 0."""
    if not scipy.sparse.issparse(train.values) or train.values.shape[1] != labels:
        return None
    weights = train.weights
    if weights is not None and weights.any():
        weights = weights / weights[weights > 0].mean()
    logs = np.log(class_totals(train.values, weights, labels)[0].astype(np.float64) + _PRIOR)
    return logs - logs.mean()


def loss_of_best(task: Task, train: Targets, scored: Targets) -> float | None:
    """Return the loss on the `scored` rows of the constant that suits the `train` rows best."""
    fitted, targets = _usable(task, train), _usable(task, scored)
    if fitted is None or targets is None:
        return None
    if isinstance(task, Regression):
        mean = np.average(fitted.astype(np.float64), axis=0, weights=train.weights)
        errors = np.square((targets - mean) / task.target_scale).reshape(len(targets), -1)
        return float(np.average(errors.sum(1), weights=scored.weights))
    is_of_sets = isinstance(task, Multilabel)
    if not is_of_sets and fitted.min() == fitted.max():  # A constant is then unbeatable.
        return None
    count = fitted.shape[1] if is_of_sets else int(max(fitted.max(), targets.max(), 1)) + 1
    if (probabilities := _probabilities(task, train, count)) is None:
        return None
    totals, rows = class_totals(targets, scored.weights, count)
    losses = -_class_weights(task) * totals / rows * np.log(probabilities)
    if is_of_sets:
        losses -= (1 - totals / rows) * np.log1p(-probabilities)
    return float(losses.sum())


def class_totals(targets: Any, weights: np.ndarray | None, classes: int) -> tuple[np.ndarray, Any]:
    """Return the weight of each class and of all rows. Float targets are shares of class 1."""
    rows = targets.shape[0] if weights is None else weights.sum()
    if targets.ndim == 2:
        return targets.sum(axis=0) if weights is None else targets.T @ weights, rows
    if targets.dtype.kind == "f":
        yes = rows * np.average(targets.astype(np.float64), weights=weights)
        return np.array([rows - yes, yes]), rows
    return np.bincount(targets, weights, minlength=classes), rows


def _probabilities(task: Task, train: Targets, classes: int) -> np.ndarray | None:
    """Return each class's or label's weighted frequency; None if the class weights do not fit."""
    totals, rows = class_totals(_usable(task, train), train.weights, classes)
    class_weights = _class_weights(task)
    if np.shape(class_weights) not in ((), totals.shape):
        return None
    weights = train.weights
    # Weights far below 1 must not be drowned by the prior.
    prior = _PRIOR * (1 if weights is None else min(weights[weights > 0].mean(), 1))
    masses = class_weights * totals + prior
    return masses / (masses + rows - totals + prior if train.values.ndim == 2 else masses.sum())


def _class_weights(task: Any) -> Any:
    return 1.0 if task.class_weights is None else task.class_weights.double().cpu().numpy()


def _usable(task: Task, given: Targets) -> Any:
    """Return the values, or None unless they are in the form that our readers give this task."""
    values = given.values
    if type(task) not in _BUNDLED or values is None or not values.shape[0]:
        return None
    if given.weights is not None and not given.weights.any():
        return None
    if isinstance(task, Multilabel):
        is_of_sets = values.ndim == 2 and values.min() >= 0 and values.max() <= 1
        return values if is_of_sets else None
    if not isinstance(values, np.ndarray):
        return None
    if isinstance(task, Regression):
        return values
    if values.ndim != 1:
        return None
    if (values == values.clip(0, _MOST_CLASSES) // 1).all():
        return values.astype(int)
    return values if (values == values.clip(0, 1)).all() else None
