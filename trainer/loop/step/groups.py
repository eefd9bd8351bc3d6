"""Sorting parameters into an optimizer's groups, by patterns for their names."""

import difflib
import fnmatch
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from trainer.errors import ConfigError, suggest

_SYNONYMS = {"learning_rate": "lr", "wd": "weight_decay"}
Groups = Sequence[Mapping[str, Any]]


def check_patterns(names: Collection[str], groups: Groups) -> None:
    """Each must fit a parameter, be it frozen for now."""
    left = list(names)
    for group in groups:
        matched = _matches(left, group)
        if not matched:
            raise ConfigError(
                f"param_groups: match={group.get('match')!r} fits no parameter; "
                f"those left are {left}"
            )
        left = [name for name in left if name not in matched]


def check_options(optimizer: Optimizer, groups: Groups) -> None:
    """torch keeps any key in a group, and ignores those that it does not know."""
    known = getattr(optimizer, "defaults", {})
    # Another library's optimizer may read keys that it does not declare.
    declares_all = type(optimizer).__module__.startswith(("torch.", "trainer."))
    given = {key for group in groups for key in group}
    for key in sorted(given - {*known, "match", "name", "initial_lr"}):
        meant = _SYNONYMS.get(key) or next(
            iter(difflib.get_close_matches(key, known, 1, 0.8)), None
        )
        if meant or declares_all:
            hint = f"Did you mean {meant}?" if meant else suggest(key, known)
            raise ConfigError(
                f"param_groups: {key} is not an option of {type(optimizer).__name__}. {hint}"
            )


def group_parameters(parameters: Mapping[str, nn.Parameter], groups: Groups) -> list[Any]:
    """What an optimizer is made from. A parameter goes to the first group that matches it."""
    if not groups:
        return list(parameters.values())
    left = dict(parameters)
    chosen = []
    for group in groups:
        options = {key: value for key, value in group.items() if key != "match"}
        if names := _matches(left, group):
            chosen.append({"params": [left.pop(name) for name in names], **options})
    return [{"params": list(left.values())}, *chosen] if left else chosen


def _matches(names: Collection[str], group: Mapping[str, Any]) -> list[str]:
    return fnmatch.filter(names, str(group.get("match")))
