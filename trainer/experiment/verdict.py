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
_PART_NAMES = {"val": "validation", "test": "test", "train": "training"}


def loss_to_beat(task: Task, train: Any, scored: Any) -> float | None:
    """That of the best constant for the training targets, if the task and the data allow."""
    fitted, targets = _targets(train), _targets(scored)
    if fitted is None or targets is None:
        return None
    if type(task) is Regression:
        errors = (targets - fitted.mean(axis=0, dtype=np.float64)) / task.target_scale
        return _MARGIN * float(np.square(errors).sum() / len(targets))
    if type(task) not in (Classification, Multilabel):
        return None
    weights: Any = 1 if task.class_weights is None else task.class_weights.cpu().numpy()  # type: ignore[operator]
    is_multilabel = type(task) is Multilabel
    return _MARGIN * (_of_label_sets if is_multilabel else _of_classes)(fitted, targets, weights)


def _targets(dataset: Any) -> Any:
    return dataset.targets if isinstance(dataset, SparseDataset) else known_classes(dataset)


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
    losses = {part: values["loss"] for part, values in metrics.items() if values}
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
