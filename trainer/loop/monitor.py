"""The validation metric that chooses the best weights."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from trainer.errors import ConfigError, suggest
from trainer.loop.evaluation import UNWEIGHTED, Results
from trainer.loop.settings import Settings


@dataclass(frozen=True)
class Monitor:
    name: str
    direction: str  # "min" or "max".

    @classmethod
    def choose(cls, settings: Settings, results: Results) -> Self:
        """The monitor that the settings ask for, among an evaluation's results."""
        name = settings.monitored
        if (key := key_of(name, results.metrics)) is None:
            hint = suggest(name, results.metrics)
            raise ConfigError(f"trainer.monitor={name} is not a metric. {hint}")
        if settings.direction is not None:
            return cls(name, settings.direction)
        higher_is_better = results.higher_is_better.get(key)
        if higher_is_better is None:
            raise ConfigError(f"trainer.monitor={name} needs trainer.direction: min or max")
        return cls(name, "max" if higher_is_better else "min")

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read the form that `str` writes and checkpoints hold: "min loss"."""
        direction, _, name = text.partition(" ")
        return cls(name, direction)

    def __str__(self) -> str:
        return f"{self.direction} {self.name}"

    def why_undefined(self) -> str:
        return (
            f"trainer.monitor={self.name} is undefined, most likely as the validation rows lack a "
            "class. While it is, it does not stop the run, and the loss chooses the weights. Set "
            "data.val_split=stratified, raise data.val_fraction, or monitor the loss."
        )

    def value(self, metrics: Mapping[str, float]) -> float:
        """The monitored value. It is NaN if the metrics lack it."""
        key = key_of(self.name, metrics)
        return math.nan if key is None else metrics[key]

    def score(self, metrics: Mapping[str, float]) -> float:
        """The monitored value, signed so that lower is better."""
        return -self.value(metrics) if self.direction == "max" else self.value(metrics)


def key_of(name: str, metrics: Mapping[str, float]) -> str | None:
    """What the metric of that name is reported as, if it is among them."""
    return next((key for key in (name, name + UNWEIGHTED) if key in metrics), None)
