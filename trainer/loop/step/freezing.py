"""Layers that are frozen or unfrozen while a run goes on, as by a callback on rank 0."""

import logging
from collections.abc import Mapping
from typing import Any

from trainer.errors import ConfigError
from trainer.loop.step.optimization import Optimization
from trainer.parallel.strategies import Strategy

log = logging.getLogger("trainer")


class Freezing:
    """Follows each parameter's `requires_grad` and each submodule's `training`.

    Every rank takes on rank 0's, checkpoints keep them, and what is unfrozen joins the optimizer.
    """

    def __init__(self, strategy: Strategy, optimization: Optimization) -> None:
        self.strategy, self.optimization = strategy, optimization
        module = strategy.module
        parameters = module.parameters_by_name()
        self._switches: dict[str, tuple[Any, str]] = {
            **{name: (each, "requires_grad") for name, each in parameters.items()},
            **{f"{name}:mode": (part, "training") for name, part in module.named_modules() if name},
        }
        self._frozen = {name: each for name, each in parameters.items() if not each.requires_grad}
        self._seen = self._read()
        self._changed: dict[str, bool] = {}  # Each switch that has ever changed, as it is now.
        self._joined: list[
            list[str]
        ] = []  # The parameters that have joined the optimizer, by turn.
        self._is_resumed = False

    def update(self) -> bool:
        """Called before each step. True if the optimizer has new parameters."""
        if self._is_resumed:  # Again, as on_run_start may have frozen what was later unfrozen.
            self._write(self._changed)
        now = self._read()
        if not self.strategy.all_reduce_max(now != self._seen or self._is_resumed):
            return False
        self._is_resumed = False
        now = self.strategy.broadcast_object(now)
        self._changed = self._changes(now)
        self._write(dict(zip(self._switches, now, strict=True)))
        self._seen = now

        present = set(self.optimization.parameters)
        names = [
            n for n, each in self._frozen.items() if each.requires_grad and each not in present
        ]
        if names:
            self._join(names)
            log.info(
                f"{_listed(names)} joined the optimizer after step {self.optimization.steps:,}."
            )
        return bool(names)

    def _join(self, names: list[str]) -> None:
        if self.optimization.needs_closure:
            raise ConfigError(
                f"{_listed(names)} was unfrozen, but {type(self.optimization.optimizer).__name__} "
                "cannot take new parameters; call fit again, which makes a new optimizer"
            )
        if left_out := self.optimization.add_parameters(names):
            log.warning(
                f"{_listed(left_out)} was unfrozen but will not train, because the optimizer's "
                "factory does not use the parameters that it is given."
            )
        self._joined.append(names)
        for name in names:
            del self._frozen[name]

    def _read(self) -> list[bool]:
        return [getattr(owner, flag) for owner, flag in self._switches.values()]

    def _write(self, values: Mapping[str, bool]) -> None:
        for name, value in values.items():
            if name in self._switches:
                setattr(*self._switches[name], value)

    def _changes(self, now: list[bool]) -> dict[str, bool]:
        triples = zip(self._switches, self._seen, now, strict=True)
        return self._changed | {name: new for name, old, new in triples if old != new}

    def state_dict(self) -> dict[str, Any]:
        return {"changed": self._changes(self._read()), "joined": self._joined}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load this before the optimizer's state, which has to find the same groups."""
        for names in state["joined"]:
            if self._frozen.keys() >= set(names):  # If not, loading the optimizer will say so.
                self._write(dict.fromkeys(names, True))
                self._join(names)
        self._changed = dict(state["changed"])
        self._write(self._changed)
        self._seen = self._read()
        self._is_resumed = True


def _listed(names: list[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]}, with {len(names) - 1} more,"
