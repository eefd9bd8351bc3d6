"""Saying so when a run ends no better than a model that ignores its features."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from trainer.experiment.data import class_totals, weights_in
from trainer.readers.torch_data import known_classes
from trainer.sparse import SparseDataset
from trainer.tasks import Classification, Multilabel, Regression, Task

log = logging.getLogger("trainer")
_MARGIN = 0.99  # A loss within a hundredth of the constant's is no better.
_FEW_STEPS = 50
_MOST_CLASSES = 1 << 25
_KINDS = {Classification: "classes", Multilabel: "sets", Regression: "values"}
_PART_NAMES = {"val": "validation", "test": "test", "train": "training"}


def loss_to_beat(task: Task, train: Any, scored: Any) -> float | None:
    """That of the best constant for the training targets, if the task and the data allow."""
    kind = _KINDS.get(type(task))
    fitted, targets = _targets(train, kind), _targets(scored, kind)
    if fitted is None or targets is None:
        return None
    own, weights = weights_in(train), weights_in(scored)
    if weights is not None and not weights.any():
        return None
    if isinstance(task, Regression):
        mean = np.average(fitted.astype(np.float64), axis=0, weights=own)
        errors = np.square((targets - mean) / task.target_scale).reshape(len(targets), -1)
        return _MARGIN * float(np.average(errors.sum(1), weights=weights))
    if kind == "classes" and fitted.min() == fitted.max():  # A constant is then unbeatable.
        return None
    given: Any = task.class_weights
    count = fitted.shape[1] if kind == "sets" else int(max(fitted.max(), targets.max(), 1)) + 1
    if given is not None and len(given) != count:
        return None
    totals, rows = class_totals(targets, weights, count)
    compute = _of_label_sets if kind == "sets" else _of_classes
    class_weights = 1 if given is None else given.cpu().numpy()
    return _MARGIN * compute(*class_totals(fitted, own, count), totals / rows, class_weights)


def _targets(dataset: Any, kind: str | None) -> Any:
    """None unless they are at hand, and in the form that our readers give."""
    if isinstance(dataset, SparseDataset):
        targets = dataset.targets
    else:
        is_plain = kind == "classes" and getattr(dataset, "target_transform", None) is None
        targets = known_classes(dataset) if is_plain else None
    if kind is None or targets is None:
        return None
    if kind == "sets":
        return targets if targets.ndim == 2 else None
    if not isinstance(targets, np.ndarray):
        return None
    if kind == "values":
        return targets
    are_class_numbers = targets.ndim == 1 and (targets == targets.clip(0, _MOST_CLASSES) // 1).all()
    if are_class_numbers:
        return targets.astype(int)
    return targets if targets.ndim == 1 and (targets == targets.clip(0, 1)).all() else None


def _of_classes(totals: np.ndarray, rows: float, shares: np.ndarray, weights: Any) -> float:
    """`totals` are by class, of the training `rows`; `shares` are of the scored ones."""
    masses = weights * np.where(totals > 0, totals, 0.5)
    return float(-(shares * weights * np.log(np.maximum(masses / masses.sum(), 1e-12))).sum())


def _of_label_sets(totals: np.ndarray, rows: float, shares: np.ndarray, weights: Any) -> float:
    yes = weights * np.where(totals > 0, totals, 0.5)
    no = np.where(rows > totals, rows - totals, 0.5)
    chance = np.maximum(yes / (yes + no), 1e-12)
    return float(-(weights * shares * np.log(chance) + (1 - shares) * np.log1p(-chance)).sum())


def warn_if_no_better(
    task: Task,
    datasets: Mapping[str, Any],
    metrics: Mapping[str, Mapping[str, float]],
    history: Sequence[Mapping[str, float]],
) -> None:
    train, last = datasets["train"], history[-1]
    losses = {part: metrics[part]["loss"] for part in metrics if metrics[part] and part in datasets}
    losses["train"] = last.get("train_loss", np.nan)
    part, loss = next(iter(losses.items()))
    goal, training_goal = (
        loss_to_beat(task, train, datasets[part]),
        loss_to_beat(task, train, train),
    )
    if goal is None or training_goal is None or not loss >= goal:
        return

    if losses["train"] > 1.1 * training_goal:
        cause = (
            "It does not even fit the training rows. Lower optimizer.lr, or scale the features: "
            "'data.weighting=[standardise]' if they are dense, or else [max_abs]"
        )
    elif last["step"] < _FEW_STEPS:
        cause = f"It took only {last['step']:,} steps; lower data.batch_size, or train for longer"
    elif losses["train"] < 0.9 * training_goal:
        cause = (
            "It fits the training rows, so it has learned them by heart. Ignore identifiers, add "
            "optimizer.weight_decay, lower optimizer.lr, or get more rows"
        )
    else:
        cause = "The features may say nothing about the label, or optimizer.lr may be too low"
    log.warning(
        f"The model is no better than a constant: its {_PART_NAMES[part]} loss is {loss:.4g}, and "
        f"a constant's is {goal / _MARGIN:.4g}. {cause}."
    )
