"""The bundled tasks' metrics in plain torch, as torchmetrics takes as long to import as torch.

They take rows' weights, and a soft label counts for both classes in part. No `update` makes the
host wait for a GPU.
"""

import torch
from torch import Tensor, nn

from trainer.errors import DataError


class Ratio(nn.Module):
    """A metric that divides one sum by another, with as much of torchmetrics' API as we use."""

    higher_is_better: bool | None = True

    def __init__(self) -> None:
        super().__init__()
        self.reset()

    def reset(self) -> None:
        # A scalar on the CPU can be added to a tensor on any device.
        self.numerator, self.denominator = torch.tensor(0), torch.tensor(0)

    def add(self, numerators: Tensor, denominators: Tensor | int, weight: Tensor | None) -> None:
        """Add a numerator and a denominator for each row. An int is every row's denominator."""
        if isinstance(denominators, int):
            denominators = torch.full_like(numerators, denominators, dtype=torch.int64)
        self.numerator = self.numerator + _weighted(numerators, weight).sum().double()
        self.denominator = self.denominator + _weighted(denominators, weight).sum()

    def compute(self) -> Tensor:
        return self.numerator.float() / (self.denominator + (self.denominator == 0)).float()


class BinaryAccuracy(Ratio):
    def update(self, scores: Tensor, targets: Tensor, weight: Tensor | None = None) -> None:
        guesses, targets = _paired(_probabilities(scores) > 0.5, targets)
        yes, no = _class_shares(targets)
        self.add(torch.where(guesses, yes, no), yes + no, weight)


class Calibration(Ratio):
    """The predicted number of rows of class 1 over the observed one. It is NaN if there is none."""

    higher_is_better = None  # It is best at 1.

    def update(self, scores: Tensor, targets: Tensor, weight: Tensor | None = None) -> None:
        scores, targets = _paired(_probabilities(scores), targets)
        yes, no = _class_shares(targets)
        self.add(scores * (yes + no), yes, weight)

    def compute(self) -> Tensor:
        return torch.where(self.denominator > 0, self.numerator / self.denominator, torch.nan)


class MulticlassAccuracy(Ratio):
    def update(self, scores: Tensor, targets: Tensor, weight: Tensor | None = None) -> None:
        guesses, targets = _paired(scores.argmax(1), targets)
        self.add(guesses == targets, 1, weight)


class MicroF1(Ratio):
    def update(
        self,
        scores: Tensor,
        targets: Tensor,
        unseen_labels: Tensor | None = None,
        weight: Tensor | None = None,
    ) -> None:
        """Add a batch. `unseen_labels` counts true labels with no output, which are all missed."""
        guesses, targets = _paired(_probabilities(scores) > 0.5, targets)
        guessed, true = guesses & ((targets == 0) | (targets == 1)), targets == 1
        guessed, true = guessed.view(len(scores), -1), true.view(len(scores), -1)
        unseen = 0 if unseen_labels is None else unseen_labels
        self.add(2 * (guessed & true).sum(1), guessed.sum(1) + true.sum(1) + unseen, weight)


class PrecisionAt(Ratio):
    """The share of each row's `k` best-scored labels that are true, averaged over all rows."""

    def __init__(self, k: int) -> None:
        super().__init__()
        self.k = k

    def update(self, scores: Tensor, targets: Tensor, weight: Tensor | None = None) -> None:
        best = scores.topk(min(self.k, scores.shape[1])).indices
        self.add((targets.gather(1, best) != 0).sum(1), self.k, weight)

    def compute(self) -> Tensor:
        return self.numerator / self.denominator


class RootMeanSquaredError(Ratio):
    higher_is_better = False

    def update(self, scores: Tensor, targets: Tensor, weight: Tensor | None = None) -> None:
        scores, targets = _paired(scores, targets)
        self.add((scores - targets).square(), 1, weight)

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
        self.yes: list[Tensor] = []
        self.no: list[Tensor] = []

    def update(self, scores: Tensor, targets: Tensor, weight: Tensor | None = None) -> None:
        scores, targets = _paired(_probabilities(scores), targets)
        yes, _ = _class_shares(targets)
        self.scores.append(scores)
        self.yes.append(_weighted(yes, weight))
        self.no.append(_weighted(1 - yes, weight))

    def compute(self) -> Tensor:
        scores, order = torch.cat(self.scores).sort(descending=True)
        yes, no = torch.cat(self.yes)[order], torch.cat(self.no)[order]
        # Rows with one score make one point of the curve.
        ends = scores.unique_consecutive(return_counts=True)[1].cumsum(0) - 1
        return torch.trapezoid(_share_up_to(ends, yes), _share_up_to(ends, no))


