"""The bundled tasks' metrics in plain torch, as torchmetrics takes as long to import as torch.

Each gives what its counterpart in `metrics.py` does, to the bit, so that a resumed run compares
like with like. No `update` makes the host wait for a GPU.
"""

import torch
from torch import Tensor, nn

from trainer.errors import DataError


class _Ratio(nn.Module):
    """One sum over another, with the part of torchmetrics' interface that the loop uses."""

    higher_is_better = True

    def __init__(self) -> None:
        super().__init__()
        self.reset()

    def reset(self) -> None:
        # A scalar on the CPU can be added to a tensor on any device.
        self.numerator, self.denominator = torch.tensor(0), torch.tensor(0)

    def add(self, numerator: Tensor, denominator: Tensor | int) -> None:
        self.numerator = self.numerator + numerator
        self.denominator = self.denominator + denominator

    def compute(self) -> Tensor:
        return self.numerator.float() / self.denominator.clamp(min=1)


class BinaryAccuracy(_Ratio):
    def update(self, scores: Tensor, targets: Tensor) -> None:
        guesses, targets = _paired(_probabilities(scores) > 0.5, targets)
        self.add((guesses == targets).sum(), _is_0_or_1(targets).sum())


class MulticlassAccuracy(_Ratio):
    def update(self, scores: Tensor, targets: Tensor) -> None:
        guesses, targets = _paired(scores.argmax(1), targets)
        self.add((guesses == targets).sum(), len(targets))


class MicroF1(_Ratio):
    def update(self, scores: Tensor, targets: Tensor, unseen_labels: Tensor | None = None) -> None:
        """A label that the model has no output for is one that it missed."""
        guesses, targets = _paired(_probabilities(scores) > 0.5, targets)
        guessed, true = guesses & _is_0_or_1(targets), targets == 1
        unseen = 0 if unseen_labels is None else unseen_labels.sum()
        self.add(2 * (guessed & true).sum(), guessed.sum() + true.sum() + unseen)


class PrecisionAt(_Ratio):
    """The share of each row's `k` best-scored labels that are true, averaged over all rows."""

    def __init__(self, k: int) -> None:
        super().__init__()
        self.k = k

    def update(self, scores: Tensor, targets: Tensor) -> None:
        best = scores.topk(min(self.k, scores.shape[1])).indices
        self.add((targets.gather(1, best) != 0).sum(), self.k * len(scores))

    def compute(self) -> Tensor:
        return self.numerator.double() / self.denominator


class RootMeanSquaredError(_Ratio):
    higher_is_better = False

    def update(self, scores: Tensor, targets: Tensor) -> None:
        scores, targets = _paired(scores, targets)
        self.add((scores - targets).square().sum().double(), len(targets))

    def compute(self) -> Tensor:
        return (self.numerator / self.denominator).sqrt()


class AUROC(nn.Module):
    """The area under the ROC curve. It is NaN where only one class was seen."""

    higher_is_better = True

    def __init__(self) -> None:
        super().__init__()
        self.reset()

    def reset(self) -> None:
        self.scores: list[Tensor] = []
        self.is_positive: list[Tensor] = []

    def update(self, scores: Tensor, targets: Tensor) -> None:
        scores, targets = _paired(_probabilities(scores), targets)
        self.scores.append(scores)
        self.is_positive.append(targets == 1)

    def compute(self) -> Tensor:
        scores, order = torch.cat(self.scores).sort(descending=True)
        is_positive = torch.cat(self.is_positive)[order]
        # Rows with one score make one point of the curve.
        ends = scores.unique_consecutive(return_counts=True)[1].cumsum(0) - 1
        return torch.trapezoid(_share_up_to(ends, is_positive), _share_up_to(ends, ~is_positive))


def _share_up_to(ends: Tensor, is_counted: Tensor) -> Tensor:
    """0, and then the share of the counted rows that lie at or before each end."""
    counts = nn.functional.pad(is_counted.cumsum(0)[ends], (1, 0))
    return counts / counts[-1]


def _probabilities(scores: Tensor) -> Tensor:
    """A subclass's `scores` may give logits, which show by lying outside [0, 1]."""
    are_logits = ((scores < 0) | (scores > 1)).any()
    return torch.where(are_logits, scores.sigmoid(), scores)


def _is_0_or_1(targets: Tensor) -> Tensor:
    """Any other target, such as one that marks padding, is not counted."""
    return (targets == 0) | (targets == 1)


def _paired(predictions: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Both as vectors. Broadcasting would give a wrong value."""
    if predictions.numel() != targets.numel():
        raise DataError(
            f"a default metric got predictions of shape {list(predictions.shape)} for targets of "
            f"shape {list(targets.shape)}; give one target for each, or override the task's "
            "default_metrics"
        )
    return predictions.flatten(), targets.flatten()
