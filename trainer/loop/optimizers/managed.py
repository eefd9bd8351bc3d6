"""One optimizer with all that belongs to it: its groups, schedule, loss scaler and state."""

import copy
import inspect
import logging
import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from trainer.errors import CheckpointError, ConfigError
from trainer.loop.optimizers import sharded
from trainer.loop.optimizers.averaging import OptimizerMode, has_modes
from trainer.loop.optimizers.spec import Groups, OptimizerSpec, check_options, group_parameters
from trainer.loop.progress import Monitor, Progress
from trainer.loop.settings import Settings
from trainer.optim.gradients import LayoutAdapter, grad_norm, scale_grads_
from trainer.optim.lazy import LazyOptimizer, has_own_step, parameters_of
from trainer.parallel.strategies import Strategy
from trainer.tables import Table

log = logging.getLogger("trainer")
ParamGroups = list[dict[str, Any]]


class ManagedOptimizer:
    """Makes an optimizer from its spec, steps it, lets it grow, and saves and restores it."""

    def __init__(
        self,
        spec: OptimizerSpec,
        parameters: Mapping[str, nn.Parameter],
        tables: Mapping[Tensor, Table],
        groups: Groups,
        strategy: Strategy,
        settings: Settings,
        progress: Progress,
        batches: int | None,
    ) -> None:
        """`parameters` are all that the spec matches, frozen or not. An epoch has `batches`."""
        self.spec, self.strategy, self.splits = spec, strategy, strategy.splits
        self._named, self._tables, self._groups = parameters, tables, groups
        self._total_steps = settings.schedule_length(batches, spec.every)
        self._progress, self._counts_epochs = progress, settings.scheduler_interval == "epoch"
        trainable = {name: each for name, each in parameters.items() if each.requires_grad}
        self.optimizer: Any = spec.optimizer(group_parameters(trainable, groups))
        check_options(self.optimizer, groups)
        if self.splits:
            sharded.check_optimizer(self.optimizer, parameters.values())
        self.mode = OptimizerMode(self.optimizer)
        closure = inspect.signature(self.optimizer.step).parameters.get("closure")
        self.needs_closure = closure is not None and closure.default is closure.empty
        is_scaled = settings.precision == "fp16"
        if self.needs_closure and is_scaled:
            raise ConfigError(f"{type(self.optimizer).__name__} cannot use trainer.precision=fp16")
        self.scaler = LossScaler(self.optimizer, strategy, is_enabled=is_scaled)
        self.adapt_layouts = LayoutAdapter(self.optimizer)
        self._fusable: dict[Tensor, Table] | None = None  # None has them looked for again.
        self.steps = 0
        self._unscheduled = _options(self.optimizer.param_groups)
        self.schedule = Schedule(spec.scheduler, self.optimizer, self._total_steps)
        # What this run was given, to tell at a resume what the user has changed.
        self._initial: dict[str, Any] = {
            "kinds": [type(self.optimizer).__name__, type(self.schedule.scheduler).__name__],
            "sizes": self.group_sizes,
            "groups": _options(self.optimizer.param_groups),
            "scheduler": copy.deepcopy(self.schedule.state_dict()),
        }
        if self._counts_epochs:
            self._initial["counts_epochs"] = True

    @property
    def parameters(self) -> list[Tensor]:
        return parameters_of(self.optimizer)

    @property
    def names(self) -> list[str | None]:
        """The name of each parameter. A factory may have added some that the model lacks."""
        names: dict[Tensor, str] = {each: name for name, each in self._named.items()}
        return [names.get(each) for each in self.parameters]

    @property
    def group_sizes(self) -> list[int]:
        return [len(group["params"]) for group in self.optimizer.param_groups]

    @property
    def lr(self) -> float:
        return self.optimizer.param_groups[0]["lr"]

    # Stepping

    def tables_to_fuse(self) -> dict[Tensor, Table]:
        """Return, by weight, the tables whose gradient can be summed and applied in one pass."""
        if self._fusable is None:
            self._fusable = _fusable_tables(self._tables, self.optimizer)
        return self._fusable if self._fusable and not self.optimizer.has_step_hooks() else {}

    def deferrable_tables(self) -> list[Table]:
        """List the tables whose backward pass can leave a gradient that is not yet written out."""
        tables = map(self._tables.get, self.parameters)
        return [table for table in tables if table and table.can_defer]

    def forget_gradients(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None
        for table in self._tables.values():
            table.pending = []

    def grad_norm(self) -> Tensor:
        """Compute the norm of all its gradients together, with the shares of other ranks."""
        parameters = self.parameters
        norm = grad_norm(each for each in parameters if each not in self.splits)
        if not self.splits:
            return norm
        squares = torch.zeros((), device=self.strategy.device)
        squares += grad_norm(each for each in parameters if each in self.splits).square()
        self.strategy.all_reduce_sum(squares)
        return (squares + norm.square()).sqrt()

    def step(self, fused: dict[Tensor, Table]) -> None:
        """Apply the gradients in `.grad`, and those that are pending in the `fused` tables."""
        if self.scaler.is_enabled:
            self.scaler.step()
        elif fused:
            self.optimizer.step(deferred=fused)
        else:
            self.optimizer.step()
        if fused and any(table.pending for table in fused.values()):
            raise ConfigError(
                f"{type(self.optimizer).__name__}.step left a table without its update. With "
                "reads_gradients = False it must always pass deferred= on to super().step."
            )

    def step_schedule(self) -> None:
        self.steps += 1
        if not self._counts_epochs:
            self.schedule.step()

    def end_epoch(self) -> None:
        if self._counts_epochs:
            self.schedule.run_forward(1)  # A resumed optimizer may not have stepped yet.

    def _catch_schedule_up(self) -> None:
        self.schedule.run_forward(self._progress.epoch if self._counts_epochs else self.steps)

    # Layers that are unfrozen

    def add_parameters(self, names: list[str]) -> list[str]:
        """Give the optimizer new groups for these. Returns the names that its factory left out."""
        if self.needs_closure:
            raise ConfigError(
                f"{names[0]} was unfrozen, but {type(self.optimizer).__name__} cannot take new "
                "parameters; call fit again, which makes a new optimizer"
            )
        wanted = {name: self._named[name] for name in names}
        # Only the factory knows their options, and any state that they start with.
        trial: Any = self.spec.optimizer(group_parameters(wanted, self._groups))
        if has_modes(trial):
            trial.train()
        newcomers, old_count = set(wanted.values()), len(self.optimizer.param_groups)
        for group in trial.param_groups:
            if members := [each for each in group["params"] if each in newcomers]:
                self.optimizer.add_param_group(group | {"params": members})
                self.optimizer.state.update(
                    {p: trial.state[p] for p in members if p in trial.state}
                )
                newcomers.difference_update(members)
        self._schedule_groups_from(old_count)
        self._fusable = None
        return [name for name, parameter in wanted.items() if parameter in newcomers]

    def _schedule_groups_from(self, first: int) -> None:
        """Bring new groups to the rate that they would have had, had they been there all along."""
        old, new = self.optimizer.param_groups[:first], self.optimizer.param_groups[first:]
        self._unscheduled += _options(new)
        self._initial["sizes"] += [len(group["params"]) for group in new]
        if self.schedule.counts_steps:
            self._replay_schedule(old, new)
            return
        self._initial["groups"] += _options(new)
        if self.schedule.follows_metric:
            self._apply_cuts_to(new)

    def _replay_schedule(self, old: ParamGroups, new: ParamGroups) -> None:
        """Make the scheduler anew and run it up to now, as it has an entry for each group."""
        reached = _options(old)
        for group, start in zip(old, self._unscheduled, strict=False):
            group.pop("initial_lr", None)
            group.update(copy.deepcopy(start))
        try:
            self.schedule = Schedule(self.spec.scheduler, self.optimizer, self._total_steps)
        except ValueError as error:
            raise ConfigError(
                f"an unfrozen layer joined the optimizer, and the scheduler refused its new group "
                f"({error}). Give the scheduler one value for all groups, and not a list."
            ) from error
        self._initial["groups"] += _options(new)
        self._catch_schedule_up()
        for group, options in zip(old, reached, strict=True):
            group.update(options)

    def _apply_cuts_to(self, new: ParamGroups) -> None:
        """Lower the rate of new groups by the cuts that a plateau scheduler has made so far."""
        start_lr = self._initial["groups"][0]["lr"]
        floors = self.schedule.scheduler.min_lrs
        for group in new:
            group["lr"] *= self.lr / start_lr if start_lr else 1
            floors.append(floors[0])

    # Saving and restoring

    def state_dict(self) -> dict[str, Any]:
        return {
            "step": self.steps,
            "optimizer": sharded.with_shares(self.optimizer, self.splits),
            "scheduler": self.schedule.state_dict(),
            "initial_options": self._initial,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the state. An option that the user has changed since wins over the saved one."""
        old, new = state["initial_options"], self._initial
        _require_same_parts(old, new)
        self.steps = state["step"]
        own = sharded.own_rows(state["optimizer"], self.optimizer, self.splits)
        self.optimizer.load_state_dict(own)
        groups = zip(self.optimizer.param_groups, old["groups"], new["groups"], strict=True)
        if self.schedule.counts_steps and old != new:
            for group, _, now in groups:
                group.update(now)
            self._catch_schedule_up()
            return
        for group, before, now in groups:
            reached = group["lr"]
            group.update(_changed(before, now))
            if self.schedule.follows_metric and before["lr"] not in (now["lr"], 0):
                group["lr"] = reached / before["lr"] * now["lr"]  # The cuts so far still count.
        changes = _changed(old["scheduler"], new["scheduler"])
        self.schedule.load_state_dict(state["scheduler"] | changes)


def _require_same_parts(old: Mapping[str, Any], new: Mapping[str, Any]) -> None:
    repair = "Resume with the same, or start a new run from these weights with checkpoint=."
    if old["kinds"] != new["kinds"]:
        raise CheckpointError(
            f"the run's optimizer and scheduler were {old['kinds']} but are now {new['kinds']}. "
            f"{repair}"
        )
    if old["sizes"] != new["sizes"]:
        raise CheckpointError(
            f"the run's parameter groups were {old['sizes']} but are now {new['sizes']} tensors "
            f"long, so other layers are frozen or param_groups has changed. {repair}"
        )


def _options(groups: ParamGroups) -> ParamGroups:
    return copy.deepcopy([{k: v for k, v in group.items() if k != "params"} for group in groups])


def _changed(before: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in now.items() if before.get(name) != value}


def _fusable_tables(
    candidates: Mapping[Tensor, Table], optimizer: Optimizer
) -> dict[Tensor, Table]:
    if not isinstance(optimizer, LazyOptimizer):
        return {}
    trained = [candidates[each] for each in parameters_of(optimizer) if each in candidates]
    tables = {t.weight: t for t in trained if t.can_defer}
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


class Schedule:
    """An optimizer's scheduler: none, one that counts steps, or one that follows a metric."""

    def __init__(
        self, make: Callable[..., Any] | None, optimizer: Optimizer, total_steps: int | None
    ) -> None:
        self.scheduler: Any = (
            None if make is None else _build_scheduler(make, optimizer, total_steps)
        )
        self.follows_metric = isinstance(self.scheduler, ReduceLROnPlateau)
        self.counts_steps = self.scheduler is not None and not self.follows_metric

    def step(self) -> None:
        if self.counts_steps:
            self.scheduler.step()

    def run_forward(self, steps: int) -> None:
        """Advance the schedule, whether or not this optimizer object has ever stepped."""
        with warnings.catch_warnings(action="ignore"):  # Of stepping before the optimizer.
            for _ in range(steps):
                self.step()

    def follow(self, monitor: Monitor, score: float) -> None:
        """Hear an evaluation's score, which is signed so that lower is better."""
        if not self.follows_metric:
            return
        plateau, is_min = self.scheduler, monitor.direction == "min"
        if plateau.mode != monitor.direction:  # The monitor decides, so the two cannot differ.
            plateau.mode = monitor.direction
            plateau.best = math.inf if is_min else -math.inf
        plateau.step(score if is_min else -score)

    def state_dict(self) -> dict[str, Any]:
        return {} if self.scheduler is None else self.scheduler.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.scheduler is not None:
            self.scheduler.load_state_dict(state)


def _build_scheduler(
    make: Callable[..., Any], optimizer: Optimizer, total_steps: int | None
) -> Any:
    wanted = inspect.signature(make).parameters.get("total_steps")
    if wanted is None or wanted.default not in (None, wanted.empty):
        return make(optimizer)
    if total_steps is None:
        raise ConfigError(
            "the scheduler needs the run's length; set trainer.max_steps, or trainer.max_epochs if "
            "it counts epochs"
        )
    return make(optimizer, total_steps=total_steps)


class LossScaler:
    """Scales the loss under fp16, whose small gradients would otherwise round to zero."""

    def __init__(self, optimizer: Optimizer, strategy: Strategy, is_enabled: bool) -> None:
        self.optimizer, self.strategy, self.is_enabled = optimizer, strategy, is_enabled
        self._scaler: Any = torch.amp.GradScaler(strategy.device.type) if is_enabled else None
        if self._scaler:  # It starts with its first loss, which a rank with no rows would lack.
            self._scaler.scale(torch.zeros((), device=strategy.device))

    def scale(self, loss: Tensor) -> Tensor:
        return self._scaler.scale(loss) if self._scaler else loss

    def unscale_(self) -> None:
        if not self._scaler:
            return
        parameters = parameters_of(self.optimizer)
        sparse = [each for each in parameters if each.grad is not None and each.grad.is_sparse]
        scale_grads_(sparse, 1)  # This copies them: two may share values, and torch works in place.
        self._scaler.unscale_(self.optimizer)
        if self.strategy.splits:  # An overflow in one rank's share has to stop the step on all.
            for has_overflowed in self._scaler._found_inf_per_device(self.optimizer).values():
                self.strategy.all_reduce_sum(has_overflowed)

    def if_finite(self, norm: Tensor) -> tuple[Tensor, Any]:
        """Return a gradient's norm as a sum and a count, which leave out a step that overflows."""
        return (norm.nan_to_num(0, 0), norm.isfinite()) if self._scaler else (norm, 1)

    def step(self) -> None:
        """Step the optimizer, unless a gradient has overflowed."""
        self._scaler.step(self.optimizer)

    def update(self) -> None:
        """Choose the next step's scale."""
        if self._scaler:
            self._scaler.update()

    def state_dict(self) -> dict[str, Any] | None:
        return self._scaler.state_dict() if self._scaler else None

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        if self._scaler and state:
            self._scaler.load_state_dict(state)
