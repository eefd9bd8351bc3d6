"""The loop's options: the keys under `trainer.` in a config, and keywords of `Trainer`."""

import math
from dataclasses import dataclass

from trainer.errors import ConfigError, require_whole_number

DEFAULT_EPOCHS = 30
PRECISIONS = "fp32", "bf16", "fp16"
BACKENDS = "auto", "torch", "triton"


@dataclass
class Settings:
    max_epochs: int | None = None
    max_steps: int | None = None
    accumulate: int = 1
    clip_norm: float | None = None
    precision: str = "fp32"
    checkpoint_every: int | None = None
    eval_every: int | None = None
    monitor: str = "loss"
    direction: str | None = None
    patience: int | None = None
    compile: bool = False
    backend: str = "auto"
    collective_timeout: int | None = None
    shutdown_timeout: int | None = None

    def __post_init__(self) -> None:
        counts = "max_epochs max_steps accumulate checkpoint_every eval_every patience"
        counts += " collective_timeout shutdown_timeout"
        for name in counts.split():
            value = getattr(self, name)
            if value is not None or name == "accumulate":
                require_whole_number(f"trainer.{name}", value)
        if self.clip_norm is not None and not 0 < self.clip_norm < math.inf:
            raise ConfigError(f"trainer.clip_norm is {self.clip_norm!r}; give a number above 0")
        if self.precision not in PRECISIONS:
            raise ConfigError(f"trainer.precision is {self.precision!r}; give fp32, bf16 or fp16")
        if self.backend not in BACKENDS:
            raise ConfigError(f"trainer.backend is {self.backend!r}; give auto, torch or triton")
        if self.direction not in (None, "min", "max"):
            raise ConfigError(f"trainer.direction is {self.direction!r}; give min or max")

    @property
    def epochs(self) -> int | None:
        """The limit on epochs. The default one holds only if there is no other limit."""
        return self.max_epochs or (None if self.max_steps else DEFAULT_EPOCHS)

    def total_steps(self, batches: int | None) -> int | None:
        """The most steps that a run can take, if that is known."""
        limits = [self.max_steps] if self.max_steps else []
        if self.epochs and batches:
            limits.append(self.epochs * math.ceil(batches / self.accumulate))
        return min(limits, default=None)

    def evaluates_at(self, step: int) -> bool:
        return self.eval_every is not None and step % self.eval_every == 0

    def saves_at(self, step: int) -> bool:
        return self.checkpoint_every is not None and step % self.checkpoint_every == 0

    def next_pause(self, step: int) -> int | None:
        """The first step after `step` at which to evaluate, save or stop, epochs' ends apart."""
        pauses = [self.max_steps] if self.max_steps else []
        for every in (self.eval_every, self.checkpoint_every):
            if every is not None:
                pauses.append((step // every + 1) * every)
        return min(pauses, default=None)
