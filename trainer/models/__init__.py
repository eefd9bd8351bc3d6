"""Models for sparse rows. Each also takes dense ones."""

from trainer.models.deep import DCN, DeepFM
from trainer.models.fm import FactorizationMachine
from trainer.models.mlp import MLP, Linear
from trainer.models.two_tower import TwoTower

__all__ = ["DCN", "MLP", "DeepFM", "FactorizationMachine", "Linear", "TwoTower"]
