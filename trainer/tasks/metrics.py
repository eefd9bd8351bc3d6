"""The bundled tasks' metrics as torchmetrics metrics, for users' own code and configs.

The loop uses `default_metrics.py`, which is quicker to import.
"""

import torch
from torch import Tensor
from torchmetrics import MeanSquaredError, Metric
from torchmetrics.classification import (
    BinaryAccuracy,
    BinaryAUROC,
    BinaryF1Score,
    MulticlassAccuracy,
)

# validate_args=False throughout: validation would make the host wait for a GPU at each batch.


class _AUROC(BinaryAUROC):
    def compute(self) -> Tensor:  # type: ignore[override]
        """NaN where only one class was seen; torchmetrics would report 0."""
        targets = torch.cat(self.target)
        return super().compute() if targets.min() != targets.max() else torch.tensor(torch.nan)


class _MicroF1(BinaryF1Score):
    fn: Tensor

    def update(self, preds: Tensor, target: Tensor, unseen_labels: Tensor | None = None) -> None:
        """A label that the model has no output for is one that it missed."""
        super().update(preds, target)
        if unseen_labels is not None:
            self.fn += unseen_labels.sum()


class PrecisionAt(Metric):
    """The share of each row's `k` best-scored labels that are true, averaged over all rows.

    torchmetrics' retrieval form would store every score, and visit the rows one by one.
    """

    higher_is_better = True
    hits: Tensor
    picks: Tensor

    def __init__(self, k: int) -> None:
        super().__init__()
        self.k = k
        self.add_state("hits", torch.tensor(0), dist_reduce_fx="sum")
        self.add_state("picks", torch.tensor(0), dist_reduce_fx="sum")

    def update(self, scores: Tensor, targets: Tensor) -> None:
        best = scores.topk(min(self.k, scores.shape[1])).indices
        self.hits += (targets.gather(1, best) != 0).sum()
        self.picks += self.k * len(scores)

    def compute(self) -> Tensor:
        return self.hits.double() / self.picks


def for_two_classes() -> dict[str, Metric]:
    return {"accuracy": BinaryAccuracy(validate_args=False), "auroc": _AUROC(validate_args=False)}


def for_classes(count: int) -> dict[str, Metric]:
    return {"accuracy": MulticlassAccuracy(count, average="micro", validate_args=False)}


def for_label_sets() -> dict[str, Metric]:
    precisions = {f"precision_at_{k}": PrecisionAt(k) for k in (1, 3, 5)}
    return {**precisions, "micro_f1": _MicroF1(validate_args=False)}


def for_values() -> dict[str, Metric]:
    return {"rmse": MeanSquaredError(squared=False).set_dtype(torch.float64)}
