"""One training step, from its batches to the update of the weights."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from trainer import events
from trainer.batches import Shard
from trainer.errors import ConfigError
from trainer.loop.callbacks import Callbacks
from trainer.loop.compiled_steps import CompiledSteps
from trainer.loop.fetcher import DataFetcher
from trainer.loop.freezing import Freezing
from trainer.loop.graphs import StepGraph
from trainer.loop.mean_weight import MeanWeight
from trainer.loop.meter import Loss, LossMeter
from trainer.loop.micro_batches import MicroBatches, Pass
from trainer.loop.optimizers import ManagedOptimizer, Optimizers
from trainer.loop.progress import Progress
from trainer.loop.rollback import Rollback
from trainer.loop.settings import Settings
from trainer.optim.gradients import clip_with_norm_, scale_grads_, sum_repeated_rows_
from trainer.parallel.module import at_least_one
from trainer.parallel.shard_check import require_additive_loss
from trainer.placement.shortage import Shortage
from trainer.sparse import SparseLoader
from trainer.tables import Deferring, Table
from trainer.tasks import StepOutput

Batches = Sequence[list[Shard]]  # Each batch has a shard for each of this process's devices.
_ALLOW_FUSING = {"precision", "compile", "ema_decay", "micro_batch"}


class StepsTaken(NamedTuple):
    """What one call of `TrainStep.advance` did."""

    steps: int
    has_ended_epoch: bool
    last: tuple[float, Tensor, Any] | None  # The last step's rate, summed loss and count.


class TrainStep:
    """Takes a run's steps. `_step` and `_compute_gradients` are all that happens in one.

    Only a linear model's steps on the CPU may go another way, if no setting or callback changes
    them: `CompiledSteps` then takes many at once. On a GPU, a `StepGraph` may replay what
    `_forward_and_backward` and the update have launched before.
    """

    def __init__(
        self,
        train: DataFetcher,
        settings: Settings,
        optimizers: Optimizers,
        callbacks: Callbacks,
        progress: Progress,
        rollback: Rollback,
    ) -> None:
        self.train, self.strategy, self.settings = train, train.strategy, settings
        self.optimizers, self.average = optimizers, optimizers.average
        self.callbacks, self.progress = callbacks, progress
        self.compiled = CompiledSteps(train, settings, optimizers, callbacks)
        self.freezing = Freezing(self.strategy, optimizers)
        weights = train.loader.dataset.weights if isinstance(train.loader, SparseLoader) else None
        known = None if weights is None else float(weights.mean())
        self._mean_weights = {managed: MeanWeight(self.strategy, known) for managed in optimizers}
        self._must_check_shards = settings.check_shards
        self.micro_batches, self.rollback = MicroBatches(train, settings), rollback
        # A fused table's gradient is never written out, so nothing may want to read it.
        self._may_fuse = (
            set(settings.changes_to_the_step()) <= _ALLOW_FUSING
            and settings.precision != "fp16"
            and not callbacks.gradient_reader
        )
        self.graph = StepGraph.if_possible(settings, self.strategy, optimizers)

    def advance(self, meter: LossMeter, most: Callable[[], int]) -> StepsTaken:
        """Take one step, or up to `most()` compiled ones. At an epoch's end it may take none."""
        if self.train.is_by_rows:  # What is frozen decides whether steps can be compiled.
            self.freezing.update()
        if self.compiled.are_possible():
            wanted = min(most(), self.compiled.steps_per_call)
            rows = self.train.take_rows(wanted)
            last = self.compiled.run(rows, meter) if rows else None
            return StepsTaken(len(rows), len(rows) < wanted, last)
        self.rollback.mark()
        lr, batches = self.optimizers.first.lr, self.train.take(self.settings.accumulate)
        if not batches:
            return StepsTaken(0, True, None)
        total, items = self._step(batches, meter)
        return StepsTaken(1, len(batches) < self.settings.accumulate, (lr, total, items))

    def _step(self, batches: Batches, meter: LossMeter) -> tuple[Tensor, Any]:
        """Update the weights with each optimizer that is due. Returns the loss's sum and count."""
        self.freezing.update()
        if self._must_check_shards:
            self._check_shards(batches[0])

        losses = []
        for managed in self.optimizers:
            if (self.progress.step + 1) % managed.spec.every:
                continue
            if managed.needs_closure:  # Such an optimizer does not go through `managed.step`.
                losses.append(self._step_with_closure(managed, batches, meter))
            else:
                fused = managed.tables_to_fuse() if self._may_fuse else {}
                losses.append(self._compute_gradients(managed, batches, meter, fused))
                self._before_update(managed)
                if not (self.graph and self._may_fuse and self.graph.replay_update(fused)):
                    managed.step(fused)
            managed.scaler.update()
            managed.step_schedule()
        if self.average.decay:
            self.average.after_step()

        total, items, _ = losses[0]
        for other in losses[1:]:
            total, items = total + other.total, items + other.items
        return total, items

    def _compute_gradients(
        self,
        managed: ManagedOptimizer,
        batches: Batches,
        meter: LossMeter | None,
        fused: dict[Tensor, Table],
    ) -> Loss:
        """Make the gradients: forward, backward, unscale, show them to callbacks, and clip.

        The gradients are left in `.grad`, or pending in a `fused` table. With no `meter`, these
        batches have been seen before, and are not counted again.
        """
        with self.optimizers.only(managed):
            loss = self._in_passes_that_fit(managed, batches, meter, fused.values())
        self.rollback.commit()  # The batches have been counted.
        managed.scaler.unscale_()
        if self.callbacks.gradient_reader:
            event = events.Gradients(self.progress.step + 1, self.progress.epoch)
            self.callbacks.show_gradients(event, managed.optimizer)
        if self.settings.clip_norm:
            norm = managed.grad_norm()
            clip_with_norm_(managed.parameters, self.settings.clip_norm, norm)
            if meter is not None:
                counted = managed.scaler.if_finite(norm.to(self.strategy.device))
                meter.add_sum(managed.spec.named("grad_norm"), *counted)
        return loss

    def _before_update(self, managed: ManagedOptimizer) -> None:
        """Give the optimizer a layout that it takes, and let the average see the old weights."""
        managed.adapt_layouts()
        if self.average.decay:
            self.average.before_update(managed.optimizer)

    def _in_passes_that_fit(
        self,
        managed: ManagedOptimizer,
        batches: Batches,
        meter: LossMeter | None,
        fused: Collection[Table],
    ) -> Loss:
        """Go forward and backward. While memory runs out, halve the micro-batch and start again."""
        micro_batches, mean_weight = self.micro_batches, self._mean_weights[managed]
        counted, weighed = meter and meter.mark(), mean_weight.mark()
        while True:
            for parameter in managed.parameters:
                parameter.grad = None
            passes = [each for shards in batches for each in micro_batches.cut(shards)]
            pieces = len(passes) / len(batches)
            run = self._forward_and_backward
            if self.graph:
                run = functools.partial(self.graph.run, run, mean_weight)
            try:
                with self.strategy.attempt():
                    loss = run(managed, passes, pieces, meter, fused)
            except Shortage as shortage:
                usage = shortage.usage
            else:
                micro_batches.note_success()
                return loss
            managed.forget_gradients()
            mean_weight.go_back_to(weighed)
            if meter is not None:
                meter.go_back_to(counted)
            micro_batches.halve(usage, batches)

    def _forward_and_backward(
        self,
        managed: ManagedOptimizer,
        passes: Sequence[Pass],
        pieces: float,
        meter: LossMeter | None,
        fused: Collection[Table],
    ) -> Loss:
        """Sum the gradient of the mean loss over the passes. The last backward sums over ranks.

        Each of the loader's batches has made `pieces` of them, on average.
        """
        strategy, parameters = self.strategy, managed.parameters
        mean_weight, is_new = self._mean_weights[managed], meter is not None

        own_total: Any = 0
        own_items: Any = 0
        rows: int | None = None  # They are counted apart only if they have weights.
        for number, shards in enumerate(passes):
            output = self._forward_again(shards, parameters) if number else strategy.step(shards)
            if output is not None:  # Otherwise this rank has no rows of the batch.
                loss_sum = output.loss_sum.detach()
                own_total = own_total + loss_sum if number else loss_sum
                own_items = own_items + output.count if number else output.count
                if output.unweighted_count is not None:
                    rows = (rows or 0) + output.unweighted_count
            if number == 0:
                total, items = strategy.all_reduce_loss(own_total, own_items)
                if len(passes) == 1:
                    divisor = mean_weight.divisor(items, rows, is_new)
                else:  # The first pass's count stands in, and is corrected below.
                    divisor = at_least_one(items) * pieces
            scaled = None if output is None else managed.scaler.scale(output.loss_sum)
            is_last = number == len(passes) - 1
            # Tables defer only now, so that a backward pass of the task's own finds them as usual.
            if fused and pieces == 1:  # Otherwise they would keep every piece until the update.
                with Deferring(fused):
                    strategy.backward(scaled, divisor, parameters, is_last)
            else:
                strategy.backward(scaled, divisor, parameters, is_last)
            if output is not None and meter is not None:  # A backward hook may add a scalar.
                meter.add(loss_sum, output.count, output.scalars, managed.spec.name)
            if pieces > 1 and not is_last:
                with strategy.enduring():
                    sum_repeated_rows_(parameters)

        if len(passes) > 1:
            total, items = strategy.all_reduce_loss(own_total, own_items)
            provisional, divisor = divisor, mean_weight.divisor(items, rows, is_new)
            scale_grads_(parameters, provisional / divisor)
        return Loss(total, items, divisor)

    def _forward_again(
        self, shards: Sequence[Shard], parameters: list[Tensor]
    ) -> StepOutput | None:
        """Run the task's step while `.grad` holds the sum of the earlier batches."""
        summed = [each for each in parameters if each.grad is not None]
        output = self.strategy.step(shards)
        if any(each.grad is None for each in summed):
            raise ConfigError(
                "the task's step clears gradients, so trainer.accumulate or micro-batches would "
                "lose the earlier ones. Use torch.autograd.grad in place of backward and zero_grad."
            )
        return output

    def _step_with_closure(
        self, managed: ManagedOptimizer, batches: Batches, meter: LossMeter
    ) -> Loss:
        """An optimizer such as L-BFGS computes the gradients itself, as often as it likes."""
        losses: list[Loss] = []

        def closure() -> Tensor:
            losses.append(self._compute_gradients(managed, batches, None if losses else meter, {}))
            self._before_update(managed)
            return losses[-1].total / losses[-1].divisor

        self.rollback.commit()
        if self.average.decay:  # It may move the weights before it calls the closure.
            self.average.before_update(managed.optimizer, has_gradients=False)
        managed.optimizer.step(closure)
        return losses[0]  # The loss before the step, as with any other optimizer.

    def _check_shards(self, shards: Sequence[Shard]) -> None:
        """Make sure, once, that dividing a batch among the devices does not change its loss."""
        self._must_check_shards = False
        collation, most_rows = self.train.collation(), self.micro_batches.rows
        for managed in self.optimizers:
            with self.optimizers.only(managed):
                require_additive_loss(shards, self.strategy, collation, most_rows)

    def parts(self) -> dict[str, Any]:
        """Return the step's objects that a checkpoint holds, by name, in the order of loading."""
        # What was unfrozen has to join its optimizer before that is loaded.
        parts: dict[str, Any] = {"freezing": self.freezing, "compiled_steps": self.compiled}
        parts["micro_batches"] = self.micro_batches
        means = {each.spec.named("mean_weight"): mean for each, mean in self._mean_weights.items()}
        return parts | self.optimizers.parts() | means
