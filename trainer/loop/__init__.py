"""The one training loop."""

from trainer.loop.settings import Settings
from trainer.loop.trainer import Trainer

__all__ = ["Settings", "Trainer"]
