"""What comes before the first step: a trial of the validation, and the starting weights.

The trial makes a broken metric or monitor cost seconds. A bundled model begins at the best
constant, and any model's starting weights are scored, since they may end as the best.
"""

import logging
import math
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from trainer.loop import loaders
from trainer.loop.evaluation import Results, Validation, evaluate, joined
from trainer.loop.micro_batches import MicroBatches
from trainer.loop.progress import Monitor, key_of
from trainer.loop.settings import Settings
from trainer.parallel.module import ModelWithTask
from trainer.parallel.strategies import Strategy
from trainer.parallel.traces import traces_removed
from trainer.sparse import SparseDataset
from trainer.tables import tables_in
from trainer.tasks import constant

log = logging.getLogger("trainer")
# The models that a run of this process has trained, or has loaded from a checkpoint.
trained_models: weakref.WeakSet[nn.Module] = weakref.WeakSet()
_FOR_THE_MONITOR = 2  # Batches. Some metrics cannot be computed from a single row.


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
    zeros = [bias, *tables_in(layer)]
    if strategy.all_reduce_max(int(any(each.count_nonzero() for each in zeros))):
        return
    split = strategy.splits.get(bias)
    targets = constant.Targets(dataset.targets, dataset.weights)
    best = constant.best_outputs(task, targets, split.height if split else len(bias))
    if best is None:
        return
    own = best[split.rows] if split else best
    bias.detach().copy_(torch.from_numpy(own * divisor).to(bias.dtype).view_as(bias))


def score_start(val: Validation, module: ModelWithTask) -> dict[str, float] | None:
    """Score the starting weights. Returns None if that would not compare with later scores."""
    for fetcher in val.fetchers.values():
        if isinstance(fetcher.loader, Iterator) and fetcher.limit:
            return None  # Later passes get other batches.
        fetcher.loader = loaders.rereadable(fetcher.loader)
    sets = {}
    # An untrained model may make a metric warn, or divide by zero.
    with warnings.catch_warnings(action="ignore"), traces_removed(module):
        for name, data in val.sets.items():
            with data.fetcher.order_preserved():
                sets[name] = evaluate(data, tolerated=(ArithmeticError,))
    metrics = joined(sets).metrics
    return metrics if math.isfinite(metrics["loss"]) else None


def check_validation(settings: Settings, val: Validation, module: ModelWithTask) -> None:
    """Try the validation on a few batches, so that a broken metric or monitor fails at once."""
    if not val:
        if settings.monitored != "loss":
            name = settings.monitored
            log.warning(f"trainer.monitor={name} has no effect, as there is no validation data.")
        return
    # Metrics would warn that so few rows lack a class.
    with warnings.catch_warnings(action="ignore"), traces_removed(module):
        if settings.monitored != "loss":
            _check_monitor(settings, val)
        elif settings.sanity_batches:
            _try_sets(val, settings.sanity_batches)


def _try_sets(val: Validation, batches: int) -> None:
    try:
        for data in val.sets.values():
            if loaders.can_be_sampled(data.fetcher.loader):
                _try(data, batches)
    except Exception as error:
        error.add_note("This was before the first step; trainer.sanity_batches=0 skips the trial.")
        raise


def _check_monitor(settings: Settings, val: Validation) -> None:
    batches = max(settings.sanity_batches, _FOR_THE_MONITOR)
    for fetcher in val.fetchers.values():
        fetcher.loader = loaders.rereadable(fetcher.loader)
    limits = {
        k: batches if loaders.starts_afresh(v.loader) else None for k, v in val.fetchers.items()
    }
    sets = {name: _try(data, limits[name]) for name, data in val.sets.items()}
    if not key_of(settings.monitored, joined(sets).metrics):  # It may need more or rarer rows.
        sets |= {name: _try(data, None) for name, data in val.sets.items() if limits[name]}
    results = joined(sets)
    if key_of(settings.monitored, results.metrics) or all(each.is_whole for each in sets.values()):
        Monitor.choose(settings, results)


def _try(data: MicroBatches, limit: int | None) -> Results:
    with data.fetcher.order_preserved():
        if limit and (results := evaluate(data, limit, tolerated=(Exception,))).is_whole:
            return results
        # The rows may have been too few. And an untrained model may make a metric divide by zero.
        return evaluate(data, tolerated=(ArithmeticError,))
