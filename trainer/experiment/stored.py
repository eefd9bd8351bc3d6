"""A config that comes out of a checkpoint is data: it runs no code and evaluates nothing."""

import dataclasses
import functools
import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from omegaconf import OmegaConf
from torch.optim import lr_scheduler

from trainer import tree
from trainer.errors import CheckpointError, UnnamedCodeError
from trainer.experiment.schema import CONF, Config

# Stands before a path that nobody has vouched for. Setting the key anew removes it.
_UNNAMED = "<from a checkpoint> "


@functools.cache
def shipped_targets() -> frozenset[str]:
    configs = [OmegaConf.to_container(OmegaConf.load(path)) for path in CONF.glob("*/*.yaml")]
    return frozenset(
        each["_target_"] for each in configs if isinstance(each, dict) and "_target_" in each
    )


def _map_text(function: Callable[[str, str], Any], config: Any, prefix: str = "") -> Any:
    """Apply `function(key, text)` to each string. Only what a config can hold gets through."""

    def visit(leaf: Any, path: tree.Path) -> Any:
        key = prefix + tree.dotted(*path)
        if isinstance(leaf, str):
            return function(key, leaf)
        if leaf is None or isinstance(leaf, int | float):
            return leaf
        raise CheckpointError(f"the stored config has a {type(leaf).__name__} at {key}")

    return tree.map_leaves(visit, config, lambda node: not isinstance(node, dict | list))


def _names_code(key: str) -> bool:
    return key.rpartition(".")[2] == "_target_" or key == "data.collate_fn"


def _needs_no_trust(key: str, target: str) -> bool:
    """This project's components, and torch's own optimizers and schedulers in their places."""
    module, _, name = target.rpartition(".")
    key = re.sub(r"^optimizers\.[^.]+\.", "", key)
    found: Any = None
    if (key, module) == ("optimizer._target_", "torch.optim"):
        found, kind = getattr(torch.optim, name, None), torch.optim.Optimizer
    elif (key, module) == ("scheduler._target_", "torch.optim.lr_scheduler"):
        found, kind = getattr(lr_scheduler, name, None), lr_scheduler.LRScheduler  # type: ignore[assignment]
    return (isinstance(found, type) and issubclass(found, kind)) or target in shipped_targets()


def stored_config(
    content: Mapping[str, Any], path: Path, allow: Collection[str] = ()
) -> dict[str, Any]:
    """The checkpoint's config, with each path to code marked unless it is shipped or allowed."""
    if not isinstance(config := content.get("config"), Mapping):
        raise CheckpointError(
            f"{path} holds no config, as it was not written by python -m trainer. Build the model "
            "yourself and give it load_checkpoint(path)['model']."
        )

    def mark(key: str, text: str) -> str:
        is_trusted = not _names_code(key) or _needs_no_trust(key, text) or text in allow
        return text if is_trusted else _UNNAMED + text

    keys = [each.name for each in dataclasses.fields(Config)]  # So, not `hydra` or `defaults`.
    keys.remove("allow")  # A checkpoint cannot vouch for itself.
    return _map_text(mark, {key: config[key] for key in keys if key in config})


def escaped(config: Any) -> Any:
    """The same config, such that OmegaConf reads every `${` in it as plain text."""
    return _map_text(lambda _, text: re.sub(r"(\\*)\$\{", r"\1\1\\${", text), config)


def own_code(config: Mapping[str, Any], prefix: str = "") -> dict[str, str]:
    """The paths to code that this project does not ship, by key."""
    found: dict[str, str] = {}

    def note(key: str, text: str) -> None:
        if _names_code(key) and not _needs_no_trust(key, text):
            found[key] = text

    _map_text(note, config, prefix)
    return found


def require_named(config: Mapping[str, Any], prefix: str = "") -> None:
    marked = [text for text in own_code(config, prefix).values() if text.startswith(_UNNAMED)]
    if paths := list(dict.fromkeys(text.removeprefix(_UNNAMED) for text in marked)):
        error = UnnamedCodeError(
            "the checkpoint names code that this project does not ship, which is run only if you "
            f"name it too. If you trust it, pass allow={paths}."
        )
        error.paths = paths
        raise error
