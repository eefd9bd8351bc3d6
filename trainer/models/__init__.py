"""Models for sparse rows. Each also takes dense ones."""

from trainer.models.dcn import DCN
from trainer.models.deepfm import DeepFM
from trainer.models.fm import FactorizationMachine
from trainer.models.mlp import MLP, Linear

__all__ = ["DCN", "MLP", "DeepFM", "FactorizationMachine", "Linear"]
