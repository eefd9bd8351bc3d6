"""Calling the user's callbacks, hearing their wish to stop, and keeping their state."""

import collections
import difflib
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from trainer.checkpoint.storage import require_plain
from trainer.errors import CheckpointError, ConfigError
from trainer.events import Callback, Event
from trainer.notices import Notices
from trainer.parallel.strategies import Strategy

log = logging.getLogger("trainer")
HOOKS = [name for name in vars(Callback) if name.startswith("on_")]
_MAY_STOP = ("on_step", "on_evaluation")
# Words in other trainers' hooks, most telling first, and our hook for the same moment.
_NEAREST = {
    ("batch", "step", "backward", "iteration"): "on_step",
    ("epoch", "val", "eval", "test", "checkpoint", "save"): "on_evaluation",
    ("start", "begin", "setup"): "on_run_start",
    ("end", "exception", "teardown"): "on_run_end",
}


class Callbacks:
    """On any rank but 0, it has none."""

    def __init__(
        self, callbacks: Sequence[Callback], strategy: Strategy, optimizer: torch.optim.Optimizer
    ) -> None:
        self.callbacks = list(callbacks) if strategy.rank == 0 else []
        self.strategy, self.optimizer = strategy, optimizer
        self.asked_to_stop = False
        self._notices = Notices()
        for callback in self.callbacks:
            _warn_of_unused_methods(callback)

    def watcher(self) -> str | None:
        """The name of a callback that has to hear of every step, if there is one."""
        for callback in self.callbacks:
            if not hasattr(callback.on_step, "samples_steps"):
                return _name(callback)
        return None

    def steps_until_wanted(self, step: int) -> int | None:
        """How many steps may follow `step` before a callback has to hear of one."""
        if self.watcher():
            return 1
        intervals = [getattr(callback, "samples_every", None) for callback in self.callbacks]
        return min((every - step % every for every in intervals if every), default=None)

    def notify(self, hook: str, event: Event) -> None:
        object.__setattr__(event, "model", self.strategy.module.model)  # Events are frozen.
        object.__setattr__(event, "optimizer", self.optimizer)
        for callback in self.callbacks:
            answer = self._call(callback, hook, event)
            if answer is not None and hook in _MAY_STOP:
                self.asked_to_stop |= self._asks_to_stop(answer, f"{_name(callback)}.{hook}")

    def _call(self, callback: Callback, method: str, *arguments: Any) -> Any:
        with self.strategy.rank_zero_only(callback, method):
            return getattr(callback, method)(*arguments)

    def _asks_to_stop(self, answer: Any, caller: str) -> bool:
        if isinstance(answer, bool):
            return answer
        if getattr(answer, "dtype", None) in (torch.bool, np.bool_):
            if np.prod(answer.shape) != 1:
                raise ConfigError(
                    f"{caller} returned booleans of shape {list(answer.shape)}; "
                    "return one, as from .any() or .all()"
                )
            return bool(answer)
        self._notices.warn(
            f"{caller} returned a {type(answer).__name__}, which is ignored. "
            "To stop the run, return True."
        )
        return False

    def state_dict(self) -> dict[str, Any]:
        states = {}
        for key, callback in self._stateful().items():
            state = self._call(callback, "state_dict")
            try:
                require_plain(state)
            except CheckpointError as error:  # That is no reason to lose the run.
                self._notices.warn(f"{key} will start afresh after a resume: {error}", about=key)
            else:
                states[key] = state
        return states

    def load_state_dict(self, states: Mapping[str, Any]) -> None:
        for key, callback in self._stateful().items():
            if key in states:
                self._call(callback, "load_state_dict", states[key])

    def _stateful(self) -> dict[str, Callback]:
        """By class and turn, so that adding a callback of another class disturbs none."""
        seen: collections.Counter[str] = collections.Counter()
        stateful = {}
        for callback in self.callbacks:
            if hasattr(callback, "state_dict") and hasattr(callback, "load_state_dict"):
                name = _name(callback)
                seen[name] += 1
                stateful[name if seen[name] == 1 else f"{name} {seen[name]}"] = callback
        return stateful


def _name(callback: Callback) -> str:
    return type(callback).__name__


def _warn_of_unused_methods(callback: Callback) -> None:
    kind = type(callback)
    for name in dir(kind):
        looks_like_a_hook = name.startswith("on_") or name in ("setup", "teardown")
        if looks_like_a_hook and name not in HOOKS and callable(getattr(kind, name)):
            log.warning(
                f"{kind.__name__}.{name} is not a hook, so the trainer never calls it. "
                f"The nearest is {_nearest_hook(name)}; the hooks are {', '.join(HOOKS)}."
            )
    if hasattr(callback, "state_dict") != hasattr(callback, "load_state_dict"):
        log.warning(
            f"{kind.__name__} will start afresh after a resume. To be saved with the run it needs "
            "both state_dict and load_state_dict."
        )


def _nearest_hook(name: str) -> str:
    if misspelt := difflib.get_close_matches(name, HOOKS, n=1, cutoff=0.85):
        return misspelt[0]
    for words, hook in _NEAREST.items():
        if any(word in name for word in words):
            return hook
    return difflib.get_close_matches(name, HOOKS, n=1, cutoff=0)[0]
