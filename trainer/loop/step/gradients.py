"""The gradient of the mean loss over a window of batches and over all ranks, ready to apply."""

import contextlib
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from trainer.batches import Shard
from trainer.errors import ConfigError
from trainer.loop.settings import Settings
from trainer.loop.step.mean_weight import MeanWeight
from trainer.loop.step.turns import Turn
from trainer.loop.tally import Tally
from trainer.optim.base import parameters_of
from trainer.optim.gradients import LayoutAdapter, clip_with_norm_, grad_norm, scale_grads_
from trainer.parallel.module import at_least_one
from trainer.parallel.strategies import Strategy
from trainer.tables import Table
from trainer.tasks import StepOutput

_CLEARED = (
    "the task's step clears gradients, so trainer.accumulate would lose the earlier batches'. "
    "Use torch.autograd.grad in place of backward and zero_grad."
)


class Gradients:
    def __init__(
        self,
        strategy: Strategy,
        settings: Settings,
        optimizer: torch.optim.Optimizer,
        turn: Turn,
        show: Callable[[torch.optim.Optimizer], None] | None,
        mean_weight: MeanWeight,
    ) -> None:
        self.turn, self.show, self.mean_weight = turn, show, mean_weight
        self.strategy, self.optimizer, self.clip_norm = strategy, optimizer, settings.clip_norm
        self.adapt_layouts = LayoutAdapter(optimizer)
        self.scaler = None
        if settings.precision == "fp16":
            self.scaler = torch.amp.GradScaler(strategy.device.type)
            self.scaler.scale(torch.zeros((), device=strategy.device))  # For a rank with no rows.
        is_rescaled = self.clip_norm is not None or self.scaler is not None
        self.must_be_written_out = settings.accumulate > 1 or is_rescaled or show is not None
        self.divisor: Any = 1  # What the latest step's summed loss was divided by.

    def compute(
        self, batches: Sequence[list[Shard]], tally: Tally | None, fused: Collection[Table] = ()
    ) -> tuple[Tensor, Any]:
        """Leave it in `.grad`, or pending in a `fused` table. Returns the loss's sum and count."""
        strategy, parameters = self.strategy, parameters_of(self.optimizer)
        for parameter in parameters:
            parameter.grad = None

        # The full count is not known yet, so the first batch's stands in and is corrected below.
        divisor: Any = None
        loss_sum: Any = 0
        count: Any = 0
        rows: int | None = None  # If they have weights.
        is_new = tally is not None
        for number, shards in enumerate(batches, start=1):
            output = strategy.step(shards) if divisor is None else self._step_again(shards)
            own = (0, 0) if output is None else (output.loss_sum.detach(), output.count)
            if output is not None and output.unweighted_count is not None:
                rows = (rows or 0) + output.unweighted_count
            if divisor is None:
                loss_sum, count = own
                totals = strategy.all_reduce_loss(loss_sum, count)
                if len(batches) == 1:
                    divisor = self.mean_weight.divisor(totals[1], rows, is_new)
                else:
                    divisor = at_least_one(totals[1])
            else:
                loss_sum, count = loss_sum + own[0], count + own[1]
            self._backward(output, divisor, parameters, number == len(batches), fused)
            if output is not None and tally is not None:
                tally.add(own[0], output.count, output.scalars)
                if self.turn.name:
                    tally.add_sum(self.turn.named("loss"), own[0], output.count)

        if len(batches) > 1:
            totals = strategy.all_reduce_loss(loss_sum, count)
            provisional, divisor = divisor, self.mean_weight.divisor(totals[1], rows, is_new)
            scale_grads_(parameters, provisional / divisor)
        self.divisor = divisor
        return totals

    def prepare(self, tally: Tally | None) -> None:
        """Make it ready for the optimizer."""
        if self.scaler:
            self._unscale(self.scaler, parameters_of(self.optimizer))
        if self.show:
            self.show(self.optimizer)
        if self.clip_norm:
            self._clip(self.clip_norm, tally)
        self.adapt_layouts()

    def _clip(self, limit: float, tally: Tally | None) -> None:
        parameters = parameters_of(self.optimizer)
        norm = self._norm(parameters)
        clip_with_norm_(parameters, limit, norm)
        if tally is None:
            return
        count: Any = 1
        if self.scaler:  # A step that overflows is skipped.
            norm, count = norm.nan_to_num(0, 0), norm.isfinite()
        tally.add_sum(self.turn.named("grad_norm"), norm.to(self.strategy.device), count)

    def _unscale(self, scaler: Any, parameters: Sequence[Tensor]) -> None:
        _unshare_sparse_values(parameters)
        scaler.unscale_(self.optimizer)
        if self.strategy.splits:  # An overflow in one rank's share has to stop the step on all.
            for has_overflowed in scaler._found_inf_per_device(self.optimizer).values():
                self.strategy.all_reduce_sum(has_overflowed)

    def _norm(self, parameters: Sequence[Tensor]) -> Tensor:
        splits = self.strategy.splits
        norm = grad_norm(each for each in parameters if each not in splits)
        if not splits:
            return norm
        squares = torch.zeros((), device=self.strategy.device)
        squares += grad_norm(each for each in parameters if each in splits).square()
        self.strategy.all_reduce_sum(squares)
        return (squares + norm.square()).sqrt()

    def _step_again(self, shards: list[Shard]) -> StepOutput | None:
        """With the gradients of earlier batches in `.grad`, where they have to stay."""
        summed = [each for each in parameters_of(self.optimizer) if each.grad is not None]
        output = self.strategy.step(shards)
        if any(each.grad is None for each in summed):
            raise ConfigError(_CLEARED)
        return output

    def _backward(
        self,
        output: StepOutput | None,
        divisor: Any,
        parameters: Sequence[Tensor],
        is_last: bool,
        fused: Collection[Table],
    ) -> None:
        loss_sum = None if output is None else output.loss_sum
        if self.scaler and loss_sum is not None:
            loss_sum = self.scaler.scale(loss_sum)
        if not fused:
            self.strategy.backward(loss_sum, divisor, parameters, is_last)
            return
        # Tables defer only now: a backward pass of the task's own must find them as usual.
        with contextlib.ExitStack() as stack:
            for table in fused:
                stack.enter_context(table.deferring())
            self.strategy.backward(loss_sum, divisor, parameters, is_last)

    def state_dict(self) -> dict[str, Any] | None:
        """The loss scaler's."""
        return self.scaler.state_dict() if self.scaler else None

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        if self.scaler and state:
            self.scaler.load_state_dict(state)


def _unshare_sparse_values(parameters: Sequence[Tensor]) -> None:
    """The scaler works in place, and two sparse gradients may hold the same tensor of values."""
    sparse = [each for each in parameters if each.grad is not None and each.grad.is_sparse]
    scale_grads_(sparse, 1)  # It copies.
