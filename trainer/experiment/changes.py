"""Settings that a resume changes. They are recorded, or undone where that would mislead."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainer import tree
from trainer.errors import ConfigError
from trainer.experiment.inheritance import ABSENT, assign, flatten
from trainer.experiment.schema import Config, parse
from trainer.loop.progress import Progress

log = logging.getLogger("trainer")
Change = dict[str, Any]  # The `key`, its `old` and `new` values, and the `step` before the new.

_NOT_SETTINGS = ("resume", "allow")
# These leave the weights as they are, within rounding. The data itself has its fingerprint.
_FREE = (
    *("device_ids", "strategy", "processes", "simulate", "data_dir", "top_labels"),
    *("data.train", "data.val", "data.test", "data.resident", "data.num_workers"),
    *("trainer.checkpoint_every", "trainer.compile", "logger", "callbacks"),
)
_FREE_GROUPS = ("logger.", "callbacks.", "task.metrics", "data.test.")
_LIMITS = ("trainer.max_epochs", "trainer.max_steps", "trainer.patience")


def all_changes(config: Config, resumed: Mapping[str, Any]) -> list[Change]:
    """Since the run began. One that no step has followed is measured from the one before it."""
    if "config" not in resumed:
        return []
    step, earlier = resumed["step"], resumed.get("changes", [])
    stored = {key: value for key, value in resumed["config"].items() if hasattr(config, key)}
    old, new = _settings(parse(stored)), _settings(config)
    old |= {change["key"]: change["old"] for change in earlier if change["step"] == step}
    latest = [
        {"step": step, "key": key, "old": old.get(key), "new": new.get(key)}
        for key in old | new
        if key not in _NOT_SETTINGS and not _are_same(key, old.get(key), new.get(key))
    ]
    return [change for change in earlier if change["step"] < step] + latest


def with_true_record(
    config: Config, resumed: Mapping[str, Any], folder: Path, in_sweep: bool
) -> Config:
    """No result may go on record under settings that did not make it."""
    progress = Progress.of(resumed)
    latest = [each for each in all_changes(config, resumed) if each["step"] == progress.step]
    shaping = [each for each in latest if not _is_free(each["key"]) and each["key"] not in _LIMITS]
    limits = [each for each in latest if each["key"] in _LIMITS]
    untrue = shaping + limits if _is_past_a_limit(progress, config) else shaping
    if untrue and in_sweep:
        raise ConfigError(
            f"{folder} holds a run with {_describe(untrue)}. A sweep does not go on with other "
            "settings; give it another hydra.sweep.dir"
        )
    if not untrue or not progress.limit_reached(config.trainer):
        return config
    log.warning(
        f"The run ended at step {progress.step:,} with {_describe(untrue)}, and has no step left "
        "to take, so it keeps those settings and their result. To train on, raise "
        "trainer.max_epochs, trainer.max_steps or trainer.patience; for a new run, choose another "
        "hydra.run.dir and leave out resume."
    )
    plain = config.to_plain()
    for change in sorted(untrue, key=lambda change: change["old"] is not None):
        value = ABSENT if change["old"] is None else change["old"]
        assign(plain, tuple(change["key"].split(".")), value)
    config = parse({key: value for key, value in plain.items() if value != {}})
    if not progress.limit_reached(config.trainer):  # It was stopped short of its old limit.
        config.trainer.max_steps = progress.step
    return config


def _is_past_a_limit(progress: Progress, config: Config) -> bool:
    steps, epochs = config.trainer.max_steps, config.trainer.epochs
    return progress.step > (steps or progress.step) or progress.epoch > (epochs or progress.epoch)


def _settings(config: Config) -> dict[str, Any]:
    return {tree.dotted(*path): value for path, value in flatten(config.to_plain()) if value != {}}


def _are_same(key: str, old: Any, new: Any) -> bool:
    if key == "checkpoint" and old and new:
        return Path(old).absolute() == Path(new).absolute()
    is_worked_out = key == "task.class_weights" and new == "balanced" and old is not None
    return old == new or is_worked_out


def _is_free(key: str) -> bool:
    return key in _FREE or key.startswith(_FREE_GROUPS)


def _describe(changes: list[Change]) -> str:
    return ", ".join(f"{c['key']}={c['old']} (not {c['new']})" for c in changes[:5])
