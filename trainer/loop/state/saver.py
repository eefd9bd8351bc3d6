"""Saving a run as it goes, and going back to its best weights."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from torch import nn

from trainer.loop.faults import require_finite_weights
from trainer.loop.progress import Progress
from trainer.loop.state.parts import Weights
from trainer.loop.state.restoring import restore_in_place
from trainer.loop.state.snapshot import Snapshot, Stateful
from trainer.loop.state.store import Store
from trainer.parallel.lazy_modules import require_initialized


@dataclasses.dataclass
class Saver:
    store: Store
    module: nn.Module
    progress: Progress
    weights: Snapshot[Weights]  # What it takes to use the model,
    training: Snapshot[Stateful]  # and what else it takes to go on training it.
    extra: Mapping[str, Any]

    def save(self, is_best: bool, may_overlap: bool) -> None:
        """If it `may_overlap` with training, the files may be written while that goes on."""
        self.store.wait()
        require_initialized(self.module)
        require_finite_weights(self.module, self.progress.step)
        if self.store.is_on_disk or self.progress.metrics:
            self.store.write(self._content(), self.progress, is_best, may_overlap)

    def save_start(self) -> None:
        """Keep the starting weights, which the first evaluation may fail to beat."""
        require_initialized(self.module)
        self.store.write_start(self._content())

    def _content(self) -> dict[str, Any]:
        progress = self.progress
        content = self.weights.capture() | {"step": progress.step, "metrics": progress.metrics}
        if self.store.is_on_disk:
            return {**self.extra, **content, **self.training.capture()}
        return content

    def restore_best(self) -> tuple[int, dict[str, float]]:
        """Load the best weights. Returns their step and their validation metrics."""
        if own := self.store.own_best:
            self.weights.restore(own)
            return own["step"], own["metrics"]
        best, strategy = self.store.open_best(), self.store.strategy
        for name, weights in self.weights.parts.items():
            restore_in_place(weights, best.get(name, {}), strategy, self.store.is_on_disk)
        return strategy.broadcast_object((best.get("step"), best.get("metrics")))
