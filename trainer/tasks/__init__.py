"""Losses and their metrics."""

from trainer.tasks.base import StepOutput, Task
from trainer.tasks.model_loss import ModelLoss
from trainer.tasks.supervised import Classification, Multilabel, Regression

__all__ = ["Classification", "ModelLoss", "Multilabel", "Regression", "StepOutput", "Task"]
