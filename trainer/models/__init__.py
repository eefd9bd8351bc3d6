"""Models for sparse rows. Each also takes dense ones."""

from trainer.models.fm import FactorizationMachine
from trainer.models.mlp import MLP, Linear

__all__ = ["MLP", "FactorizationMachine", "Linear"]
