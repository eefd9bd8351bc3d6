"""Ordering the rows of each query by their relevance."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.batches import GROUP, WEIGHT
from trainer.errors import ConfigError, DataError, require_whole_number
from trainer.tasks.base import StepOutput
from trainer.tasks.default_metrics import Ratio
from trainer.tasks.supervised import Supervised, row_weights

MAX_PAIRS = 1 << 27  # In a batch, were every query as long as its longest.


class Queries:
    """Lays the rows out as (queries, longest). The host waits for a GPU to tell the sizes."""

    def __init__(self, groups: Tensor) -> None:
        _, self.numbers, sizes = groups.flatten().unique(return_inverse=True, return_counts=True)
        order = self.numbers.argsort(stable=True)
        self.places = order.argsort() - (sizes.cumsum(0) - sizes)[self.numbers]
        self.sizes = sizes
        self.is_row = torch.arange(int(sizes.max()), device=groups.device) < sizes[:, None]

    def padded(self, values: Tensor, padding: float = 0.0) -> Tensor:
        blank = values.new_full(self.is_row.shape, padding)
        return blank.index_put((self.numbers, self.places), values.flatten())

    def weights(self, of_rows: Tensor) -> Tensor:
        """A query weighs the mean of its rows."""
        return self.padded(of_rows).sum(1) / self.sizes


class Ranking(Supervised):
    """A loss for each query, which is the rows with one number in `Batch.extras["group"]`.

    "listwise" is the cross-entropy between the softmax of the scores and each row's share of the
    query's grades. "pairwise" is the mean logistic loss over the pairs with different grades.
    """

    labels = "grades"

    def __init__(
        self, loss: str = "listwise", k: int = 10, metrics: Mapping[str, Any] | None = None
    ) -> None:
        super().__init__(metrics)
        if loss not in ("listwise", "pairwise"):
            raise ConfigError(f"task.loss is {loss!r}; give listwise or pairwise")
        require_whole_number("task.k", k)
        self.loss, self.k = loss, k

    def _step_output(
        self, outputs: Tensor, targets: Tensor, extras: Mapping[str, Any]
    ) -> StepOutput:
        if not isinstance(groups := extras.get(GROUP), Tensor):
            raise DataError(
                "Ranking needs each row's query as a number. Set data.group, or give the dataset "
                "or the Batch extras={'group': queries}."
            )
        if outputs.numel() != groups.numel():
            raise DataError(f"Ranking takes one score for each row, not {list(outputs.shape)}")
        queries = Queries(groups)
        grades = queries.padded(self._shaped_like(outputs, targets))
        compute = _listwise if self.loss == "listwise" else _pairwise
        losses = compute(queries.padded(outputs), grades, queries.is_row)
        if WEIGHT not in extras:
            return StepOutput(losses.sum(), len(losses), outputs, targets, extras={GROUP: groups})
        seen = {GROUP: groups, WEIGHT: row_weights(extras[WEIGHT], outputs)}
        weights = queries.weights(seen[WEIGHT])
        return StepOutput((losses * weights).sum(), weights.sum(), outputs, targets, extras=seen)

    def scores(self, predictions: Tensor) -> Tensor:
        return predictions.flatten()

    def default_metrics(self, scores: Tensor) -> dict[str, Any]:
        return {f"ndcg_at_{self.k}": NDCG(self.k)}


def _listwise(scores: Tensor, grades: Tensor, is_row: Tensor) -> Tensor:
    logs = scores.masked_fill(~is_row, -torch.inf).log_softmax(1).masked_fill(~is_row, 0)
    totals = grades.sum(1)
    return -(grades * logs).sum(1) / (totals + (totals == 0))


def _pairwise(scores: Tensor, grades: Tensor, is_row: Tensor) -> Tensor:
    if scores.numel() * scores.shape[1] > MAX_PAIRS:
        raise DataError(
            f"a query of {scores.shape[1]:,} rows, in a batch of {len(scores):,} queries, has too "
            "many pairs; lower data.batch_size, or set task.loss=listwise"
        )
    is_pair = (grades[:, :, None] > grades[:, None, :]) & is_row[:, :, None] & is_row[:, None, :]
    losses = F.softplus(scores[:, None, :] - scores[:, :, None])
    return (losses * is_pair).sum((1, 2)) / is_pair.sum((1, 2)).clamp(min=1)


class NDCG(Ratio):
    """As scikit-learn's: a gain is the grade, tied rows share theirs, and no gain scores 0."""

    def __init__(self, k: int) -> None:
        super().__init__()
        self.k = k

    def update(
        self, scores: Tensor, targets: Tensor, group: Tensor, weight: Tensor | None = None
    ) -> None:
        queries = Queries(group)
        scores, gains = (
            queries.padded(scores.double(), -torch.inf),
            queries.padded(targets.double()),
        )
        places = torch.arange(min(self.k, scores.shape[1]), device=scores.device)
        discounts = 1 / (places.double() + 2).log2()
        ideal = (gains.topk(len(places)).values * discounts).sum(1)

        # A place is worth the mean gain of the rows that have its score.
        is_tied = scores.topk(len(places)).values[:, :, None] == scores[:, None, :]
        means = (is_tied * gains[:, None, :]).sum(2) / is_tied.sum(2)
        ratios = (means * discounts).sum(1) / (ideal + (ideal == 0))
        self.add(ratios, 1, None if weight is None else queries.weights(weight))

    def compute(self) -> Tensor:
        return self.numerator / self.denominator
