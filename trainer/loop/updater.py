"""One optimizer step: gradients over a window of batches, then scaling, clipping and the update."""

import copy
import fnmatch
import inspect
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau

from trainer.errors import CheckpointError, ConfigError
from trainer.loop.settings import Settings
from trainer.loop.tally import Tally
from trainer.optim.gradients import LayoutAdapter, clip_grad_norm_, scale_grads_
from trainer.optim.lazy import SGD, Adagrad, Adam
from trainer.parallel.strategies import OneDevice, Work, at_least_one
from trainer.sparse import SparseLinear
from trainer.sparse.product import defer_gradients

Groups = Sequence[Mapping[str, Any]]


def group_parameters(work: Work, groups: Groups) -> list[Any]:
    """The trainable parameters; in groups, if any has a `match` for their names. The first wins."""
    named = dict(work.model.named_parameters()) | dict(work.task.named_parameters(prefix="task"))
    rest = {name: parameter for name, parameter in named.items() if parameter.requires_grad}
    if not rest:
        raise ConfigError("the model has no parameter that requires a gradient")
    if not groups:
        return list(rest.values())
    chosen = []
    for group in groups:
        options = dict(group)
        if not (names := fnmatch.filter(rest, str(pattern := options.pop("match", None)))):
            raise ConfigError(
                f"param_groups: match={pattern!r} fits no parameter; those left are {list(rest)}"
            )
        chosen.append({"params": [rest.pop(name) for name in names], **options})
    return [{"params": list(rest.values())}, *chosen] if rest else chosen


