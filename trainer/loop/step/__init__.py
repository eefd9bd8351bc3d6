"""One optimizer step: gradients over a window of batches, then the update."""

from trainer.loop.step.optimization import Optimization
from trainer.loop.step.update import Stepper

__all__ = ["Optimization", "Stepper"]
