"""What the lazy optimizers share. A subclass says only which `Rule` a step follows."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from trainer.backends import Rule
from trainer.errors import ConfigError
from trainer.tables import Table


class LazyOptimizer(torch.optim.Optimizer):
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
                raise ConfigError(f"optimizer.{name} is {value!r}; it must lie in [0, {limit})")
        super().__init__(params, defaults)

    def _rule(self, group: dict[str, Any], step: int) -> Rule:
        """The arithmetic for a parameter of `group`, whose steps are counted from 1."""
        raise NotImplementedError

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        for group in self.param_groups:
            names = self._rule(group, 1).state
            for weight in group["params"]:
                state = self.state.get(weight, {})
                for name in state.keys() & names:
                    state[name] = Table(weight).new_state(state[name])

    def step(
        self,
        closure: Callable[[], Any] | None = None,
        deferred: Mapping[Tensor, Table] | None = None,
    ) -> Any:
        """`deferred` holds, by weight, the tables that kept their gradients out of `.grad`."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            for group in self.param_groups:
                self._step_group(group, deferred or {})
        return loss

    def _step_group(self, group: dict[str, Any], deferred: Mapping[Tensor, Table]) -> None:
        dense: dict[Rule, list[list[Tensor]]] = {}
        for weight in group["params"]:
            table = deferred.get(weight) or Table(weight)
            grad = table.take_gradient()
            if grad is None:
                continue
            rule, state = self._advance(group, table)
            if isinstance(grad, Tensor) and not grad.is_sparse:
                dense.setdefault(rule, []).append(_as_real([weight, grad, *state]))
            else:
                table.update(rule, grad, state)
        for rule, members in dense.items():  # Together, as a whole list takes one GPU launch.
            weights, grads, *states = map(list, zip(*members, strict=True))
            rule.apply(weights, grads, states)

    def _advance(self, group: dict[str, Any], table: Table) -> tuple[Rule, list[Tensor]]:
        """Count a step of this weight. Returns its rule, and the state that the rule keeps."""
        state = self.state[table.weight]
        state["step"] = state.get("step", 0) + 1
        rule = self._rule(group, int(state["step"]))
        for name in rule.state:
            if name not in state:
                state[name] = table.new_state(group.get("initial_accumulator_value", 0.0))
        return rule, [state[name] for name in rule.state]


def _as_real(tensors: list[Tensor]) -> list[Tensor]:
    """As torch's optimizers do, take each part of a complex weight for a weight."""
    if not tensors[0].is_complex():
        return tensors
    return [torch.view_as_real(tensor.resolve_conj()) for tensor in tensors]
