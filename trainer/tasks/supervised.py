"""Tasks for batches of `(inputs, targets)`."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainer.backends import Loss
from trainer.backends.functions import fuses_logistic_loss, logistic_loss
from trainer.batches import GROUP, METRIC_GROUP, WEIGHT, Batch, inputs_of
from trainer.errors import ConfigError, DataError
from trainer.tasks.base import StepOutput, Task
from trainer.tasks.metrics import (
    AUROC,
    BinaryAccuracy,
    Calibration,
    GroupAUROC,
    MicroF1,
    MulticlassAccuracy,
    PrecisionAt,
    RootMeanSquaredError,
)

# Autograd's names for what only reshapes or casts a model's last output.
_VIEWS = "View", "UnsafeView", "Reshape", "Squeeze", "Unsqueeze", "Select", "Slice", "ToCopy"


class Supervised(Task):
    takes_pairs = True

    def loss_sum(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self.loss_terms(outputs, targets, "sum")

    def loss_terms(self, outputs: Tensor, targets: Tensor, reduction: str) -> Tensor:
        """Return the summed loss, or for the reduction "none" one or more terms for each row."""
        raise NotImplementedError

    def describe_loss(self, outputs: Tensor, targets: Tensor) -> Loss:
        """Check and describe `loss_sum` for compiled steps. Only the outputs' shape is read."""
        raise NotImplementedError

    def step(self, model: nn.Module, batch: Any) -> StepOutput:
        is_sequence = isinstance(batch, tuple | list | Batch)
        if not is_sequence or len(batch) != 2:
            found = type(batch).__name__ + (f" of {len(batch)}" if is_sequence else "")
            raise DataError(
                f"{type(self).__name__} takes batches of (inputs, targets), but got a {found}. "
                "Give the data targets, put any more in trainer.Batch(x, y, extras={...}), or use "
                "task=model_loss or your own Task."
            )
        inputs, targets = batch
        outputs = _full_precision(model(inputs))
        extras = batch.extras if isinstance(batch, Batch) else {}
        return self._step_output(outputs, targets, extras)

    def _step_output(
        self, outputs: Tensor, targets: Tensor, extras: Mapping[str, Any]
    ) -> StepOutput:
        if WEIGHT not in extras:
            return StepOutput(self.loss_sum(outputs, targets), targets.shape[0], outputs, targets)
        if type(self).loss_sum is not Supervised.loss_sum:
            raise ConfigError(
                f"the rows have weights, which the loss_sum of {type(self).__name__} cannot take. "
                "In its place, define loss_terms(self, outputs, targets, reduction)."
            )
        weights = row_weights(extras[WEIGHT], outputs)
        losses = self.loss_terms(outputs, targets, "none").unsqueeze(-1).flatten(1).sum(1)
        return StepOutput(
            (losses * weights).sum(),
            weights.sum(),
            outputs,
            targets,
            extras={WEIGHT: weights},
            unweighted_count=len(weights),
        )

    def predict(self, model: nn.Module, batch: Any) -> Tensor:
        inputs = inputs_of(batch)
        return self.scores(_full_precision(model(inputs)))

    def _shaped_like(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Give the targets the outputs' shape and dtype. Broadcasting would give a wrong loss."""
        if outputs.shape == targets.shape and outputs.dtype == targets.dtype:
            return targets
        if outputs.numel() != targets.numel() or outputs.shape[0] != targets.shape[0]:
            raise DataError(
                f"{type(self).__name__} got outputs of shape {list(outputs.shape)} for targets of "
                f"shape {list(targets.shape)}; give the model one output for each target"
            )
        return targets.to(outputs.dtype).reshape(outputs.shape)


def row_weights(weights: Tensor, outputs: Tensor) -> Tensor:
    if not isinstance(weights, Tensor) or weights.numel() != len(outputs):
        raise DataError(f"extras['weight'] must hold a number for each of the {len(outputs)} rows")
    return weights.flatten().to(outputs.dtype)


def _full_precision(outputs: Any) -> Tensor:
    if not isinstance(outputs, Tensor):
        raise ConfigError(
            f"the model returned a {type(outputs).__name__}, not a tensor; "
            "use task=model_loss or your own Task"
        )
    return outputs.float() if outputs.element_size() < 4 else outputs


class _Classifier(Supervised):
    class_weights: Tensor | None

    def __init__(
        self, class_weights: Sequence[float] | None = None, metrics: Mapping[str, Any] | None = None
    ) -> None:
        super().__init__(metrics)
        if isinstance(class_weights, str):  # The command has replaced "balanced" by now.
            raise ConfigError(
                f"task.class_weights is {class_weights!r}; give a list, or in a config balanced"
            )
        weights = None if class_weights is None else torch.as_tensor(class_weights).float()
        self.register_buffer("class_weights", weights, persistent=False)
        self._checked: set[torch.device] = set()
        self._has_seen_logits = False

    def _require_logits(self, outputs: Tensor) -> None:
        """Refuse a model that ends in a sigmoid or softmax, by its first output with a graph."""
        if self._has_seen_logits or outputs.grad_fn is None:
            return
        last: Any = outputs.grad_fn
        while type(last).__name__.startswith(_VIEWS):
            last = last.next_functions[0][0]
        if type(last).__name__.startswith(("SigmoidBackward", "SoftmaxBackward")):
            raise ConfigError(
                f"the model ends in a sigmoid or softmax, but {type(self).__name__} applies its "
                "own; remove that last layer. Predictions are still probabilities."
            )
        self._has_seen_logits = True

    def _weights(self, classes: int) -> Tensor | None:
        if (weights := self.class_weights) is not None and weights.shape != (classes,):
            raise ConfigError(
                f"task.class_weights has {weights.numel()} entries for {classes} classes; "
                "give one for each class, in sorted order"
            )
        return weights


class Classification(_Classifier):
    """Cross-entropy on logits, for class numbers from 0. Two classes take one logit or two.

    It reports `accuracy`, beside your `metrics`. Two classes also get `auroc`, `calibration` and,
    if the rows have groups, `group_auroc`. With one logit, a target may also be the probability of
    class 1. `class_weights` is a list in the classes' order, or in a config `balanced`. They
    multiply each row's loss, and the mean is still over rows.
    """

    def _step_output(
        self, outputs: Tensor, targets: Tensor, extras: Mapping[str, Any]
    ) -> StepOutput:
        output = super()._step_output(outputs, targets, extras)
        if not isinstance(groups := extras.get(METRIC_GROUP, extras.get(GROUP)), Tensor):
            return output
        return output._replace(extras={**(output.extras or {}), GROUP: groups})

    def loss_terms(self, outputs: Tensor, targets: Tensor, reduction: str) -> Tensor:
        self._require_logits(outputs)
        is_plain = self.class_weights is None and _is_binary(outputs)
        if is_plain and fuses_logistic_loss(outputs, targets, None, reduction):
            self._check(targets, 2, may_be_soft=True)
            return logistic_loss(outputs, targets, None, reduction)
        labels, weights = self._labels_and_weights(outputs, targets)
        if not _is_binary(outputs):
            return F.cross_entropy(outputs, labels, weights, reduction=reduction)
        if not labels.is_cpu:  # Unchecked here, a stray label must spoil the loss, not the model.
            labels = _nan_outside_0_to_1(labels, is_whole=not targets.is_floating_point())
        labels, by_row = _with_class_weights(labels, weights)
        return F.binary_cross_entropy_with_logits(outputs, labels, by_row, reduction=reduction)

    def describe_loss(self, outputs: Tensor, targets: Tensor) -> Loss:
        labels, weights = self._labels_and_weights(outputs, targets)
        if _is_binary(outputs):
            labels, by_row = _with_class_weights(labels.flatten(), weights)
            return Loss("logistic", labels.view(-1, 1), by_row)
        by_row = None if weights is None else weights[labels.flatten()]
        return Loss("softmax", labels.view(-1, 1), by_row)

    def _labels_and_weights(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor | None]:
        classes = 2 if _is_binary(outputs) else outputs.shape[1]
        self._check(targets, classes, may_be_soft=_is_binary(outputs))
        weights = self._weights(classes)
        if _is_binary(outputs):
            return self._shaped_like(outputs, targets), weights
        return targets.long().reshape(outputs.shape[:1] + outputs.shape[2:]), weights

    def _check(self, targets: Tensor, classes: int, may_be_soft: bool) -> None:
        # Looking makes the host wait for a GPU, so only its first batch is seen there.
        if not targets.numel() or (not targets.is_cpu and targets.device in self._checked):
            return
        low, high = torch.aminmax(targets)
        is_fit = may_be_soft or not targets.is_floating_point() or targets.equal(targets.round())
        if not (low.item() >= 0 and high.item() <= classes - 1 and is_fit):
            raise DataError(
                f"the model scores {classes} classes, so targets must be whole numbers from 0 to "
                f"{classes - 1}, but they run from {low.item()} to {high.item()}. Number them with "
                "numpy.unique(labels, return_inverse=True), or use task=regression."
            )
        self._checked.add(targets.device)

    def scores(self, predictions: Tensor) -> Tensor:
        return class_probabilities(predictions)

    def default_metrics(self, scores: Tensor) -> dict[str, Any]:
        return class_metrics(scores)


def class_probabilities(logits: Tensor) -> Tensor:
    """Return the probability of class 1 if there are two classes, or else that of each class."""
    logits = logits.double()  # In float32, confident rows would tie at 1.
    if _is_binary(logits):
        return logits.sigmoid().flatten()
    probabilities = logits.softmax(1)
    return probabilities[:, 1] if logits.shape[1] == 2 and logits.dim() == 2 else probabilities


def class_metrics(scores: Tensor) -> dict[str, Any]:
    if scores.dim() == 1:
        return {
            "accuracy": BinaryAccuracy(),
            "auroc": AUROC(),
            "calibration": Calibration(),
            "group_auroc": GroupAUROC(),
        }
    return {"accuracy": MulticlassAccuracy()}


def _is_binary(outputs: Tensor) -> bool:
    return outputs.dim() == 1 or outputs.shape[1] == 1


def _with_class_weights(labels: Tensor, weights: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Return labels and row weights that give each class's part of a soft label its own weight."""
    if weights is None:
        return labels, None
    yes = labels * weights[1]
    both = yes + (1 - labels) * weights[0]
    return torch.where(both == 0, labels, yes / both), both


def _nan_outside_0_to_1(labels: Tensor, is_whole: bool) -> Tensor:
    if is_whole:  # In half the launches: the logit of any other whole number is NaN.
        return labels.logit().sigmoid()
    return labels.masked_fill(labels < labels.square(), torch.nan)


class Multilabel(_Classifier):
    """Binary cross-entropy on a logit for each label, for rows that have a set of labels.

    It reports `precision_at_1`, `precision_at_3`, `precision_at_5` and `micro_f1`, beside your
    `metrics`. `class_weights` multiply the loss of each true label.
    """

    labels = "sets"

    def step(self, model: nn.Module, batch: Any) -> StepOutput:
        output = super().step(model, batch)
        if isinstance(batch, Batch) and "unseen_labels" in batch.extras:
            unseen = {"unseen_labels": batch.extras["unseen_labels"]}
            return output._replace(extras={**(output.extras or {}), **unseen})
        return output

    def loss_terms(self, outputs: Tensor, targets: Tensor, reduction: str) -> Tensor:
        self._require_logits(outputs)
        targets, weights = self._shaped_like(outputs, targets), self._weights(outputs.shape[-1])
        return logistic_loss(outputs, targets, weights, reduction)

    def describe_loss(self, outputs: Tensor, targets: Tensor) -> Loss:
        weights = self._weights(outputs.shape[-1])
        return Loss("logistic", self._shaped_like(outputs, targets), positive_weights=weights)

    def scores(self, predictions: Tensor) -> Tensor:
        return predictions.double().sigmoid()

    def default_metrics(self, scores: Tensor) -> dict[str, Any]:
        precisions = {f"precision_at_{k}": PrecisionAt(k) for k in (1, 3, 5)}
        return {**precisions, "micro_f1": MicroF1()}


class Regression(Supervised):
    """Squared error on standardised targets, summed over a row's outputs.

    The model learns `(target - target_mean) / target_scale`, and `loss` is in those units. `rmse`,
    your `metrics` and predictions are in the targets' own. The mean and scale are those of a data
    file's training rows; with `data=torch` or from Python they are 0 and 1 unless you set them.
    """

    labels = "values"

    def __init__(
        self,
        target_mean: float = 0.0,
        target_scale: float = 1.0,
        metrics: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(metrics)
        are_numbers = all(isinstance(each, int | float) for each in (target_mean, target_scale))
        if not (are_numbers and target_scale > 0):
            raise ConfigError(
                f"task.target_mean is {target_mean!r} and task.target_scale is {target_scale!r}; "
                "give two numbers, the second above 0"
            )
        self.target_mean, self.target_scale = target_mean, target_scale

    def loss_terms(self, outputs: Tensor, targets: Tensor, reduction: str) -> Tensor:
        return F.mse_loss(outputs, self._standardised(outputs, targets), reduction=reduction)

    def describe_loss(self, outputs: Tensor, targets: Tensor) -> Loss:
        return Loss("squared", self._standardised(outputs, targets))

    def _standardised(self, outputs: Tensor, targets: Tensor) -> Tensor:
        if not targets.is_floating_point():
            raise DataError(
                f"Regression got {targets.dtype} targets, which stand for class numbers. Read the "
                "file with labels='values', or give the targets a floating-point dtype."
            )
        if self.target_mean != 0 or self.target_scale != 1:
            targets = (targets - self.target_mean) / self.target_scale
        return self._shaped_like(outputs, targets)

    def scores(self, predictions: Tensor) -> Tensor:
        values = predictions.squeeze(1) if predictions.dim() == 2 else predictions
        return values * self.target_scale + self.target_mean

    def default_metrics(self, scores: Tensor) -> dict[str, Any]:
        return {"rmse": RootMeanSquaredError()}
