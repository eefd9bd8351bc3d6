"""Slips in a callback's methods, most of them habits from other trainers."""

import difflib
import inspect

from trainer.errors import ConfigError
from trainer.events import Callback

HOOKS = [name for name in vars(Callback) if name.startswith("on_")]
# Words in other trainers' hooks, most telling first, and our hook for the same moment.
_NEAREST = {
    ("grad", "backward", "before_optimizer", "pre_optimizer"): "on_gradients",
    ("batch", "step", "iteration"): "on_step",
    ("epoch", "val", "eval", "test", "checkpoint", "save"): "on_evaluation",
    ("start", "begin", "setup"): "on_run_start",
    ("end", "exception", "teardown"): "on_run_end",
}


def check_signatures(callback: Callback) -> None:
    for hook in HOOKS:
        method = getattr(callback, hook)
        if not inspect.ismethod(method):
            continue
        signature = inspect.signature(method)
        try:
            signature.bind("event")
        except TypeError:
            raise ConfigError(
                f"{type(callback).__name__}.{hook} takes {signature}, but a hook gets one event; "
                f"write {hook}(self, event), and use event.model and event.optimizer"
            ) from None


def check_methods(callback: Callback) -> None:
    """Refuse a method that was meant to be called, and never would be."""
    kind = type(callback)
    for name in dir(kind):
        if name.startswith("on_") and name not in HOOKS and callable(getattr(kind, name)):
            raise ConfigError(
                f"{kind.__name__}.{name} is not a hook, so the trainer would never call it. The "
                f"nearest is {_nearest_hook(name)}; the hooks are {', '.join(HOOKS)}. If it is a "
                f"helper, name it _{name}."
            )
    if hasattr(callback, "state_dict") != hasattr(callback, "load_state_dict"):
        raise ConfigError(
            f"{kind.__name__} has only one of state_dict and load_state_dict, so a resume would "
            "lose its state; give it both"
        )


def _nearest_hook(name: str) -> str:
    if misspelt := difflib.get_close_matches(name, HOOKS, n=1, cutoff=0.85):
        return misspelt[0]
    for words, hook in _NEAREST.items():
        if any(word in name for word in words):
            return hook
    return difflib.get_close_matches(name, HOOKS, n=1, cutoff=0)[0]
