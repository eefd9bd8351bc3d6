"""Taking steps: each optimizer's update in turn, or many compiled ones at a time."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from trainer import events
from trainer.loop.callbacks import Callbacks
from trainer.loop.feed import Feed
from trainer.loop.progress import Progress
from trainer.loop.settings import Settings
from trainer.loop.shard_checks import require_additive_loss
from trainer.loop.step.compiled import CompiledSteps
from trainer.loop.step.freezing import Freezing
from trainer.loop.step.mean_weight import MeanWeight
from trainer.loop.step.optimizers import Optimizers
from trainer.loop.step.update import Batches, Totals, Update
from trainer.loop.tally import Tally
from trainer.sparse import SparseLoader


class Steps(NamedTuple):
    """What one call of `Stepper.advance` did."""

    taken: int
    has_ended_epoch: bool
    last: tuple[float, Tensor, Any] | None  # The last step's rate, summed loss and count.


class Stepper:
    def __init__(
        self,
        train: Feed,
        settings: Settings,
        optimizers: Optimizers,
        callbacks: Callbacks,
        progress: Progress,
    ) -> None:
        self.train, self.optimizers = train, optimizers
        self.callbacks, self.progress = callbacks, progress
        self.accumulate = settings.accumulate
        self.compiled = CompiledSteps(
            train, settings, optimizers.first, self._needs_general_steps()
        )
        self.freezing = Freezing(train.strategy, optimizers)
        show = self._show_gradients if callbacks.gradient_reader else None
        weights = train.loader.dataset.weights if isinstance(train.loader, SparseLoader) else None
        known = None if weights is None else float(weights.mean())
        self.updates = [
            Update(
                turn, optimizers, train.strategy, settings, show, MeanWeight(train.strategy, known)
            )
            for turn in optimizers.by_turn
        ]
        self._must_check_shards = settings.check_shards

    def _needs_general_steps(self) -> str | None:
        if reader := self.callbacks.gradient_reader:
            return f"{reader} has an on_gradients"
        return "optimizers is set" if self.optimizers.by_name else None

    def advance(self, tally: Tally, most: Callable[[], int]) -> Steps:
        """Take one step, or up to `most()` compiled ones; none if the epoch has no more."""
        if self.train.is_by_rows:  # What is frozen decides what is possible.
            self._follow_freezing()
        if self.compiled.are_possible():
            wanted = min(most(), self.compiled.steps_per_call)
            rows = self.train.take_rows(wanted)
            last = self.compiled.run(rows, tally) if rows else None
            return Steps(len(rows), len(rows) < wanted, last)
        lr, batches = self.optimizers.first.lr, self.train.take(self.accumulate)
        last = (lr, *self._step(batches, tally)) if batches else None
        return Steps(1 if batches else 0, len(batches) < self.accumulate, last)

    def _follow_freezing(self) -> None:
        if self.freezing.is_due and self.freezing.update():
            for update in self.updates:
                update.tables = None

    def _step(self, batches: Batches, tally: Tally) -> Totals:
        self._follow_freezing()
        if self._must_check_shards:
            self._check_shards(batches)
        totals: Any = None
        for update in self.updates:
            if (self.progress.step + 1) % update.turn.every == 0:
                own = update.step(batches, tally)
                totals = own if totals is None else (totals[0] + own[0], totals[1] + own[1])
        if self.optimizers.average.decay:
            self.optimizers.average.after_step()
        return totals

    def _check_shards(self, batches: Batches) -> None:
        self._must_check_shards = False
        for update in self.updates:
            with self.optimizers.taking(update.turn):
                require_additive_loss(batches[0], self.train.strategy, self.train.collation())

    def _show_gradients(self, optimizer: Optimizer) -> None:
        event = events.Gradients(self.progress.step + 1, self.progress.epoch)
        self.callbacks.show_gradients(event, optimizer)

    def parts(self) -> dict[str, Any]:
        """For a snapshot. What is unfrozen has to join its optimizer before that is loaded."""
        of_updates: dict[str, Any] = {}
        for update in self.updates:
            of_updates[update.turn.named("scaler")] = update.gradients
            of_updates[update.turn.named("mean_weight")] = update.gradients.mean_weight
        first = {"freezing": self.freezing, "compiled_steps": self.compiled}
        return first | self.optimizers.parts() | of_updates
