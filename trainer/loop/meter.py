"""What a run measures as it goes: the means of its losses and scalars, and its speed."""

import collections
import contextlib
import math
import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainer.loop.fetcher import DataFetcher
from trainer.parallel.strategies import Strategy

_COUNT = "/count"  # Of the loss. A scalar may be missing from some batches, so each has its own.
_OWN = "/own/"


class Loss(NamedTuple):
    """The loss of one step, over all its batches and all ranks. It stays on the device."""

    total: Tensor
    items: Any  # What the task has counted: rows, their weights, or tokens.
    divisor: Any  # The gradient is that of `total / divisor`.


class LossMeter:
    """Collects what the batches report, on the device until its means are asked for."""

    def __init__(self, strategy: Strategy, sums: dict[str, float]) -> None:
        self.strategy, self.sums = strategy, sums
        self._pending: dict[str, list[Tensor | float]] = collections.defaultdict(list)

    def add(
        self,
        loss_sum: Tensor | float,
        count: Any,
        scalars: Mapping[str, Any] | None,
        optimizer: str = "",
    ) -> None:
        """Count a batch. Each of several optimizers also gets a mean loss under its own name."""
        self._pending["loss"].append(loss_sum)
        self._pending[_COUNT].append(count)
        for name, value in scalars.items() if scalars else ():
            self.note(name, (value.detach() if isinstance(value, Tensor) else value) * count)
            self.note(_count_of(name), count)
        if optimizer:
            self.add_sum(f"{optimizer}_loss", loss_sum, count)

    def add_sum(self, name: str, total: Tensor | float, count: Any) -> None:
        """Add to a mean that the loop itself reports, such as `grad_norm`, as `train_NAME`."""
        self.note(_OWN + name, total)
        self.note(_count_of(_OWN + name), count)

    def note(self, name: str, value: Tensor | float) -> None:
        self._pending[name].append(value)

    def noted(self) -> list[tuple[str, Tensor | float]]:
        """List what has been noted since the last `synchronize`."""
        return [(name, value) for name, values in self._pending.items() for value in values]

    def mark(self) -> dict[str, int]:
        return {name: len(values) for name, values in self._pending.items()}

    def go_back_to(self, mark: Any) -> None:
        """Forget what has been added since the mark, by a step that is to be taken again."""
        for name in list(self._pending):
            del self._pending[name][mark.get(name, 0) :]
            if name not in mark:
                del self._pending[name]

    def synchronize(self) -> None:
        """Bring `sums` up to date, over all ranks. The host waits for the device here."""
        own: dict[str, float] = {}
        for name, values in self._pending.items():
            tensors = [value for value in values if isinstance(value, Tensor)]
            tensors = [value.reshape(()) if value.dim() else value for value in tensors]
            numbers = [value for value in values if not isinstance(value, Tensor)]
            own[name] = sum(numbers + (torch.stack(tensors).tolist() if tensors else []))
        self._pending.clear()
        for sums in self.strategy.all_gather_object(own):
            for name, value in sums.items():
                self.sums[name] = self.sums.get(name, 0) + value

    def take_means(self) -> dict[str, float]:
        """Return the means so far, and start the sums again."""
        self.synchronize()
        counts = {name: _count_of(name) for name in self._scalars()}
        if "loss" in self.sums:
            counts = {"loss": _COUNT} | counts
        means = {name: self.sums[name] / (self.sums[count] or 1) for name, count in counts.items()}
        for name, total in self.sums.items():
            if str(name).startswith(_OWN):
                means.setdefault(name.removeprefix(_OWN), total / (self.sums[_count_of(name)] or 1))
        self.sums.clear()
        return means

    def _scalars(self) -> list[str]:
        return [name for name in self.sums if name != "loss" and not str(name).startswith("/")]


def _count_of(name: str) -> str:
    return f"{_COUNT}/{name}"


class Speedometer:
    """Times the training. Its figures stay out of the history, which a resume must repeat."""

    def __init__(self, train: DataFetcher) -> None:
        self.train, self._seconds = train, 0.0

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._seconds += time.perf_counter() - began

    def take(self) -> dict[str, float]:
        """Return the figures since the last call, leaving out any that is not known."""
        train, seconds = self.train, self._seconds
        rows, waited = train.rows_given, train.seconds_waited
        self._seconds = train.rows_given = train.seconds_waited = 0
        if not rows:
            return {}
        speed = {"rows_per_second": rows / seconds, "data_wait": min(waited / seconds, 1)}
        return {name: value for name, value in speed.items() if math.isfinite(value)}
