"""Saving a run as it goes, and going back to its best weights."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from torch import nn

from trainer.loop.faults import require_finite_weights
from trainer.loop.progress import Progress
from trainer.loop.state.snapshot import Snapshot
from trainer.loop.state.store import Store
from trainer.parallel.lazy_modules import require_initialized


@dataclasses.dataclass
class Saver:
    store: Store
    module: nn.Module
    progress: Progress
    weights: Snapshot  # What it takes to use the model,
    training: Snapshot  # and what else it takes to go on training it.
    extra: Mapping[str, Any]

    def save(self, is_best: bool) -> None:
        progress = self.progress
        require_initialized(self.module)
        require_finite_weights(self.module, progress.step)
        content = self.weights.capture() | {"step": progress.step, "metrics": progress.metrics}
        if self.store.is_on_disk:
            self.store.write({**self.extra, **content, **self.training.capture()}, is_best)
        elif progress.metrics:
            self.store.write(content, is_best)

    def restore_best(self) -> tuple[int, dict[str, float]]:
        """Load the best weights. Returns their step and their validation metrics."""
        best = self.store.read_best([*self.weights.parts, "step", "metrics"])
        self.weights.restore(best)
        return best["step"], best["metrics"]
