"""One update of the weights, in whichever way the optimizer has to be called."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from trainer.batches import Shard
from trainer.errors import ConfigError
from trainer.loop.settings import Settings
from trainer.loop.step.fusion import fusable_tables
from trainer.loop.step.gradients import Gradients
from trainer.loop.step.mean_weight import MeanWeight
from trainer.loop.step.optimizers import Optimizers
from trainer.loop.step.turns import Turn
from trainer.loop.tally import Tally
from trainer.parallel.strategies import Strategy
from trainer.tables import Table

Batches = Sequence[list[Shard]]
Totals = tuple[Tensor, Any]  # The summed loss, on the device, and its count.


class Update:
    """One optimizer's. `show` is called with it once its gradients are complete."""

    def __init__(
        self,
        turn: Turn,
        optimizers: Optimizers,
        strategy: Strategy,
        settings: Settings,
        show: Callable[[Any], None] | None,
        mean_weight: MeanWeight,
    ) -> None:
        self.turn, self.strategy = turn, strategy
        self.optimizers, self.average = optimizers, optimizers.average
        self.optimization = optimizers.by_turn[turn]
        self.optimizer: Any = self.optimization.optimizer
        self.gradients = Gradients(strategy, settings, self.optimizer, turn, show, mean_weight)
        if self.optimization.needs_closure and self.gradients.scaler:
            raise ConfigError(f"{type(self.optimizer).__name__} cannot use trainer.precision=fp16")
        self.tables: dict[Tensor, Table] | None = None  # To fuse. None has them looked for again.

    def step(self, batches: Batches, tally: Tally) -> Totals:
        if self.tables is None:
            self.tables = self._fusable_tables()
        if self.optimization.needs_closure:
            totals = self._step_with_closure(batches, tally)
        elif self.tables and not self.optimizer.has_step_hooks():  # They may read `.grad`.
            totals = self._step_fused(batches, tally, self.tables)
        else:
            totals = self._step_plainly(batches, tally)
        self.optimization.count_step()
        return totals

    def _compute(self, batches: Batches, tally: Tally | None, fused: dict[Tensor, Table]) -> Totals:
        if self.turn.name:
            with self.optimizers.taking(self.turn):
                totals = self.gradients.compute(batches, tally, fused.values())
        else:
            totals = self.gradients.compute(batches, tally, fused.values())
        self.gradients.prepare(tally)
        if self.average.decay:
            self.average.before_update(self.optimizer, fused)
        return totals

    def _fusable_tables(self) -> dict[Tensor, Table]:
        if self.gradients.must_be_written_out:
            return {}
        return fusable_tables(self.strategy, self.optimizer)

    def _step_plainly(self, batches: Batches, tally: Tally) -> Totals:
        totals = self._compute(batches, tally, {})
        if scaler := self.gradients.scaler:
            scaler.step(self.optimizer)
            scaler.update()
        else:
            self.optimizer.step()
        return totals

    def _step_fused(self, batches: Batches, tally: Tally, tables: dict[Tensor, Table]) -> Totals:
        totals = self._compute(batches, tally, tables)
        self.optimizer.step(deferred=tables)
        if any(table.pending for table in tables.values()):
            raise ConfigError(
                f"{type(self.optimizer).__name__}.step left a table without its update. With "
                "reads_gradients = False it must always pass deferred= on to super().step."
            )
        return totals

    def _step_with_closure(self, batches: Batches, tally: Tally) -> Totals:
        seen: list[Totals] = []

        def closure() -> Tensor:
            loss_sum, count = self._compute(batches, None if seen else tally, {})
            seen.append((loss_sum, count))
            return loss_sum / self.gradients.divisor

        if self.average.decay:  # It may move the weights before it calls the closure.
            self.average.before_update(self.optimizer, None)
        self.optimizer.step(closure)
        return seen[0]  # The loss before the step, as with any other optimizer.
