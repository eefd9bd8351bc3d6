"""What a run hands back to the command line."""

from dataclasses import dataclass, field

from trainer.loop.monitor import Monitor


@dataclass
class Outcome:
    metrics: dict[str, dict[str, float]] = field(default_factory=dict)  # Under "val" and "test".
    monitor: Monitor | None = None

    @property
    def score(self) -> float | None:
        """The monitored validation metric."""
        return self.metrics["val"][self.monitor.name] if self.monitor else None
