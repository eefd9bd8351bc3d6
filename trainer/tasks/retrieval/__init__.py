"""Choosing among very many labels: a sampled loss to train, and an exact search to rank."""

from trainer.tasks.retrieval.search import Ranked
from trainer.tasks.retrieval.task import Retrieval

__all__ = ["Ranked", "Retrieval"]
