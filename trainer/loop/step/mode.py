"""Optimizers that have `train()` and `eval()`, and keep other weights in the model for each."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from trainer.optim.base import parameters_of
from trainer.placement.devices import CPU


def has_modes(optimizer: Optimizer) -> bool:
    return all(callable(getattr(optimizer, name, None)) for name in ("train", "eval"))


class OptimizerMode:
    """Does nothing for other optimizers.

    `train()` need not undo `eval()` to the bit, so a copy of the training weights is put back.
    How often a run evaluates, saves or is resumed then cannot change it.
    """

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer
        self._has_modes = has_modes(optimizer)
        self._is_training = False
        self._training_weights: list[Tensor] | None = None  # While the model has the others.

    @contextlib.contextmanager
    def training(self) -> Iterator[None]:
        """Afterwards the model has the weights to evaluate with."""
        self._train()
        try:
            yield
        finally:
            if self._is_training:
                self.optimizer.eval()

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        if self._has_modes:
            parameters = parameters_of(self.optimizer)
            self._training_weights = [each.detach().to(CPU, copy=True) for each in parameters]
            self._is_training = False
            self.optimizer.eval()
        yield
        self._train()

    def _train(self) -> None:
        if not self._has_modes:
            return
        self.optimizer.train()
        self._is_training = True
        if self._training_weights is not None:
            pairs = zip(parameters_of(self.optimizer), self._training_weights, strict=True)
            with torch.no_grad():
                for parameter, weights in pairs:
                    if _differ_by_rounding(parameter, weights):  # If more, a callback meant it.
                        parameter.copy_(weights)
            self._training_weights = None

    def state_dict(self) -> list[Tensor] | None:
        return self._training_weights

    def load_state_dict(self, state: list[Tensor] | None) -> None:
        self._training_weights = state


def _differ_by_rounding(parameter: Tensor, weights: Tensor) -> bool:
    if not weights.numel():
        return True
    rounding = 32 * torch.finfo(weights.dtype).eps * weights.abs().max()
    return bool((parameter.to(CPU) - weights).abs().max() <= rounding)
