"""The divisor of a loss whose rows have weights."""

from collections.abc import Mapping
from typing import Any

import torch

from trainer.parallel.module import at_least_one
from trainer.parallel.strategies import Strategy


class MeanWeight:
    """Gives the divisor of a loss over weighted rows, so that a weight of n counts as n copies.

    Divided by its own batch's weights, a heavy row would cancel itself. So the divisor is the rows
    times the mean weight: the dataset's if that is `known`, or else that of the rows so far.
    """

    def __init__(self, strategy: Strategy, known: float | None) -> None:
        self.strategy, self.known = strategy, known
        self._is_weighted: bool | None = None  # The ranks settle it at their first step.
        self._sums: Any = None  # Of all weights and all rows so far, on the device.

    def divisor(self, count: Any, own_rows: int | None, is_new: bool) -> Any:
        """Return the loss's divisor. `count` is of all ranks, and `own_rows` of this one."""
        strategy = self.strategy
        if strategy.world_size == 1:
            self._is_weighted = own_rows is not None
        elif self._is_weighted is None:
            self._is_weighted = bool(strategy.all_reduce_max(int(own_rows is not None)))
        if not self._is_weighted:
            return at_least_one(count)
        _, rows = strategy.all_reduce_loss(0, own_rows or 0)
        if self.known is not None:
            return at_least_one(rows * self.known)
        if self._sums is None:
            self._sums = torch.zeros(2, dtype=torch.float64, device=strategy.device)
        if is_new:  # An optimizer with a closure sees a batch several times.
            self._sums = self._sums.clone()  # A mark keeps the old ones.
            self._sums[0] += count
            self._sums[1] += rows
        return at_least_one(rows * (self._sums[0] / at_least_one(self._sums[1])).float())

    @property
    def follows_batches(self) -> bool:
        """Whether the mean is that of the rows so far, and so changes with each step."""
        return bool(self._is_weighted) and self.known is None

    def mark(self) -> Any:
        return self._is_weighted, self._sums

    def go_back_to(self, mark: Any) -> None:
        self._is_weighted, self._sums = mark

    def state_dict(self) -> dict[str, Any]:
        return {"sums": None if self._sums is None else self._sums.tolist()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["sums"] is not None:
            self._sums = torch.tensor(
                state["sums"], dtype=torch.float64, device=self.strategy.device
            )
