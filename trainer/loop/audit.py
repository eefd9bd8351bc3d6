"""Changes to the model that the loop cannot follow, looked for whenever it evaluates or saves."""

import math

import torch
from torch import nn

from trainer.loop.step import Optimizers
from trainer.notices import Notices
from trainer.parallel.strategies import Strategy

_ROUNDING = 1e-4  # Unlike GPUs need not agree to the bit.


class Audit:
    def __init__(self, strategy: Strategy, optimizers: Optimizers) -> None:
        self.strategy, self.optimizers = strategy, optimizers
        self._parameters = strategy.parameters_by_name()
        self._notices = Notices()

    def check(self) -> None:
        self._warn_of_newcomers()
        if self.strategy.world_size > 1:
            self._warn_if_ranks_differ()

    def _warn_of_newcomers(self) -> None:
        known = {*self._parameters.values(), *self.optimizers.parameters}
        for name, parameter in self.strategy.parameters_by_name().items():
            if parameter.requires_grad and parameter not in known:
                self._notices.warn(
                    f"{name} was put into the model after fit began, so it does not train. Add it "
                    "beforehand, frozen if need be, or call fit again.",
                    about="newcomers",
                )

    def _warn_if_ranks_differ(self) -> None:
        own = {
            name: _norm(parameter)
            for name, parameter in self._parameters.items()
            if parameter not in self.strategy.splits
        }
        first, *others = self.strategy.all_gather_object(own)
        for rank, norms in enumerate(others, start=1):
            for name, norm in norms.items():
                if not math.isclose(norm, first[name], rel_tol=_ROUNDING):
                    self._notices.warn(
                        f"Ranks 0 and {rank} no longer have the same {name}, so this run is not "
                        "what one process would train. A callback that changes weights or rates "
                        "needs every_rank = True, and has to change them alike on all ranks.",
                        about="ranks",
                    )


def _norm(parameter: nn.Parameter) -> float:
    is_dense = parameter.layout == torch.strided
    is_inexact = parameter.is_floating_point() or parameter.is_complex()
    return float(parameter.detach().norm()) if is_dense and is_inexact else 0.0
