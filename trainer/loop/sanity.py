"""A little validation before the first step, so that a broken metric or monitor costs seconds."""

import logging
import warnings

from trainer.loop import loaders
from trainer.loop.evaluation import Results, evaluate
from trainer.loop.feed import Feed
from trainer.loop.monitor import Monitor, key_of
from trainer.loop.settings import Settings
from trainer.loop.validation import Validation, joined
from trainer.parallel.module import ModelWithTask
from trainer.parallel.traces import traces_removed

log = logging.getLogger("trainer")
_FOR_THE_MONITOR = 2  # Batches. Some metrics cannot be computed from a single row.


def check_validation(settings: Settings, val: Validation, module: ModelWithTask) -> None:
    """Which metrics there are shows only when the task has seen data."""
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
        for feed in val.feeds.values():
            if loaders.can_be_sampled(feed.loader):
                _try(feed, batches)
    except Exception as error:
        error.add_note("This was before the first step; trainer.sanity_batches=0 skips the trial.")
        raise


def _check_monitor(settings: Settings, val: Validation) -> None:
    batches = max(settings.sanity_batches, _FOR_THE_MONITOR)
    for feed in val.feeds.values():
        feed.loader = loaders.rereadable(feed.loader)
    limits = {k: batches if loaders.starts_afresh(v.loader) else None for k, v in val.feeds.items()}
    sets = {name: _try(feed, limits[name]) for name, feed in val.feeds.items()}
    if not key_of(settings.monitored, joined(sets).metrics):  # It may need more or rarer rows.
        sets |= {name: _try(feed, None) for name, feed in val.feeds.items() if limits[name]}
    results = joined(sets)
    if key_of(settings.monitored, results.metrics) or all(each.is_whole for each in sets.values()):
        Monitor.choose(settings, results)


def _try(feed: Feed, limit: int | None) -> Results:
    with feed.order_preserved():
        if limit and (results := evaluate(feed, limit, tolerated=(Exception,))).is_whole:
            return results
        # The rows may have been too few. And an untrained model may make a metric divide by zero.
        return evaluate(feed, tolerated=(ArithmeticError,))
