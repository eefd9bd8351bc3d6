"""The starting weights: bundled ones begin at the best constant, and any may end as the best."""

import math
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from trainer.loop import loaders
from trainer.loop.evaluation import evaluate
from trainer.loop.validation import Validation, joined
from trainer.parallel.module import ModelWithTask
from trainer.parallel.strategies import Strategy
from trainer.parallel.traces import traces_removed
from trainer.sparse import SparseDataset
from trainer.tables import table_weights
from trainer.tables.sharded import SHARE
from trainer.tasks import constant

# The models that a run of this process has trained, or has loaded from a checkpoint.
trained_models: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def start_at_best_constant(strategy: Strategy, dataset: Any) -> None:
    """Set the output bias of a bundled model that has not been trained."""
    model, task = strategy.module.model, strategy.module.task
    if not hasattr(model, "constant_term") or not isinstance(dataset, SparseDataset):
        return
    name, divisor = model.constant_term()  # type: ignore[operator]
    named = strategy.parameters_by_name()
    if (bias := named.get(name)) is None or not bias.requires_grad:
        return
    layer = model.get_submodule(name.rpartition(".")[0])
    # A linear part starts at zero too, and may have been given trained weights with no bias.
    zeros = [bias, *table_weights(layer), *(p for n, p in layer.named_parameters() if n == SHARE)]
    if strategy.all_reduce_max(int(any(each.any() for each in zeros))):
        return
    split = strategy.splits.get(bias)
    targets = constant.Targets(dataset.targets, dataset.weights)
    best = constant.best_outputs(task, targets, split.height if split else len(bias))
    if best is None:
        return
    own = best[split.rows] if split else best
    bias.detach().copy_(torch.from_numpy(own * divisor).to(bias.dtype))


def score_start(val: Validation, module: ModelWithTask) -> dict[str, float] | None:
    """The validation metrics before the first step, or None if they would not compare."""
    for feed in val.feeds.values():
        if isinstance(feed.loader, Iterator) and feed.limit:  # Later passes get other batches.
            return None
        feed.loader = loaders.rereadable(feed.loader)
    sets = {}
    # An untrained model may make a metric warn, or divide by zero.
    with warnings.catch_warnings(action="ignore"), traces_removed(module):
        for name, feed in val.feeds.items():
            with feed.order_preserved():
                sets[name] = evaluate(feed, tolerated=(ArithmeticError,))
    metrics = joined(sets).metrics
    return metrics if math.isfinite(metrics["loss"]) else None
