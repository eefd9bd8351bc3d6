"""From a composed config to the one that runs. Whatever can be refused is, before data is read."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from trainer.checkpoint.folder import Checkpoints, best_file, read_newest, read_summary
from trainer.experiment import components, inheritance
from trainer.experiment.changes import with_true_record
from trainer.experiment.data import check_data
from trainer.experiment.inheritance import Given
from trainer.experiment.schema import Config, parse
from trainer.experiment.stored import own_code, require_named, stored_config


class Origin(NamedTuple):
    """The checkpoint that a run starts from, without its weights."""

    summary: dict[str, Any]
    is_resumed: bool  # If not, it gives only the starting weights.


def find_origin(config: Config, folder: Path) -> Origin | None:
    if config.mode != "train":
        return None
    if config.resume not in (None, "auto"):
        return Origin(read_newest(Path(str(config.resume)), read_summary), is_resumed=True)
    if config.resume == "auto" and Checkpoints(folder).can_resume():
        return Origin(read_newest(folder, read_summary), is_resumed=True)
    if config.checkpoint is not None:
        return Origin(read_summary(best_file(Path(config.checkpoint))), is_resumed=False)
    return None


def settle(
    composed: Mapping[str, Any], folder: Path, given: Given, origin: Origin | None
) -> Config:
    plain = dict(composed)
    config = parse(plain)
    if origin is not None and "config" in origin.summary:
        named = [*config.allow, *own_code(plain).values()]
        saved = stored_config(origin.summary, folder, named)
        if origin.is_resumed and config.resume == "auto":
            plain = inheritance.for_resume(plain, saved, given)
        elif not origin.is_resumed and not config.data.refit:
            plain = inheritance.for_warm_start(plain, saved, given)
        config = parse(plain)
    require_named(plain)
    _check_components(config)
    config.checkpoint = _absolute(config.checkpoint)
    if config.resume != "auto":
        config.resume = _absolute(config.resume)
    if origin is not None and origin.is_resumed and "progress" in origin.summary:
        return with_true_record(config, origin.summary, folder, given.in_sweep)
    return config


def _absolute(path: str | None) -> str | None:
    return path and os.path.abspath(path)


def _check_components(config: Config) -> None:
    check_data(config.data)
    nodes: dict[str, Any] = {"task": config.task, "model": config.model}
    if config.mode == "train":
        nodes["optimizer"] = config.optimizer
        nodes |= {"scheduler": config.scheduler} if config.scheduler else {}
    for key, node in nodes.items():
        components.check_keys(node, key)
