"""How far a run has come: plain data, saved whole in each checkpoint."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from trainer.loop.monitor import Monitor
from trainer.loop.settings import Settings


class Score(NamedTuple):
    value: float  # Lower is better.
    # The extra evaluation that closes a run must not alter when a continued run stops.
    is_regular: bool


@dataclass
class Progress:
    step: int = 0
    epoch: int = 0
    train_sums: dict[str, float] = field(default_factory=dict)  # Since the last evaluation.
    history: list[dict[str, float]] = field(default_factory=list)
    scores: list[Score] = field(default_factory=list)  # One for each evaluation under `monitor`.
    monitor: Monitor | None = None

    @property
    def is_evaluated(self) -> bool:
        """Whether the weights have not changed since the last evaluation, or since the start."""
        return self.step == (self.history[-1]["step"] if self.history else 0)

    @property
    def metrics(self) -> dict[str, float]:
        """The validation metrics of this step, if it has had any."""
        row = self.history[-1] if self.history and self.is_evaluated else {}
        return {name[4:]: value for name, value in row.items() if name.startswith("val_")}

    def record(self, monitor: Monitor, metrics: Mapping[str, float], is_regular: bool) -> bool:
        """Note an evaluation's score, and say whether it is the best so far."""
        if monitor != self.monitor:  # Old scores do not compare.
            self.monitor, self.scores = monitor, []
        value = monitor.score(metrics)
        value = math.inf if math.isnan(value) else value
        is_best = all(value < earlier.value for earlier in self.scores)
        self.scores.append(Score(value, is_regular))
        return is_best

    def since_improvement(self) -> int:
        regular = [score.value for score in self.scores if score.is_regular]
        return len(regular) - 1 - regular.index(min(regular)) if regular else 0

    def limit_reached(self, settings: Settings) -> str | None:
        if settings.max_steps and self.step >= settings.max_steps:
            return "max_steps"
        if settings.epochs and self.epoch >= settings.epochs:
            return "max_epochs"
        # Patience can run out only at an evaluation.
        if (
            settings.patience
            and self.is_evaluated
            and self.since_improvement() >= settings.patience
        ):
            return "early_stopping"
        return None

    def state_dict(self) -> dict[str, Any]:
        state = dataclasses.asdict(self)
        state["scores"] = [tuple(score) for score in self.scores]
        state["monitor"] = None if self.monitor is None else str(self.monitor)
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.step, self.epoch = state["step"], state["epoch"]
        self.train_sums, self.history = state["train_sums"], state["history"]
        self.scores = [Score(*score) for score in state["scores"]]
        self.monitor = None if state["monitor"] is None else Monitor.parse(state["monitor"])
