"""Changes to the model that the loop cannot follow, looked for whenever it evaluates or saves."""

import math

import torch
from torch import nn

from trainer.errors import TrainingError
from trainer.loop.step import Optimizers
from trainer.parallel.strategies import Strategy

_ROUNDING = 1e-4  # Unlike GPUs need not agree to the bit.


class Audit:
    def __init__(self, strategy: Strategy, optimizers: Optimizers) -> None:
        self.strategy, self.optimizers = strategy, optimizers
        self._parameters = strategy.parameters_by_name()

    def check(self) -> None:
        self._refuse_newcomers()
        if self.strategy.world_size > 1:
            self._require_same_on_ranks()

    def _refuse_newcomers(self) -> None:
        known = {*self._parameters.values(), *self.optimizers.parameters}
        named = self.strategy.parameters_by_name().items()
        names = [name for name, each in named if each.requires_grad and each not in known]
        for of_a_rank in filter(None, self.strategy.all_gather_object(names)):
            raise TrainingError(
                f"{of_a_rank[0]} was put into the model after fit began, so it does not train. Add "
                "it beforehand, frozen if need be, or call fit again."
            )

    def _require_same_on_ranks(self) -> None:
        own = {
            name: _norm(parameter)
            for name, parameter in self._parameters.items()
            if parameter not in self.strategy.splits
        }
        first, *others = self.strategy.all_gather_object(own)
        for rank, norms in enumerate(others, start=1):
            for name, norm in norms.items():
                if math.isfinite(norm) and not math.isclose(norm, first[name], rel_tol=_ROUNDING):
                    raise TrainingError(
                        f"ranks 0 and {rank} no longer have the same {name}, so this run is not "
                        "what one process would train. A callback that changes weights or rates "
                        "needs every_rank = True, and has to change them alike on all ranks."
                    )


def _norm(parameter: nn.Parameter) -> float:
    is_dense = parameter.layout == torch.strided
    is_inexact = parameter.is_floating_point() or parameter.is_complex()
    return float(parameter.detach().norm()) if is_dense and is_inexact else 0.0
