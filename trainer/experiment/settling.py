"""From a composed config to the one that runs. Whatever can be refused is, before data is read."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainer.experiment import components, inheritance, warm_start
from trainer.experiment.changes import undo_untrue_changes
from trainer.experiment.data import check_data
from trainer.experiment.inheritance import Given
from trainer.experiment.origin import Origin
from trainer.experiment.schema import Config, parse
from trainer.experiment.stored import needing_trust, require_named, stored_config


def settle(
    composed: Mapping[str, Any], folder: Path, given: Given, origin: Origin | None
) -> Config:
    plain = dict(composed)
    if origin is None or "config" not in origin.summary:
        return _checked(plain)

    config = parse(plain)
    named = [*config.allow, *needing_trust(plain).values()]
    saved = stored_config(origin.summary, folder, named)
    if origin.is_resumed:
        plain = inheritance.for_resume(plain, saved, given)
    elif config.mode != "train":
        plain = inheritance.for_inference(plain, saved, given)
    else:
        if origin.summary["balanced_weights"]:  # They are to suit the new rows.
            saved["task"]["class_weights"] = "balanced"
        plain = inheritance.for_warm_start(plain, saved, given)
    config = _checked(plain)
    warm_start.keep_fitted_options(config, origin, saved["data"])

    if origin.is_resumed and "progress" in origin.summary:
        restored = undo_untrue_changes(config, origin.summary, folder, given.in_sweep)
        if restored is not None:
            # Its old settings come from the checkpoint, and get no more trust.
            config = _checked(stored_config({"config": restored}, folder, named))
    return config


def _checked(plain: Mapping[str, Any]) -> Config:
    config = parse(plain)
    require_named(plain)
    _check_components(config)
    config.checkpoint = _absolute(config.checkpoint)
    if config.resume != "auto":
        config.resume = _absolute(config.resume)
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
