"""Losses and their metrics."""

from trainer.tasks.base import StepOutput, Task
from trainer.tasks.model_loss import ModelLoss
from trainer.tasks.ranking import Ranking
from trainer.tasks.retrieval import Retrieval
from trainer.tasks.supervised import Classification, Multilabel, Regression

__all__ = [
    "Classification",
    "ModelLoss",
    "Multilabel",
    "Ranking",
    "Regression",
    "Retrieval",
    "StepOutput",
    "Task",
]
