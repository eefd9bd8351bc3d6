"""Where a batch runs. To add a strategy, list it in `STRATEGIES`."""

from trainer.errors import ConfigError
from trainer.parallel.strategies.base import Strategy
from trainer.parallel.strategies.data_parallel import DataParallelStrategy
from trainer.parallel.strategies.distributed import DistributedStrategy

__all__ = ["STRATEGIES", "Strategy", "strategy_named"]

STRATEGIES: dict[str, type[Strategy]] = {"dp": DataParallelStrategy, "ddp": DistributedStrategy}


def strategy_named(name: str) -> type[Strategy]:
    if name not in list(STRATEGIES):
        raise ConfigError(f"strategy is {name!r}; give {' or '.join(STRATEGIES)}")
    return STRATEGIES[name]
