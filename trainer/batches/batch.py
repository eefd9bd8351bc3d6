"""Features and targets, with named extras."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from trainer.placement import map_tensors


class _Pair(NamedTuple):
    features: Any
    targets: Any


class Batch(_Pair):
    """Unpacks as `x, y = batch`. Its `extras`, such as weights, move and split with the rows."""

    extras: dict[str, Any]

    def __new__(
        cls, features: Any, targets: Any = None, extras: Mapping[str, Any] | None = None
    ) -> "Batch":
        batch = super().__new__(cls, features, targets)
        batch.extras = dict(extras or {})
        return batch

    def pin_memory(self) -> "Batch":
        """A DataLoader calls this. Its own way with a tuple would lose the extras."""
        return map_tensors(Tensor.pin_memory, self)

    def __repr__(self) -> str:
        return f"Batch({self.features!r}, {self.targets!r}, extras={self.extras!r})"
