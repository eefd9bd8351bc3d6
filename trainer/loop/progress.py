"""How far a run has come: plain data, saved whole in each checkpoint."""

import math
from dataclasses import dataclass, field

from trainer.loop.settings import Settings


@dataclass
class Progress:
    step: int = 0
    epoch: int = 0
    train_sums: dict[str, float] = field(default_factory=dict)  # Since the last evaluation.
    history: list[dict[str, float]] = field(default_factory=list)
    # For each evaluation, its monitored value (lower is better) and whether it was a regular one.
    # The extra one that closes a run must not alter when a continued run stops.
    scores: list[tuple[float, bool]] = field(default_factory=list)
    monitor: str | None = None

    @property
    def evaluated_step(self) -> int:
        return int(self.history[-1]["step"]) if self.history else 0

    @property
    def metrics(self) -> dict[str, float]:
        """The validation metrics of this step, if it has had any."""
        row = self.history[-1] if self.history and self.evaluated_step == self.step else {}
        return {name[4:]: value for name, value in row.items() if name.startswith("val_")}

    def record(self, score: float, is_regular: bool) -> bool:
        """Note an evaluation's score, and say whether it is the best so far."""
        score = math.inf if math.isnan(score) else score
        self.scores.append((score, is_regular))
        return all(score < earlier for earlier, _ in self.scores[:-1])

    def since_improvement(self) -> int:
        regular = [score for score, is_regular in self.scores if is_regular]
        return len(regular) - 1 - regular.index(min(regular)) if regular else 0

    def limit_reached(self, settings: Settings) -> str | None:
        if settings.max_steps and self.step >= settings.max_steps:
            return "max_steps"
        if settings.epochs and self.epoch >= settings.epochs:
            return "max_epochs"
        # Patience can run out only at an evaluation.
        is_fresh = settings.patience and self.evaluated_step == self.step
        if is_fresh and self.since_improvement() >= (settings.patience or 0):
            return "early_stopping"
        return None
