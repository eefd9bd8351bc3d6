"""SGD, Adagrad and Adam that touch only the rows of a row-sparse gradient.

On dense gradients they are torch's. On sparse ones, the state and the weight decay of a row
advance only when the batch holds that row. Decay is L2: `weight_decay * weight` joins the gradient.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from trainer.errors import ConfigError, DataError
from trainer.sparse.linear import prefer_huge_pages
from trainer.sparse.product import RowGradient, has_kernels, sum_repeats
from trainer.sparse.tensors import row_sparse
from trainer.sparse.threads import launch


class Rule(NamedTuple):
    """One step's arithmetic, with any bias correction already folded in."""

    name: str
    lr: float
    eps: float = 0.0
    beta: float = 0.0
    beta2: float = 0.0


_STATE = {
    "PLAIN": (),
    "MOMENTUM": ("momentum_buffer",),
    "ADAGRAD": ("sum",),
    "ADAM": ("exp_avg", "exp_avg_sq"),
}


class LazyOptimizer(torch.optim.Optimizer):
    def __init__(self, params: ParamsT, **defaults: Any) -> None:
        for name, value in defaults.items():
            limit = 1 if name in ("betas", "momentum") else math.inf
            numbers = value if name == "betas" else [value]
            if not all(isinstance(each, int | float) and 0 <= each < limit for each in numbers):
                raise ConfigError(f"optimizer.{name} is {value!r}; it must lie in [0, {limit})")
        super().__init__(params, defaults)

    def _rule(self, group: dict[str, Any], step: int) -> Rule:
        raise NotImplementedError

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        for weight, state in self.state.items():
            for name in state.keys() - {"step"}:
                state[name] = prefer_huge_pages(torch.empty_like(weight)).copy_(state[name])

    def step(
        self,
        closure: Callable[[], Any] | None = None,
        deferred: Mapping[Tensor, Sequence[RowGradient]] | None = None,
    ) -> Any:
        """`deferred` holds gradients that `defer_gradients` kept out of `.grad`."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            for group in self.param_groups:
                self._step_group(group, deferred or {})
        return loss

    def _step_group(
        self, group: dict[str, Any], deferred: Mapping[Tensor, Sequence[RowGradient]]
    ) -> None:
        dense: dict[Rule, list[tuple[Tensor, ...]]] = {}
        for weight in group["params"]:
            grad = _total(weight, deferred.get(weight, ()))
            if grad is None:
                continue
            state = self.state[weight]
            state["step"] = state.get("step", 0) + 1
            rule = self._rule(group, int(state["step"]))
            for name in _STATE[rule.name]:
                if name not in state:
                    start = group.get("initial_accumulator_value", 0.0)
                    state[name] = prefer_huge_pages(torch.empty_like(weight)).fill_(start)
            moments = [state[name] for name in _STATE[rule.name]]
            if isinstance(grad, Tensor) and not grad.is_sparse:
                dense.setdefault(rule, []).append((weight, grad, *moments))
            else:
                _update_rows(rule, group["weight_decay"], weight, grad, moments)
        for rule, members in dense.items():
            _update(rule, group["weight_decay"], *map(list, zip(*members, strict=True)))


def _total(weight: Tensor, pending: Sequence[RowGradient]) -> Tensor | RowGradient | None:
    grad = weight.grad
    if len(pending) == 1 and grad is None:
        return pending[0]
    for part in pending:  # The table was used more than once.
        sparse = row_sparse(part.rows, part.values(), weight.shape)
        grad = sparse if grad is None else grad + sparse
    return grad


def _update(
    rule: Rule, decay: float, weights: list[Tensor], grads: Any, *moments: list[Tensor]
) -> None:
    """In place, on whole tensors. The `_foreach` ops take one GPU launch for a whole list."""
    if decay:
        grads = torch._foreach_add(grads, weights, alpha=decay)
    if rule.name == "MOMENTUM":
        torch._foreach_mul_(moments[0], rule.beta)
        torch._foreach_add_(moments[0], grads)
        grads = moments[0]
    if rule.name in ("PLAIN", "MOMENTUM"):
        torch._foreach_add_(weights, grads, alpha=-rule.lr)
        return
    if rule.name == "ADAM":
        torch._foreach_lerp_(moments[0], grads, 1 - rule.beta)
        torch._foreach_mul_(moments[1], rule.beta2)
    torch._foreach_addcmul_(moments[-1], grads, grads, 1 - rule.beta2)
    roots = torch._foreach_sqrt(moments[-1])
    torch._foreach_add_(roots, rule.eps)
    torch._foreach_addcdiv_(weights, moments[0] if rule.name == "ADAM" else grads, roots, -rule.lr)


def _update_rows(
    rule: Rule, decay: float, table: Tensor, grad: Tensor | RowGradient, moments: list[Tensor]
) -> None:
    tables = [table, *moments]
    if isinstance(grad, Tensor):
        grad = sum_repeats(grad)
        if grad.sparse_dim() != 1:  # Single elements, not rows: treat each as a row of one.
            indices = grad.indices()
            steps = torch.tensor(table.stride()[: len(indices)], device=table.device)
            tables = [each.view(-1, *table.shape[len(indices) :]) for each in tables]
            rows = (indices * (steps // steps[-1])[:, None]).sum(0)
        else:
            rows = grad.indices()[0]
    else:
        rows = grad.rows
    if all(has_kernels(each) and each.shape == tables[0].shape for each in tables):
        _update_with_kernel(rule, decay, tables, rows, grad)
        torch.autograd.graph.increment_version(table)
        return
    weights, *states = ([each.index_select(0, rows)] for each in tables)
    _update(rule, decay, weights, [grad.values()], *states)
    for each, (updated,) in zip(tables, [weights, *states], strict=True):
        each.index_copy_(0, rows, updated)


def _update_with_kernel(
    rule: Rule, decay: float, tables: list[Tensor], rows: Tensor, grad: Tensor | RowGradient
) -> None:
    from trainer.optim import kernels  # numba takes a third of a second to import.

    if not (count := len(rows)):
        return
    index = np.ascontiguousarray(rows.numpy())
    if isinstance(grad, Tensor):
        if index.min() < 0 or index.max() >= len(tables[0]):
            raise DataError(f"a sparse gradient names a row outside 0..{len(tables[0]) - 1}")
        grad = RowGradient.of_sums(rows, grad.values().contiguous().view(count, -1))
    parts, upstream = grad.transposed, grad.upstream.numpy()
    arrays = [each.detach().numpy().reshape(len(each), -1) for each in tables]
    arrays += arrays[:1] * (3 - len(arrays))  # Stand-ins that the rule does not touch.
    _, lr, eps, beta, beta2 = rule
    settings = np.array([lr, decay, eps, beta, beta2, 1 - beta, 1 - beta2], np.float32)
    arguments = index, *parts, upstream, getattr(kernels, rule.name), settings, *arrays
    launch(kernels.update, parts[0], upstream.shape[1], *arguments)


class SGD(LazyOptimizer):
    def __init__(
        self, params: ParamsT, lr: float = 0.1, momentum: float = 0.0, weight_decay: float = 0.0
    ) -> None:
        super().__init__(params, lr=lr, momentum=momentum, weight_decay=weight_decay)

    def _rule(self, group: dict[str, Any], step: int) -> Rule:
        momentum = group["momentum"]
        return Rule("MOMENTUM" if momentum else "PLAIN", group["lr"], beta=momentum)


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
        return Rule("ADAGRAD", group["lr"], group["eps"])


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
        return Rule("ADAM", group["lr"] * root / (1 - beta**step), group["eps"] * root, beta, beta2)
