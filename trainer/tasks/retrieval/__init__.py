"""Choosing among very many labels: a sampled loss for training, and an exact search for the rest."""

from trainer.tasks.retrieval.search import Ranked
from trainer.tasks.retrieval.task import Retrieval

__all__ = ["Ranked", "Retrieval"]
