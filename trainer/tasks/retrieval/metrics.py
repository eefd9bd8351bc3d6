"""Metrics of each row's best labels. `hits` marks the true ones among `ranked.labels`."""

import torch
from torch import Tensor

from trainer.tasks.metrics import Ratio
from trainer.tasks.retrieval.search import Ranked


class PrecisionAtOne(Ratio):
    """The share of all rows whose best label is a true one."""

    def update(self, ranked: Ranked, hits: Tensor, weight: Tensor | None = None) -> None:
        self.add(hits[:, 0], 1, weight)


class Recall(Ratio):
    """The share of a row's true labels that were found, averaged over the rows that have any."""

    def update(
        self, ranked: Ranked, hits: Tensor, true_labels: Tensor, weight: Tensor | None = None
    ) -> None:
        self.add(hits.sum(1).double() / true_labels.clamp(min=1), true_labels > 0, weight)


class NDCG(Ratio):
    """A row's discounted gain over the best possible at `k`, averaged over rows with labels."""

    def __init__(self, k: int) -> None:
        super().__init__()
        self.k = k

    def update(
        self, ranked: Ranked, hits: Tensor, true_labels: Tensor, weight: Tensor | None = None
    ) -> None:
        ranks = torch.arange(self.k, device=hits.device)
        discounts = 1 / (ranks.double() + 2).log2()
        gains = (hits * discounts[: hits.shape[1]]).sum(1)
        ideal = ((ranks < true_labels[:, None]) * discounts).sum(1)
        self.add(gains / ideal.clamp(min=1), true_labels > 0, weight)
