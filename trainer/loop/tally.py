"""Sums of losses and scalars that stay on the device until someone asks."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from trainer.parallel.strategies import Strategy

_COUNT = "/count"  # Of the loss. A scalar may be missing from some batches, so each has its own.
_OWN = "/own/"


class Tally:
    def __init__(self, strategy: Strategy, sums: dict[str, float]) -> None:
        self.strategy, self.sums = strategy, sums
        self._pending: dict[str, list[Tensor | float]] = {}

    def add(self, loss_sum: Tensor | float, count: Any, scalars: Mapping[str, Any] | None) -> None:
        self.note("loss", loss_sum)
        self.note(_COUNT, count)
        for name, value in (scalars or {}).items():
            self.note(name, (value.detach() if isinstance(value, Tensor) else value) * count)
            self.note(_count_of(name), count)

    def add_sum(self, name: str, total: Tensor | float, count: Any) -> None:
        """For a mean of the loop's own. It gives way to a task's scalar of the same name."""
        self.note(_OWN + name, total)
        self.note(_count_of(_OWN + name), count)

    def note(self, name: str, value: Tensor | float) -> None:
        self._pending.setdefault(name, []).append(value)

    def settle(self) -> None:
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
        """The means so far. The sums start again."""
        self.settle()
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
