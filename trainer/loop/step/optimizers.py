"""All of a run's optimizers, most often one. Each parameter goes to the first that matches it."""

import contextlib
import fnmatch
import functools
import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from trainer.errors import CheckpointError, ConfigError
from trainer.loop.step.average import Average
from trainer.loop.step.groups import Groups, check_patterns
from trainer.loop.step.optimization import Optimization
from trainer.loop.step.schedule import Schedule
from trainer.loop.step.turns import Turn
from trainer.optim import Adagrad, auto
from trainer.optim.default import Suited, describe, sizes_for_adam
from trainer.parallel.strategies import Strategy

log = logging.getLogger("trainer")
_PART = "optimization"
NAMES = "parameter_names"


class Optimizers:
    def __init__(
        self,
        turns: Sequence[Turn],
        strategy: Strategy,
        groups: Groups,
        total_steps: int | None,
        ema_decay: float | None,
        resumed_parts: Mapping[str, Any],
    ) -> None:
        self._turns, self._module = turns, strategy.module
        named = strategy.parameters_by_name()
        check_patterns(named, groups)
        self.by_turn: dict[Turn, Optimization] = {}
        for turn in turns:
            own = {name: each for name, each in named.items() if self._turn_of(name) is turn}
            if not any(each.requires_grad for each in own.values()):
                raise ConfigError(_nothing_to_train(turn, named))
            _check_patterns(turn, named)
            steps = total_steps and max(total_steps // turn.every, 1)
            schedule = functools.partial(Schedule, turn.scheduler, total_steps=steps)
            make: Any = turn.optimizer
            if is_auto := getattr(make, "func", make) is auto:
                suited = self._suited(own, resumed_parts.get(turn.named(_PART)))
                make = functools.partial(make, suited=suited)
            self.by_turn[turn] = Optimization(own, make, schedule, groups, strategy.splits)
            if is_auto:
                chosen = describe(self.by_turn[turn].optimizer)
                log.info(f"{turn.named('optimizer').replace('_', ' ').capitalize()}: {chosen}.")
        for name, parameter in named.items():
            if parameter.requires_grad:
                self._require_turn(name)
        self.first = self.by_turn[turns[0]]
        self.average = Average(strategy, ema_decay, [each.optimizer for each in self])

    def __iter__(self) -> Iterator[Optimization]:
        return iter(self.by_turn.values())

    def _suited(self, own: Mapping[str, Tensor], resumed: Mapping[str, Any] | None) -> Suited:
        """For `auto`. A run that began with Adagrad alone keeps to it."""
        if resumed and resumed["initial_options"]["kinds"][0] == Adagrad.__name__:
            return dict.fromkeys(own.values())
        # By name, as an optimizer may get a rank's share in place of the model's parameter.
        sizes, whole = sizes_for_adam(self._module), self._module.parameters_by_name()
        return {each: sizes.get(whole[name]) for name, each in own.items()}

    def _turn_of(self, name: str) -> Turn | None:
        return next((turn for turn in self._turns if turn.matches(name)), None)

    def _require_turn(self, name: str) -> Turn:
        if (turn := self._turn_of(name)) is None:
            raise ConfigError(
                f"{name} belongs to none of the optimizers; add it to a match, or freeze it"
            )
        return turn

    @property
    def parameters(self) -> list[Tensor]:
        return [parameter for each in self for parameter in each.parameters]

    @property
    def by_part(self) -> dict[str, Optimization]:
        """By their names in a checkpoint."""
        return {turn.named(_PART): each for turn, each in self.by_turn.items()}

    @property
    def by_name(self) -> dict[str, Any]:
        return {turn.name: each.optimizer for turn, each in self.by_turn.items() if turn.name}

    @property
    def rates(self) -> dict[str, float]:
        """For the history."""
        rates = {turn.named("lr"): float(each.lr) for turn, each in self.by_turn.items()}
        return {"lr": float(self.first.lr)} | rates

    def add_parameters(self, names: list[str]) -> list[str]:
        """Returns the names that an optimizer's factory left out."""
        left_out = []
        for turn, optimization in self.by_turn.items():
            if own := [name for name in names if self._require_turn(name) is turn]:
                left_out += optimization.add_parameters(own)
        return left_out

    @contextlib.contextmanager
    def taking(self, turn: Turn) -> Iterator[None]:
        """Within this the task gives that turn's loss, and no other turn gets a gradient."""
        others = [each for each in self if each is not self.by_turn[turn]]
        resting = [p for each in others for p in each.parameters if p.requires_grad]
        self._module.step_name = turn.named("step")
        for parameter in resting:
            parameter.requires_grad = False
        try:
            yield
        finally:
            self._module.step_name = "step"
            for parameter in resting:
                parameter.requires_grad = True

    def training(self) -> contextlib.AbstractContextManager[Any]:
        """Afterwards the model has the weights to evaluate with."""
        return _all_of([self.average.training(), *(each.mode.training() for each in self)])

    def evaluating(self) -> contextlib.AbstractContextManager[Any]:
        return _all_of([self.average.evaluating(), *(each.mode.evaluating() for each in self)])

    def parts(self) -> dict[str, Any]:
        """For a snapshot."""
        parts: dict[str, Any] = {}
        for turn, each in self.by_turn.items():
            parts |= {turn.named(_PART): each, turn.named("optimizer_mode"): each.mode}
        return parts | {"average": self.average, NAMES: _Names(self.by_part)}

    def require_same(self, saved_parts: Collection[str]) -> None:
        """Or those that the checkpoint lacks would start afresh, in silence."""
        old = [name.removesuffix(_PART)[:-1] for name in saved_parts if name.endswith(_PART)]
        new = [turn.name for turn in self._turns]
        if set(old) != set(new):
            before, now = (", ".join(names) or "a single one" for names in (old, new))
            raise CheckpointError(
                f"the run's optimizers were {before} but are now {now}. Resume with the same, or "
                "start a new run from these weights with checkpoint=."
            )


class _Names:
    """The part that says which parameter each optimizer's states are of, for a later run."""

    def __init__(self, by_part: Mapping[str, Optimization]) -> None:
        self.by_part = by_part

    def state_dict(self) -> dict[str, list[str | None]]:
        return {name: each.names for name, each in self.by_part.items()}

    def load_state_dict(self, state: Any) -> None:
        """A resume has the same parameters in the same order."""


def _check_patterns(turn: Turn, names: Collection[str]) -> None:
    for pattern in turn.patterns:
        if not fnmatch.filter(names, pattern):
            raise ConfigError(f"optimizers.{turn.name}.match: {pattern!r} fits no parameter")


def _nothing_to_train(turn: Turn, names: Collection[str]) -> str:
    if not turn.name:
        return "the model has no parameter that requires a gradient"
    parts = dict.fromkeys(name.partition(".")[0] for name in names)
    return (
        f"optimizers.{turn.name}.match is {list(turn.patterns)}, which leaves it no parameter that "
        f"requires a gradient. The names begin with {', '.join(parts)}."
    )


@contextlib.contextmanager
def _all_of(contexts: Sequence[contextlib.AbstractContextManager[Any]]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for context in contexts:
            stack.enter_context(context)
        yield