class Updater:
    def __init__(
        self,
        strategy: OneDevice,
        settings: Settings,
        optimizer: torch.optim.Optimizer,
        scheduler: Any,
    ) -> None:
        self.strategy, self.clip_norm = strategy, settings.clip_norm
        self.optimizer, self.scheduler = optimizer, scheduler
        self.parameters = [p for group in optimizer.param_groups for p in group["params"]]
        self.follows_metric = isinstance(scheduler, ReduceLROnPlateau)
        self.adapt_layouts = LayoutAdapter(optimizer)
        self.scaler = None
        if settings.precision == "fp16":
            self.scaler = torch.amp.GradScaler(strategy.device.type)
            self.scaler.scale(torch.zeros((), device=strategy.device))  # For a rank with no rows.
        closure = inspect.signature(optimizer.step).parameters.get("closure")
        self.needs_closure = closure is not None and closure.default is closure.empty
        if self.needs_closure and self.scaler:
            raise ConfigError(f"{type(optimizer).__name__} cannot use trainer.precision=fp16")
        is_direct = settings.accumulate == 1 and not (self.clip_norm or self.scaler)
        self.fused = self._fusable() if is_direct and not strategy.exchanges_gradients else []
        self.initial = copy.deepcopy(self._options())

    def _fusable(self) -> list[Tensor]:
        """Tables whose gradient nothing looks at between backward and the update."""
        optimizer = self.optimizer
        # torch has no public way to ask whether an optimizer or a tensor has hooks.
        if type(optimizer) not in (SGD, Adagrad, Adam) or optimizer._optimizer_step_pre_hooks:
            return []
        layers = [part for part in self.strategy.work.modules() if isinstance(part, SparseLinear)]
        tables = {layer.weight for layer in layers} & set(self.parameters)
        return [t for t in tables if not (t._backward_hooks or t._post_accumulate_grad_hooks)]

    def step(self, batches: list[Any], tally: Tally) -> tuple[Tensor, Any]:
        """Update the weights. Returns the summed loss, on the device, and its count."""
        if self.needs_closure:
            seen: list[tuple[Tensor, Any]] = []

            def closure() -> Any:
                seen.append(self._gradients(batches, None if seen else tally))
                return seen[-1][0] / at_least_one(seen[-1][1])

            self.optimizer.step(closure)
            totals = seen[0]  # The loss before the step, as with any other optimizer.
        elif self.fused:
            with defer_gradients(self.fused) as deferred:
                totals = self._gradients(batches, tally)
            self.optimizer.step(deferred=deferred)  # type: ignore[call-overload]
        else:
            totals = self._gradients(batches, tally)
            if self.scaler:
                self.scaler.step(self.optimizer)
                self.scaler.update()
            else:
                self.optimizer.step()
        if self.scheduler is not None and not self.follows_metric:
            self.scheduler.step()
        return totals

    def _gradients(self, batches: list[Any], tally: Tally | None) -> tuple[Tensor, Any]:
        """Leave the gradient of the mean loss, over all batches and ranks, in `.grad`."""
        for parameter in self.parameters:
            parameter.grad = None
        # The full count is not known yet, so the first batch's stands in and is corrected below.
        divisor: Any = None
        loss_sum: Any = 0
        count: Any = 0
        for batch in batches:
            if (output := self.strategy.step(batch)) is None:
                continue
            own = output.loss_sum.detach()
            if divisor is None:
                divisor, loss_sum, count = at_least_one(output.count), own, output.count
            else:
                loss_sum, count = loss_sum + own, count + output.count
            self._backward(output.loss_sum, divisor)
            if tally:
                tally.add(own, output.count, output.scalars)
        if len(batches) > 1 or self.strategy.ranks > 1:
            loss_sum, count = self.strategy.total(loss_sum, count)
            if divisor is not None:
                scale_grads_(self.parameters, divisor / at_least_one(count))
            self.strategy.sum_gradients(self.parameters)
        if self.scaler:
            # The scaler works in place, so each sparse gradient first gets values of its own.
            scale_grads_([p for p in self.parameters if p.grad is not None and p.grad.is_sparse], 1)
            self.scaler.unscale_(self.optimizer)
        if self.clip_norm:
            clip_grad_norm_(self.parameters, self.clip_norm)
        self.adapt_layouts()
        return loss_sum, count

    def _backward(self, loss_sum: Tensor, divisor: Any) -> None:
        if self.scaler:
            loss_sum = self.scaler.scale(loss_sum)
        # Starting from 1 / divisor, and not dividing, spares a small model a tenth of its step.
        if isinstance(divisor, Tensor):
            loss_sum.backward(torch.ones_like(loss_sum) / divisor)
        else:
            loss_sum.backward(torch.full_like(loss_sum, 1 / divisor))

    def follow(self, score: float, direction: str) -> None:
        """Tell a plateau scheduler the monitored score, which is signed so that lower is better."""
        if self.scheduler.mode != direction:  # trainer.direction decides, so the two cannot differ.
            self.scheduler.mode = direction
            self.scheduler.best = math.inf if direction == "min" else -math.inf
        self.scheduler.step(score if direction == "min" else -score)

    def _options(self) -> dict[str, Any]:
        groups = self.optimizer.param_groups
        return {
            "kinds": [type(self.optimizer).__name__, type(self.scheduler).__name__],
            "sizes": [len(group["params"]) for group in groups],
            "groups": [{k: v for k, v in group.items() if k != "params"} for group in groups],
            "scheduler": {} if self.scheduler is None else self.scheduler.state_dict(),
        }

    def state_dict(self) -> dict[str, Any]:
        return {
            "optimizer": self.optimizer.state_dict(),
            "scheduler": self._options()["scheduler"],
            "scaler": self.scaler.state_dict() if self.scaler else None,
            "initial_options": self.initial,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Options that this run was given differently from the saved run win over the saved."""
        old, new = state["initial_options"], self.initial
        for name, what in (("kinds", "optimizer and scheduler"), ("sizes", "parameter groups")):
            if old[name] != new[name]:
                raise CheckpointError(
                    f"the run's {what} were {old[name]} but are now {new[name]}. Resume with the "
                    "same, or start a new run from these weights with checkpoint=."
                )
        self.optimizer.load_state_dict(state["optimizer"])
        is_rescheduled = self.scheduler is not None and not self.follows_metric and old != new
        groups = zip(self.optimizer.param_groups, old["groups"], new["groups"], strict=True)
        for group, before, now in groups:
            reached = group["lr"]
            group.update(now if is_rescheduled else _changed(before, now))
            if self.follows_metric and before["lr"] not in (now["lr"], 0):
                group["lr"] = reached / before["lr"] * now["lr"]  # The cuts so far still count.
        if is_rescheduled:  # The new schedule is run forward to where the old one was.
            with warnings.catch_warnings(action="ignore"):  # Of stepping before the optimizer.
                for _ in range(state["step"]):
                    self.scheduler.step()
        elif self.scheduler is not None:
            changes = _changed(old["scheduler"], new["scheduler"])
            self.scheduler.load_state_dict(state["scheduler"] | changes)
        if self.scaler and state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])


def _changed(before: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in now.items() if before.get(name) != value}
