"""Saying so when a run ends no better than a model that ignores its features."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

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
    if isinstance(task, Regression):
        errors = (targets - fitted.mean(axis=0, dtype=np.float64)) / task.target_scale
        return _MARGIN * float(np.square(errors).sum() / len(targets))
    if kind == "classes" and fitted.min() == fitted.max():  # A constant is then unbeatable.
        return None
    given: Any = task.class_weights
    weights = 1 if given is None else given.cpu().numpy()
    count = fitted.shape[1] if kind == "sets" else max(fitted.max(), targets.max()) + 1
    if given is not None and len(given) != count:
        return None
    return _MARGIN * (_of_label_sets if kind == "sets" else _of_classes)(fitted, targets, weights)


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
    return targets.astype(int) if are_class_numbers else None


def _of_classes(fitted: np.ndarray, targets: np.ndarray, weights: Any) -> float:
    count = max(int(fitted.max()) + 1, int(targets.max()) + 1, np.size(weights))
    masses = weights * np.maximum(np.bincount(fitted, minlength=count), 0.5)
    losses = -weights * np.log(np.maximum(masses / masses.sum(), 1e-12))
    return float(losses[targets.astype(int)].mean())


def _of_label_sets(fitted: Any, targets: Any, weights: Any) -> float:
    yes = weights * np.maximum(fitted.sum(axis=0), 0.5)
    no = np.maximum(fitted.shape[0] - fitted.sum(axis=0), 0.5)
    shares = targets.sum(axis=0) / targets.shape[0]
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
