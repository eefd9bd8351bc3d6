"""Passes over data that change nothing: metrics and predictions, each row counted once."""

import contextlib
import inspect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainer.batches import WEIGHT, Shard
from trainer.errors import ConfigError
from trainer.loop import loaders
from trainer.loop.feed import Feed
from trainer.loop.tally import Tally
from trainer.parallel import lazy_modules
from trainer.parallel.strategies import Strategy
from trainer.placement import randomness, to_device
from trainer.placement.devices import CPU
from trainer.tasks import Classification, StepOutput, Task

UNWEIGHTED = "_unweighted"  # Ends the name of a metric that counts weighted rows once each.
_ROWS = "/rows"
Errors = tuple[type[Exception], ...]


class Results(NamedTuple):
    metrics: dict[str, float]
    higher_is_better: dict[str, bool | None]  # Where that is known.
    is_whole: bool = True  # False if a metric failed, and was left out.


def evaluate(feed: Feed, limit: int | None = None, tolerated: Errors = ()) -> Results:
    """Over the feed's batches, or the first `limit`. A metric may end in a `tolerated` error."""
    strategy = feed.strategy
    task, tally = strategy.module.task, Tally(strategy, {})
    metrics = _Metrics(task, strategy.device)
    with _evaluating(strategy):
        for shards in itertools.islice(_batches(feed), limit):
            seen = None
            output = strategy.step(shards)
            if output is not None:
                tally.add(output.loss_sum, output.count, output.scalars)
                tally.note(_ROWS, _count_rows(shards, output, task))
                if output.predictions is not None:
                    seen = output.predictions, output.targets, output.extras
            for part in _from_all_ranks(strategy, seen, strategy.device):
                metrics.update(*part)
        tally.settle()
        rows = int(tally.sums.pop(_ROWS))
        computed = metrics.compute(tolerated)
    results = tally.take_means() | {"rows": rows} | computed.metrics
    # Unlike GPUs may round differently, yet all ranks have to stop at the same step.
    results = strategy.broadcast_object(results)
    return Results(results, {"loss": False} | computed.higher_is_better, computed.is_whole)


def predict(loader: Any, strategy: Strategy) -> Iterator[tuple[Any, int | None]]:
    """Each batch's predictions, on the CPU, and its rows if they are known."""
    feed = Feed(loaders.in_order_of_rows(loader), strategy)
    with _evaluating(strategy):
        for shards in _batches(feed, predict=True):
            predictions = strategy.predict(shards)
            own = None if predictions is None else (predictions, _rows_in(shards))
            yield from _from_all_ranks(strategy, own, CPU)


@contextlib.contextmanager
def _evaluating(strategy: Strategy) -> Iterator[None]:
    modes = {part: part.training for part in strategy.module.modules()}
    strategy.module.eval()
    try:
        # With the generators put back, how often a run evaluates cannot change its weights.
        with torch.no_grad(), randomness.preserved(strategy.devices):
            strategy.broadcast_buffers()
            yield
    finally:
        for part, mode in modes.items():
            part.training = mode


def _batches(feed: Feed, predict: bool = False) -> Iterator[list[Shard]]:
    for index, shards in enumerate(feed.whole_pass()):
        if index == 0 and lazy_modules.uninitialized(feed.strategy.module):
            feed.strategy.initialize(shards, predict)
        yield shards


def _rows_in(shards: Sequence[Shard]) -> int | None:
    known = [shard.rows for shard in shards if shard.rows is not None]
    return sum(known) if len(known) == len(shards) else None


def _count_rows(shards: Sequence[Shard], output: StepOutput, task: Task) -> Any:
    """The task's own count stands in where only the task knows what a row is."""
    rows = _rows_in(shards)
    return output.count if rows is None or task.defines_split or not task.splittable else rows


def _from_all_ranks(strategy: Strategy, own: Any, device: torch.device) -> list[Any]:
    """All ranks' parts of a batch, in order. A rank with nothing to give passes None."""
    parts = strategy.all_gather_object(own)
    return [to_device(part, device) for part in parts if part is not None]


class _Metrics:
    """A task's metrics over one pass. Its default ones depend on the first batch's scores."""

    def __init__(self, task: Task, device: torch.device) -> None:
        self.task, self.device = task, device
        self.metrics: dict[str, Any] | None = None

    def update(self, predictions: Any, targets: Any, extras: Mapping[str, Any] | None) -> None:
        scores = self.task.scores(predictions)
        if self.metrics is None:
            metrics = {**self.task.default_metrics(scores), **self.task.metrics}
            self.metrics = {self._name(*each, targets, extras): each[1] for each in metrics.items()}
            for metric in self.metrics.values():
                _prepare(metric, self.device)
        for metric in self.metrics.values():
            metric.update(scores, _without_last_one(targets, scores), **_wanted(metric, extras))

    def _name(self, name: str, metric: Any, targets: Any, extras: Mapping[str, Any] | None) -> str:
        """A metric's name in the results. One that would misread the targets is refused."""
        is_for_classes = type(metric).__module__.startswith("torchmetrics.classification")
        if is_for_classes and isinstance(self.task, Classification) and _are_soft(targets):
            raise ConfigError(
                f"the labels lie between 0 and 1, but the metric {name} takes class numbers; "
                f"leave task.metrics.{name} out"
            )
        ignores_weights = WEIGHT in (extras or {}) and WEIGHT not in _wanted(metric, extras)
        return name + UNWEIGHTED if ignores_weights else name

    def compute(self, tolerated: Errors) -> Results:
        if self.task.metrics and self.metrics is None:
            raise ConfigError(
                f"{type(self.task).__name__} has metrics, but its step gives no predictions; "
                "put predictions and targets in its StepOutput"
            )
        results = Results({}, {})
        for name, metric in (self.metrics or {}).items():
            try:
                values = _flat(name, metric.compute())
            except tolerated:
                results = results._replace(is_whole=False)
                continue
            for key, value in values.items():
                results.metrics[key] = value
                results.higher_is_better[key] = getattr(metric, "higher_is_better", None)
        return results


def _wanted(metric: Any, extras: Mapping[str, Any] | None) -> dict[str, Any]:
    named = inspect.signature(metric.update).parameters if extras else {}
    return {name: extra for name, extra in (extras or {}).items() if name in named}


def _without_last_one(targets: Any, scores: Any) -> Any:
    """A column of targets as a vector, if the scores are one."""
    are_tensors = isinstance(targets, Tensor) and isinstance(scores, Tensor)
    return targets.squeeze(-1) if are_tensors and targets.shape == (*scores.shape, 1) else targets


def _prepare(metric: Any, device: torch.device) -> None:
    metric.to(device).reset()
    for part in metric.modules():
        # Every rank sees every row, so torchmetrics must not add the ranks up again.
        part.distributed_available_fn = _never


def _never() -> bool:
    return False


def _flat(name: str, value: Any) -> dict[str, float]:
    """A metric's result as named numbers: one for each class, say."""
    if isinstance(value, Tensor):
        value = value.item() if value.numel() == 1 else value.tolist()
    if isinstance(value, Mapping | list | tuple):
        parts = value.items() if isinstance(value, Mapping) else enumerate(value)
        return {k: v for key, part in parts for k, v in _flat(f"{name}_{key}", part).items()}
    return {name: float(value)}


def _are_soft(targets: Any) -> bool:
    is_real = isinstance(targets, Tensor) and targets.is_floating_point()
    return is_real and not targets.equal(targets.round())
