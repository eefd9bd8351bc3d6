"""What callbacks see. Events are read-only and hold no reference to the trainer."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

Metrics = Mapping[str, float]
Hook = TypeVar("Hook", bound=Callable[..., Any])


class Event:
    """These are no fields, so that printing or copying an event does not take in the model."""

    __slots__ = ("model", "optimizer", "optimizers")
    model: nn.Module
    optimizer: torch.optim.Optimizer  # The first of several; in `Gradients`, the one to step.
    optimizers: Mapping[str, torch.optim.Optimizer]  # Empty unless they have names.


@dataclass(frozen=True, slots=True)
class RunStart(Event):
    devices: tuple[torch.device, ...]
    step: int  # Above 0 when resuming.
    total_steps: int | None
    history: tuple[Metrics, ...]  # The rows of evaluations made before resuming.
    folder: Path | None
    rank: int


@dataclass(frozen=True, slots=True)
class Gradients(Event):
    """They are in `.grad`: summed over batches and ranks, unscaled, and not yet clipped."""

    step: int  # The one that is being taken.
    epoch: int


@dataclass(frozen=True, slots=True)
class Step(Event):
    step: int  # Optimizer steps taken, this one included.
    epoch: int  # Epochs finished.
    lr: float
    loss_sum: Tensor
    count: Tensor | float

    @property
    def loss(self) -> Tensor:
        """The mean loss, still on its device: `.item()` makes the host wait for a GPU."""
        return self.loss_sum / self.count


@dataclass(frozen=True, slots=True)
class Evaluation(Event):
    step: int
    epoch: int
    metrics: Metrics  # On the validation data; empty if there is none.
    row: Metrics  # The row of history.csv: step, epoch, lr, train_* and val_*.
    is_best: bool
    speed: Metrics = field(default_factory=dict, compare=False)  # Since the last evaluation.


@dataclass(frozen=True, slots=True)
class RunEnd(Event):
    step: int
    reason: str  # max_epochs, max_steps, max_time, early_stopping, callback, signal or error.
    best_step: int | None
    history: tuple[Metrics, ...]


def samples_steps(on_step: Hook) -> Hook:
    """Marks a bundled `on_step` that can miss steps, so that many can run in one compiled call.

    It hears of each call's last step, and of each multiple of its callback's `samples_every`.
    """
    vars(on_step)["samples_steps"] = True
    return on_step


class Callback:
    """Follows a run. Returning True between its start and its end asks it to stop."""

    every_rank = False  # Otherwise it runs on rank 0 alone.

    def on_run_start(self, event: RunStart) -> None:
        pass

    def on_gradients(self, event: Gradients) -> bool | None:
        return None

    @samples_steps
    def on_step(self, event: Step) -> bool | None:
        return None

    def on_evaluation(self, event: Evaluation) -> bool | None:
        return None

    def on_run_end(self, event: RunEnd) -> None:
        pass
