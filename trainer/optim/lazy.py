"""SGD, Adagrad and Adam that touch only the rows of a row-sparse gradient.

On dense gradients they are torch's. On sparse ones, the state and the weight decay of a row
advance only when the batch holds that row. Decay is L2: `weight_decay * weight` joins the gradient.

To add an optimizer, add a `Rule` and a `LazyOptimizer` here. It then runs on every device.
"""

import math
from collections.abc import Sequence
from typing import Any, final

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from trainer.backends import Rule
from trainer.errors import ConfigError
from trainer.optim.base import LazyOptimizer

Tensors = list[Tensor]


def _with_decay(rule: Rule, weights: Tensors, grads: Tensors) -> Tensors:
    if not rule.weight_decay:
        return grads
    return list(torch._foreach_add(grads, weights, alpha=rule.weight_decay))


def _step_over_root(rule: Rule, weights: Tensors, directions: Tensors, squares: Tensors) -> None:
    """weight -= lr * direction / (sqrt(squares) + eps)"""
    roots = torch._foreach_sqrt(squares)
    torch._foreach_add_(roots, rule.eps)
    torch._foreach_addcdiv_(weights, directions, roots, -rule.lr)


@final
class PlainRule(Rule):
    kernel = "plain"

    def apply(self, weights: Tensors, grads: Tensors, state: list[Tensors]) -> None:
        torch._foreach_add_(weights, _with_decay(self, weights, grads), alpha=-self.lr)


@final
class MomentumRule(Rule):
    kernel = "momentum"
    state = ("momentum_buffer",)

    def apply(self, weights: Tensors, grads: Tensors, state: list[Tensors]) -> None:
        (velocities,) = state
        torch._foreach_mul_(velocities, self.beta)
        torch._foreach_add_(velocities, _with_decay(self, weights, grads))
        torch._foreach_add_(weights, velocities, alpha=-self.lr)


class SGD(LazyOptimizer):
    def __init__(
        self, params: ParamsT, lr: float = 0.1, momentum: float = 0.0, weight_decay: float = 0.0
    ) -> None:
        super().__init__(params, lr=lr, momentum=momentum, weight_decay=weight_decay)

    def _rule(self, group: dict[str, Any], step: int) -> Rule:
        if group["momentum"]:
            return MomentumRule(group["lr"], group["weight_decay"], beta=group["momentum"])
        return PlainRule(group["lr"], group["weight_decay"])


@final
class AdagradRule(Rule):
    kernel = "adagrad"
    state = ("sum",)

    def apply(self, weights: Tensors, grads: Tensors, state: list[Tensors]) -> None:
        (squares,) = state
        grads = _with_decay(self, weights, grads)
        torch._foreach_addcmul_(squares, grads, grads)
        _step_over_root(self, weights, grads, squares)


class Adagrad(LazyOptimizer):
    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.1,
        weight_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-10,
    ) -> None:
        start = {"initial_accumulator_value": initial_accumulator_value}
        super().__init__(params, lr=lr, weight_decay=weight_decay, eps=eps, **start)

    def _rule(self, group: dict[str, Any], step: int) -> Rule:
        return AdagradRule(group["lr"], group["weight_decay"], group["eps"])


@final
class AdamRule(Rule):
    kernel = "adam"
    state = ("exp_avg", "exp_avg_sq")

    def apply(self, weights: Tensors, grads: Tensors, state: list[Tensors]) -> None:
        means, squares = state
        grads = _with_decay(self, weights, grads)
        torch._foreach_lerp_(means, grads, 1 - self.beta)
        torch._foreach_mul_(squares, self.beta2)
        torch._foreach_addcmul_(squares, grads, grads, 1 - self.beta2)
        _step_over_root(self, weights, means, squares)


class Adam(LazyOptimizer):
    """Bias correction counts the parameter's steps, not each row's, as `SparseAdam` does."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: Sequence[float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        if not isinstance(betas, Sequence) or len(betas) != 2:
            raise ConfigError(f"optimizer.betas is {betas!r}; give two numbers, as in [0.9,0.999]")
        super().__init__(params, lr=lr, betas=tuple(betas), eps=eps, weight_decay=weight_decay)

    def _rule(self, group: dict[str, Any], step: int) -> Rule:
        beta, beta2 = group["betas"]
        root = math.sqrt(1 - beta2**step)
        lr = group["lr"] * root / (1 - beta**step)
        return AdamRule(lr, group["weight_decay"], group["eps"] * root, beta, beta2)
