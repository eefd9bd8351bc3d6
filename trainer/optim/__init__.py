"""Optimizers for sparse and dense parameters together, and what else touches gradients."""

from trainer.optim.default import auto
from trainer.optim.gradients import clip_grad_norm_
from trainer.optim.lazy import SGD, Adagrad, Adam
from trainer.optim.schedules import WarmupCosine

__all__ = ["SGD", "Adagrad", "Adam", "WarmupCosine", "auto", "clip_grad_norm_"]
