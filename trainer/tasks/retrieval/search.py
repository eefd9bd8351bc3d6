"""Finds each row's best labels among all, a block of labels at a time."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainer.backends import functions
from trainer.placement.layouts import Csr

BLOCK = 4096  # Labels that are scored at once.
_GROUP = 32


class Ranked(NamedTuple):
    """Each row's best labels by number, best first, and their probabilities: both (rows, k).

    Where exclusions leave a row fewer than k labels, the rest have the number -1.
    """

    labels: Tensor
    scores: Tensor


def search(
    model: Any, queries: Tensor, k: int, excluded: Csr | None = None
) -> tuple[Ranked, Tensor]:
    """Return the `k` best labels for each encoded row, and the logsumexp of all its logits."""
    best = queries.new_empty(len(queries), 0)
    labels = best.long()
    log_total = queries.new_full((len(queries),), -torch.inf)
    pairs = None if excluded is None else (excluded.row_numbers(), excluded.columns)
    for start in range(0, model.out_features, BLOCK):
        block = torch.arange(start, min(start + BLOCK, model.out_features), device=queries.device)
        logits = functions.linear(queries, *model.label_vectors(block)).to(queries.dtype)
        log_total = log_total.logaddexp(logits.logsumexp(1))
        if pairs is not None:
            rule_out(logits, *pairs, block)
        values, places = _best_of(logits, k)
        best, labels = torch.cat([best, values], 1), torch.cat([labels, places + start], 1)
        best, kept = best.topk(min(k, best.shape[1]))
        labels = labels.gather(1, kept)
    scores = (best.double() - log_total[:, None]).exp()
    return Ranked(labels.masked_fill(best == -torch.inf, -1), scores), log_total


def rule_out(logits: Tensor, rows: Tensor, labels: Tensor, scored: Tensor) -> None:
    """Set these pairs of a row and a label to -inf, in the logits of the sorted labels `scored`."""
    places = torch.searchsorted(scored, labels.long()).clamp(max=len(scored) - 1)
    # Adding zero for the other pairs spares the host the wait that a mask would cost on a GPU.
    penalties = torch.where(scored[places] == labels, -torch.inf, 0).to(logits.dtype)
    logits.index_put_((rows.long(), places), penalties, accumulate=True)


def _best_of(logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Do as `topk`, but faster: the k best lie in the k groups that have the highest maxima."""
    count = logits.shape[1]
    if count % _GROUP or count <= 2 * k * _GROUP:
        return logits.topk(min(k, count))
    groups = logits.unflatten(1, (-1, _GROUP)).amax(2).topk(k).indices
    places = (groups[..., None] * _GROUP + torch.arange(_GROUP, device=logits.device)).flatten(1)
    values, kept = logits.gather(1, places).topk(k)
    return values, places.gather(1, kept)
