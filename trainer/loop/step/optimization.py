"""An optimizer and its schedule: making them, growing them, and restoring them."""

import copy
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from trainer.errors import CheckpointError, ConfigError
from trainer.loop.step import sharded
from trainer.loop.step.groups import Groups, check_options, group_parameters
from trainer.loop.step.mode import OptimizerMode, has_modes
from trainer.loop.step.schedule import Schedule
from trainer.optim.base import parameters_of

ParamGroups = list[dict[str, Any]]


class Optimization:
    def __init__(
        self,
        parameters: Mapping[str, nn.Parameter],
        make_optimizer: Callable[[Any], Optimizer],
        make_schedule: Callable[[Optimizer], Schedule],
        groups: Groups,
        splits: sharded.Splits,
    ) -> None:
        self._named, self._groups, self.splits = parameters, groups, splits
        self._make_optimizer, self._make_schedule = make_optimizer, make_schedule
        trainable = {name: each for name, each in parameters.items() if each.requires_grad}
        self.optimizer = make_optimizer(group_parameters(trainable, groups))
        check_options(self.optimizer, groups)
        if splits:
            sharded.check_optimizer(self.optimizer, parameters.values())
        self.mode = OptimizerMode(self.optimizer)
        closure = inspect.signature(self.optimizer.step).parameters.get("closure")
        self.needs_closure = closure is not None and closure.default is closure.empty
        self.steps = 0
        self._unscheduled = _options(self.optimizer.param_groups)
        self.schedule = make_schedule(self.optimizer)
        # What this run was given, to tell at a resume what the user has changed.
        self._initial: dict[str, Any] = {
            "kinds": [type(self.optimizer).__name__, type(self.schedule.scheduler).__name__],
            "sizes": self.group_sizes,
            "groups": _options(self.optimizer.param_groups),
            "scheduler": copy.deepcopy(self.schedule.state_dict()),
        }

    @property
    def parameters(self) -> list[Tensor]:
        return parameters_of(self.optimizer)

    @property
    def names(self) -> list[str | None]:
        """Those of the `parameters`. A factory may have added some that the model lacks."""
        names: dict[Tensor, str] = {each: name for name, each in self._named.items()}
        return [names.get(each) for each in self.parameters]

    @property
    def group_sizes(self) -> list[int]:
        return [len(group["params"]) for group in self.optimizer.param_groups]

    @property
    def lr(self) -> float:
        return self.optimizer.param_groups[0]["lr"]

    def count_step(self) -> None:
        self.steps += 1
        self.schedule.step()

    def add_parameters(self, names: list[str]) -> list[str]:
        """Give the optimizer new groups for these. Returns the names that its factory left out."""
        if self.needs_closure:
            raise ConfigError(
                f"{names[0]} was unfrozen, but {type(self.optimizer).__name__} cannot take new "
                "parameters; call fit again, which makes a new optimizer"
            )
        wanted = {name: self._named[name] for name in names}
        # Only the factory knows their options, and any state that they start with.
        trial: Any = self._make_optimizer(group_parameters(wanted, self._groups))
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
        """A scheduler has a list entry for each group, so it is made anew and run up to now."""
        reached = _options(old)
        for group, start in zip(old, self._unscheduled, strict=False):
            group.pop("initial_lr", None)
            group.update(copy.deepcopy(start))
        try:
            self.schedule = self._make_schedule(self.optimizer)
        except ValueError as error:
            raise ConfigError(
                f"an unfrozen layer joined the optimizer, and the scheduler refused its new group "
                f"({error}). Give the scheduler one value for all groups, and not a list."
            ) from error
        self._initial["groups"] += _options(new)
        self.schedule.run_forward(self.steps)
        for group, options in zip(old, reached, strict=True):
            group.update(options)

    def _apply_cuts_to(self, new: ParamGroups) -> None:
        """Those that a plateau scheduler has made so far."""
        start_lr = self._initial["groups"][0]["lr"]
        floors = self.schedule.scheduler.min_lrs
        for group in new:
            group["lr"] *= self.lr / start_lr if start_lr else 1
            floors.append(floors[0])

    def state_dict(self) -> dict[str, Any]:
        return {
            "step": self.steps,
            "optimizer": sharded.with_shares(self.optimizer, self.splits),
            "scheduler": self.schedule.state_dict(),
            "initial_options": self._initial,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Options that this run was given differently from the saved run win over the saved."""
        old, new = state["initial_options"], self._initial
        _require_same_parts(old, new)
        self.steps = state["step"]
        own = sharded.own_rows(state["optimizer"], self.optimizer, self.splits)
        self.optimizer.load_state_dict(own)
        groups = zip(self.optimizer.param_groups, old["groups"], new["groups"], strict=True)
        if self.schedule.counts_steps and old != new:
            for group, _, now in groups:
                group.update(now)
            self.schedule.run_forward(self.steps)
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
