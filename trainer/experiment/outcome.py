"""What a run hands back to the command line."""

import math
from dataclasses import dataclass, field

from trainer.loop.monitor import Monitor


@dataclass
class Outcome:
    metrics: dict[str, dict[str, float]] = field(default_factory=dict)  # Under "val" and "test".
    monitor: Monitor | None = None
    is_finished: bool = True  # False at `trainer.max_time`.

    @property
    def score(self) -> float | None:
        """The monitored validation metric. One that is undefined counts as the worst."""
        if self.monitor is None:
            return None
        value = self.monitor.value(self.metrics["val"])
        worst = math.inf if self.monitor.direction == "min" else -math.inf
        return worst if math.isnan(value) else value
