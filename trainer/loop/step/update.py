"""One update of the weights, in whichever way the optimizer has to be called."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from trainer.batches import Shard
from trainer.errors import ConfigError
from trainer.loop.feed import Feed
from trainer.loop.settings import Settings
from trainer.loop.step.compiled import CompiledSteps
from trainer.loop.step.freezing import Freezing
from trainer.loop.step.fusion import fusable_tables
from trainer.loop.step.gradients import Gradients
from trainer.loop.step.optimization import Optimization
from trainer.loop.tally import Tally
from trainer.parallel.module import at_least_one
from trainer.tables import Table

Batches = Sequence[list[Shard]]
Totals = tuple[Tensor, Any]  # The summed loss, on the device, and its count.


class Steps(NamedTuple):
    """What one call of `Stepper.advance` did."""

    taken: int
    has_ended_epoch: bool
    last: tuple[float, Tensor, Any] | None  # The last step's rate, summed loss and count.


class Stepper:
    def __init__(self, train: Feed, settings: Settings, optimization: Optimization) -> None:
        strategy = train.strategy
        self.train, self.strategy, self.optimization = train, strategy, optimization
        self.accumulate = settings.accumulate
        self.compiled = CompiledSteps(train, settings, optimization)
        self.optimizer: Any = optimization.optimizer
        self.gradients = Gradients(strategy, settings, self.optimizer)
        self.freezing = Freezing(strategy, optimization)
        if optimization.needs_closure and self.gradients.scaler:
            raise ConfigError(f"{type(self.optimizer).__name__} cannot use trainer.precision=fp16")
        self._tables: dict[Tensor, Table] | None = None

    def advance(self, tally: Tally, most: Callable[[], int]) -> Steps:
        """Take one step, or up to `most()` compiled ones; none if the epoch has no more."""
        if self.train.is_by_rows and self.freezing.update():  # It decides what is possible.
            self._tables = None
        if self.compiled.are_possible():
            wanted = min(most(), self.compiled.steps_per_call)
            rows = self.train.take_rows(wanted)
            last = self.compiled.run(rows, tally) if rows else None
            return Steps(len(rows), len(rows) < wanted, last)
        lr, batches = self.optimization.lr, self.train.take(self.accumulate)
        last = (lr, *self._step(batches, tally)) if batches else None
        return Steps(1 if batches else 0, len(batches) < self.accumulate, last)

    def _step(self, batches: Batches, tally: Tally) -> Totals:
        has_new_parameters = self.freezing.update()
        if has_new_parameters or self._tables is None:
            self._tables = self._fusable_tables()

        if self.optimization.needs_closure:
            totals = self._step_with_closure(batches, tally)
        elif self._tables and not self.optimizer.has_step_hooks():  # They may read `.grad`.
            totals = self._step_fused(batches, tally, self._tables)
        else:
            totals = self._step_plainly(batches, tally)
        self.optimization.count_step()
        return totals

    def _fusable_tables(self) -> dict[Tensor, Table]:
        if self.gradients.must_be_written_out:
            return {}
        return fusable_tables(self.strategy, self.optimizer)

    def _step_plainly(self, batches: Batches, tally: Tally) -> Totals:
        totals = self.gradients.compute(batches, tally)
        if scaler := self.gradients.scaler:
            scaler.step(self.optimizer)
            scaler.update()
        else:
            self.optimizer.step()
        return totals

    def _step_fused(self, batches: Batches, tally: Tally, tables: dict[Tensor, Table]) -> Totals:
        totals = self.gradients.compute(batches, tally, tables.values())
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
            loss_sum, count = self.gradients.compute(batches, None if seen else tally)
            seen.append((loss_sum, count))
            return loss_sum / at_least_one(count)

        self.optimizer.step(closure)
        return seen[0]  # The loss before the step, as with any other optimizer.
