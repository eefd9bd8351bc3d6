"""Passes over data that change nothing: metrics and predictions, each row counted once."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from trainer.errors import ConfigError
from trainer.loop.feed import Feed
from trainer.loop.tally import Tally
from trainer.parallel.strategies import OneDevice
from trainer.placement import randomness, to_device
from trainer.placement.devices import CPU
from trainer.sparse.shards import count_rows

_ROWS = "/rows"


@contextlib.contextmanager
def _evaluating(strategy: OneDevice) -> Iterator[None]:
    modes = {part: part.training for part in strategy.work.modules()}
    strategy.work.eval()
    try:
        # With the generators put back, how often a run evaluates cannot change its weights.
        with torch.no_grad(), randomness.preserved(strategy.devices):
            strategy.share_buffers()
            yield
    finally:
        for part, mode in modes.items():
            part.training = mode


def evaluate(strategy: OneDevice, loader: Iterable[Any]) -> tuple[dict[str, float], dict[str, Any]]:
    """The results by name, and whether higher is better for each, where that is known."""
    task, tally = strategy.work.task, Tally(strategy, {})
    metrics: dict[str, Any] | None = None
    with _evaluating(strategy):
        for batch in Feed(loader, strategy).whole_pass():
            seen = None
            if (output := strategy.step(batch)) is not None:
                tally.add(output.loss_sum, output.count, output.scalars)
                rows = count_rows(batch) if task.splittable else None
                tally.note(_ROWS, output.count if rows is None else rows)
                seen = None if output.predictions is None else (output.predictions, output.targets)
            for predictions, targets in _every_ranks(strategy, seen, strategy.device):
                scores = task.scores(predictions)
                if metrics is None:
                    metrics = {**task.default_metrics(scores), **dict(task.metrics.items())}
                    for metric in metrics.values():
                        _prepare(metric, strategy.device)
                for metric in metrics.values():
                    metric.update(scores, _without_last_one(targets, scores))
        if task.metrics and metrics is None:
            raise ConfigError(
                f"{type(task).__name__} has metrics, but its step gives no predictions; "
                "put predictions and targets in its StepOutput"
            )
        tally.settle()
        counted = int(tally.sums.pop(_ROWS))
        results = tally.take_means() | {"rows": counted}
        higher: dict[str, Any] = {"loss": False}
        for name, metric in (metrics or {}).items():
            values = _flat(name, metric.compute())
            results |= values
            higher |= dict.fromkeys(values, getattr(metric, "higher_is_better", None))
    # Unlike GPUs may round differently, yet all ranks have to stop at the same step.
    return strategy.broadcast(results), higher


def predict(strategy: OneDevice, loader: Iterable[Any]) -> Iterator[Any]:
    """Each batch's predictions, on the CPU."""
    with _evaluating(strategy):
        for batch in Feed(loader, strategy).whole_pass():
            yield from _every_ranks(strategy, strategy.predict(batch), CPU)


def _every_ranks(strategy: OneDevice, own: Any, device: torch.device) -> list[Any]:
    """All ranks' parts of a batch, in order. A rank with nothing to give passes None."""
    return [to_device(part, device) for part in strategy.collect(own) if part is not None]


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
