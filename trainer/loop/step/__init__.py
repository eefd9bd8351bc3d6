"""One optimizer step: gradients over a window of batches, then the update."""

from trainer.loop.step.optimizers import Optimizers
from trainer.loop.step.stepper import Stepper

__all__ = ["Optimizers", "Stepper"]
