"""A run's state as named parts, and saving and restoring those."""

from trainer.loop.state.saver import Saver
from trainer.loop.state.snapshot import Snapshot

__all__ = ["Saver", "Snapshot"]
