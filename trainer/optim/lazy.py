"""SGD, Adagrad and Adam that touch only the rows of a row-sparse gradient.

On dense gradients they are torch's. On sparse ones, the state and the weight decay of a row
advance only when the batch holds that row. Decay is L2: `weight_decay * weight` joins the gradient.

To add an optimizer, add a `LazyOptimizer` here, and its `Rule`. It then runs on every device.
"""

import functools
import inspect
import math
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT, _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from trainer.backends import Plan, Product, Rule, backend_for
from trainer.backends.rules import AdagradRule, AdamRule, MomentumRule, PlainRule
from trainer.errors import ConfigError
from trainer.tables import Table
from trainer.tables.table import new_state
from trainer.utils.uncompiled import uncompiled


def parameters_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class Update(NamedTuple):
    rule: Rule
    members: list[list[Tensor]]  # Each is a weight, followed by its state.


class _Optimizer(torch.optim.Optimizer):
    """torch's `Optimizer` without the decorators that import the compiler on their first call."""

    add_param_group = uncompiled(inspect.unwrap(torch.optim.Optimizer.add_param_group))
    load_state_dict = uncompiled(inspect.unwrap(torch.optim.Optimizer.load_state_dict))
    state_dict = uncompiled(inspect.unwrap(torch.optim.Optimizer.state_dict))
    zero_grad = uncompiled(inspect.unwrap(torch.optim.Optimizer.zero_grad))


