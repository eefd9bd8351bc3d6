"""What each of several optimizers is given: its parameters, its loss, and how often it steps."""

import dataclasses
import fnmatch
from collections.abc import Callable, Mapping
from typing import Any

from torch.optim import Optimizer

from trainer.errors import ConfigError, require_whole_number, suggest
from trainer.tasks import Task

_KEYS = "match", "optimizer", "scheduler", "every"


@dataclasses.dataclass(frozen=True)
class Turn:
    """The defaults are those of a run's only optimizer, which has no name."""

    optimizer: Callable[[Any], Optimizer]
    scheduler: Callable[..., Any] | None
    name: str = ""
    patterns: tuple[str, ...] = ("*",)
    every: int = 1

    def named(self, word: str) -> str:
        """As `generator_step` or `generator_loss`."""
        return f"{self.name}_{word}" if self.name else word

    def matches(self, parameter: str) -> bool:
        return any(fnmatch.fnmatchcase(parameter, pattern) for pattern in self.patterns)


def read_turns(given: Any, default: Turn, task: Task, shard: str | None) -> list[Turn]:
    """`given` is the `optimizers` of a `Trainer`. What one leaves out, it takes from `default`."""
    if not given:
        return [default]
    if not isinstance(given, Mapping):
        raise ConfigError(f"optimizers is {given!r}; give a dict with the options of each, by name")
    if shard == "all":
        raise ConfigError("optimizers cannot be used with shard=all; use shard=tables, or only one")
    turns = [_read_turn(name, options, default) for name, options in given.items()]
    for turn in turns:
        if not callable(getattr(task, turn.named("step"), None)):
            raise ConfigError(
                f"optimizers.{turn.name} needs a loss of its own; give {type(task).__name__} a "
                f"method {turn.named('step')}(self, model, batch)"
            )
    if all(turn.every > 1 for turn in turns):
        raise ConfigError("some steps would have no optimizer; give one of optimizers every=1")
    return turns


def _read_turn(name: str, options: Any, default: Turn) -> Turn:
    key = f"optimizers.{name}"
    if not isinstance(options, Mapping):
        raise ConfigError(f"{key} is {options!r}; give a dict of any of {', '.join(_KEYS)}")
    for option in options:
        if option not in _KEYS:
            raise ConfigError(f"{key}.{option} is not an option. {suggest(str(option), _KEYS)}")
    match = options.get("match", f"{name}.*")
    turn = Turn(
        optimizer=options.get("optimizer", default.optimizer),
        scheduler=options.get("scheduler", default.scheduler),
        name=name,
        patterns=tuple(map(str, match if isinstance(match, list | tuple) else [match])),
        every=options.get("every", 1),
    )
    require_whole_number(f"{key}.every", turn.every)
    for option in ("optimizer", "scheduler"):
        factory = getattr(turn, option)
        if not callable(factory) and (factory is not None or option == "optimizer"):
            raise ConfigError(
                f"{key}.{option} is a {type(factory).__name__}, but it has to be made after the "
                "model is placed; give a factory, such as a functools.partial of its class"
            )
    return turn