class GroupAUROC(nn.Module):
    """The mean of each group's own AUROC, in which a group counts as much as its rows weigh.

    A group with only one class is left out, and if all are, it is NaN. Where rows have no groups,
    it reports nothing.
    """

    higher_is_better = True

    def __init__(self) -> None:
        super().__init__()
        self.reset()

    def reset(self) -> None:
        self.batches: list[tuple[Tensor, Tensor, Tensor, Tensor]] = []

    def update(
        self,
        scores: Tensor,
        targets: Tensor,
        group: Tensor | None = None,
        weight: Tensor | None = None,
    ) -> None:
        if group is None:
            return
        scores, targets = _paired(scores, targets)
        yes, no = (_weighted(shares.double(), weight) for shares in _class_shares(targets))
        groups = group.flatten().repeat_interleave(len(scores) // max(group.numel(), 1))
        self.batches.append((groups, scores, yes, no))

    def compute(self) -> Tensor | dict[str, float]:
        if not self.batches:
            return {}
        # A GPU has no repeatable sums of real numbers by index.
        groups, scores, yes, no = (
            torch.cat(each).cpu() for each in zip(*self.batches, strict=True)
        )
        numbers = groups.unique(return_inverse=True)[1]
        distinct, places = scores.unique(return_inverse=True)
        # A tie is the rows of one group with one score. They are sorted by group, then by score.
        keys, ties = (numbers * len(distinct) + places).unique(return_inverse=True)
        owners, tied_yes, tied_no = keys // len(distinct), ties.bincount(yes), ties.bincount(no)
        all_yes, all_no = owners.bincount(tied_yes), owners.bincount(tied_no)
        in_earlier_groups = (all_no.cumsum(0) - all_no)[owners]
        beaten = tied_no.cumsum(0) - in_earlier_groups - tied_no / 2
        areas = owners.bincount(tied_yes * beaten) / (all_yes * all_no)
        has_both, sizes = (all_yes > 0) & (all_no > 0), all_yes + all_no
        return (areas * sizes)[has_both].sum() / sizes[has_both].sum()


def _share_up_to(ends: Tensor, amounts: Tensor) -> Tensor:
    """Return 0, and then for each end the share of the amounts that lie at or before it."""
    if amounts.is_floating_point():  # A GPU has no repeatable cumsum of real numbers.
        sums = amounts.cpu().cumsum(0).to(ends.device)
    else:
        sums = amounts.cumsum(0)
    sums = nn.functional.pad(sums[ends], (1, 0)).float()
    return sums / sums[-1]


def _weighted(values: Tensor, weight: Tensor | None) -> Tensor:
    """Multiply each row's values, of which there may be several, by the row's weight."""
    if weight is None:
        return values
    return (values.view(len(weight), -1) * weight.double()[:, None]).flatten()


def _class_shares(targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return each target's share of yes and of no. One outside [0, 1], as padding, has neither."""
    targets = targets.double() if targets.is_floating_point() else targets.long()
    is_counted = (targets >= 0) & (targets <= 1)
    return torch.where(is_counted, targets, 0), torch.where(is_counted, 1 - targets, 0)


def _probabilities(scores: Tensor) -> Tensor:
    """Apply a sigmoid if any score is outside [0, 1], as a subclass's `scores` may give logits."""
    are_logits = ((scores < 0) | (scores > 1)).any()
    return torch.where(are_logits, scores.sigmoid(), scores)


def _paired(predictions: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Flatten both, and require equal lengths: broadcasting would give a wrong value."""
    if predictions.numel() != targets.numel():
        raise DataError(
            f"a default metric got predictions of shape {list(predictions.shape)} for targets of "
            f"shape {list(targets.shape)}; give one target for each, or override the task's "
            "default_metrics"
        )
    return predictions.flatten(), targets.flatten()