class LazyOptimizer(_Optimizer):
    """Updates all of a weight that has a dense gradient, and only the rows in a sparse one.

    A subclass that overrides `step` is taken to need `.grad`, which costs a table its fused update.
    One that does not, and that passes `deferred` on, says so with `reads_gradients = False`.
    """

    reads_gradients = True

    def __init__(self, params: ParamsT, **defaults: Any) -> None:
        for name, value in defaults.items():
            limit = 1 if name in ("betas", "momentum") else math.inf
            numbers = value if name == "betas" else [value]
            if not all(isinstance(each, int | float) and 0 <= each < limit for each in numbers):
                raise ConfigError(
                    f"optimizer.{name} is {value!r}; it must lie in [0, {limit}), as a plain number"
                )
        super().__init__(params, defaults)

    def _rule(self, group: dict[str, Any], step: int) -> Rule:
        """Return the update rule for a parameter of `group`, whose steps are counted from 1."""
        raise NotImplementedError

    def has_step_hooks(self) -> bool:
        """Return whether any hook runs around `step`. torch has no public way to ask."""
        own = self._optimizer_step_pre_hooks or self._optimizer_step_post_hooks
        return bool(own or _global_optimizer_pre_hooks or _global_optimizer_post_hooks)

    @staticmethod
    def profile_hook_step(func: Callable[..., Any]) -> Callable[..., Any]:
        """Skip torch's `step` wrapper unless needed, as it costs a small model 5% of its time."""
        observed = torch.optim.Optimizer.profile_hook_step(func)

        @functools.wraps(func)
        def step(self: "LazyOptimizer", *args: Any, **kwargs: Any) -> Any:
            is_observed = self.has_step_hooks() or torch.autograd.profiler._is_profiler_enabled
            return (observed if is_observed else func)(self, *args, **kwargs)

        return step

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        for group in self.param_groups:
            names = self._rule(group, 1).state
            for weight in group["params"]:
                state = self.state.get(weight, {})
                for name in state.keys() & names:
                    state[name] = new_state(weight, state[name])

    def step(
        self,
        closure: Callable[[], Any] | None = None,
        deferred: Mapping[Tensor, Table] | None = None,
    ) -> Any:
        """Take a step. `deferred` has, by weight, the tables whose gradient is not in `.grad`."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            gradients = self.take_gradients(deferred or {})
            self.apply(self.next_rules(gradients), gradients, deferred or {})
        return loss

    def take_gradients(self, deferred: Mapping[Tensor, Table]) -> dict[Tensor, Tensor | Product]:
        """Return the gradient of each weight that has one."""
        gradients = {}
        for weight in parameters_of(self):
            table = deferred.get(weight)
            if (grad := weight.grad if table is None else table.take_gradient()) is not None:
                gradients[weight] = grad
        return gradients

    def next_rules(self, weights: Container[Tensor]) -> list[Update]:
        """Count a step for these weights, and return its rules with what they update."""
        updates: list[Update] = []
        for group in self.param_groups:
            by_step: dict[int, Update] = {}  # A weight that went unused has had fewer.
            for weight in group["params"]:
                if weight in weights:
                    if (step := self._count_step(weight)) not in by_step:
                        by_step[step] = Update(self._rule(group, step), [])
                    rule, members = by_step[step]
                    members.append([weight, *self._state_for(rule, group, weight)])
            updates += by_step.values()
        return updates

    @staticmethod
    def apply(
        updates: Sequence[Update],
        gradients: Mapping[Tensor, Tensor | Product],
        deferred: Mapping[Tensor, Table],
    ) -> None:
        for rule, members in updates:
            dense: dict[torch.device, list[list[Tensor]]] = {}
            for weight, *state in members:
                grad = gradients[weight]
                if isinstance(grad, Tensor) and not grad.is_sparse:
                    dense.setdefault(weight.device, []).append(_as_real([weight, grad, *state]))
                else:
                    (deferred.get(weight) or Table(weight)).update(rule, grad, state)
            for together in dense.values():  # A list takes one GPU launch.
                weights, grads, *states = map(list, zip(*together, strict=True))
                backend_for(weights[0]).update_dense(rule, weights, grads, states)

    def plan_step(self, plans: dict[Tensor, Plan]) -> None:
        """Count a step for these weights, and add its rule to their plans, for others to apply."""
        for group in self.param_groups:
            for weight in group["params"]:
                rules, tensors = plans[weight]
                rules.append(self._rule(group, self._count_step(weight)))
                if len(tensors) <= len(rules[-1].state):  # A schedule may switch momentum on.
                    tensors[1:] = self._state_for(rules[-1], group, weight)

    def _count_step(self, weight: Tensor) -> int:
        state = self.state[weight]
        state["step"] = int(state.get("step", 0)) + 1
        return state["step"]

    def _state_for(self, rule: Rule, group: dict[str, Any], weight: Tensor) -> list[Tensor]:
        state = self.state[weight]
        for name in rule.state:
            if name not in state:
                state[name] = new_state(weight, group.get("initial_accumulator_value", 0.0))
        return [state[name] for name in rule.state]


def _as_real(tensors: list[Tensor]) -> list[Tensor]:
    """View a complex weight and its state as pairs of real numbers, as torch's optimizers do."""
    if not tensors[0].is_complex():
        return tensors
    return [torch.view_as_real(tensor.resolve_conj()) for tensor in tensors]


def has_own_step(optimizer: torch.optim.Optimizer) -> bool:
    """Return whether the optimizer has a `step` other than `LazyOptimizer`'s."""
    step = inspect.unwrap(optimizer.step)  # torch wraps it for its profiler and its schedulers.
    return getattr(step, "__func__", step) is not inspect.unwrap(LazyOptimizer.step)


class SGD(LazyOptimizer):
    """SGD with optional momentum. It is lazy: a sparse gradient updates only the rows it holds."""

    def __init__(
        self, params: ParamsT, lr: float = 0.1, momentum: float = 0.0, weight_decay: float = 0.0
    ) -> None:
        super().__init__(params, lr=lr, momentum=momentum, weight_decay=weight_decay)

    def _rule(self, group: dict[str, Any], step: int) -> Rule:
        if group["momentum"]:
            return MomentumRule(group["lr"], group["weight_decay"], beta=group["momentum"])
        return PlainRule(group["lr"], group["weight_decay"])


class Adagrad(LazyOptimizer):
    """Adagrad. It is lazy: a sparse gradient updates only the rows that it holds."""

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


class Adam(LazyOptimizer):
    """Adam. It is lazy: a sparse gradient updates only the rows that it holds.

    As in `SparseAdam`, bias correction counts the parameter's steps, and not each row's.
    """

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
