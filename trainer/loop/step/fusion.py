"""Which tables can have their gradient summed and applied in one pass, and never written out."""

import inspect
import logging

from torch import Tensor
from torch.optim import Optimizer

from trainer.optim.base import LazyOptimizer, parameters_of
from trainer.parallel.strategies import Strategy
from trainer.tables import Table, TableLayer
from trainer.tables.sharded import SHARE

log = logging.getLogger("trainer")


def fusable_tables(strategy: Strategy, optimizer: Optimizer) -> dict[Tensor, Table]:
    if not isinstance(optimizer, LazyOptimizer):
        return {}
    layers = [part for part in strategy.module.modules() if isinstance(part, TableLayer)]
    # Not `layer.weight`, which a parametrization would compute.
    weights = {layer._parameters.get("weight") for layer in layers}
    weights |= {part._parameters.get(SHARE) for part in strategy.module.modules()}
    trained = [each for each in parameters_of(optimizer) if each in weights]
    tables = {each: Table(each) for each in trained if not strategy.exchanges(each)}
    if not tables or not has_own_step(optimizer):
        return tables
    if optimizer.reads_gradients or not _takes_deferred(optimizer):
        log.warning(
            f"{type(optimizer).__name__} has its own step, so each table's gradient is written out "
            "for it, which is slower. If it does not read .grad, give the class "
            "reads_gradients = False, and pass step's **kwargs on to super().step."
        )
        return {}
    return tables


def _takes_deferred(optimizer: Optimizer) -> bool:
    parameters = inspect.signature(optimizer.step).parameters.values()
    return any(each.name == "deferred" or each.kind is each.VAR_KEYWORD for each in parameters)


def has_own_step(optimizer: Optimizer) -> bool:
    # torch wraps `step` for its profiler and its schedulers.
    step = inspect.unwrap(optimizer.step)
    return getattr(step, "__func__", step) is not inspect.unwrap(LazyOptimizer.step)
