"""Settings that a resume changes. They are recorded, or undone where that would mislead."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainer.errors import ConfigError
from trainer.experiment.config import components
from trainer.experiment.config.inheritance import ABSENT, assign, flatten
from trainer.experiment.config.schema import Config, parse, with_options
from trainer.experiment.data import named_sets
from trainer.loop.progress import Progress
from trainer.utils import tree

log = logging.getLogger("trainer")
Change = dict[str, Any]  # The `key`, its `old` and `new` values, and the `step` before the new.

_NOT_SETTINGS = ("resume", "allow")
# These leave the weights as they are, within rounding. The data itself has its fingerprint.
_FREE = (
    *("device_ids", "strategy", "processes", "simulate", "data_dir", "top_labels"),
    *("shard", "shard_blocks", "place"),
    *("data.train", "data.val", "data.test", "data.resident", "data.keep", "data.num_workers"),
    *(
        "trainer.checkpoint_every",
        "trainer.compile",
        "trainer.backend",
        "trainer.cuda_graph",
        "logger",
        "callbacks",
    ),
    *("trainer.collective_timeout", "trainer.shutdown_timeout", "trainer.max_time"),
    *("trainer.sanity_batches", "trainer.keep_best", "trainer.save_frozen_once"),
    *("trainer.deterministic", "trainer.check_shards", "trainer.micro_batch", "trainer.profile"),
)
_FREE_GROUPS = ("gpus.", "place.", "vars.", "logger.", "callbacks.", "task.metrics", "data.test.")
_LIMITS = {  # By the reason for stopping that each gives.
    "max_epochs": "trainer.max_epochs",
    "max_steps": "trainer.max_steps",
    "early_stopping": "trainer.patience",
}


def all_changes(config: Config, resumed: Mapping[str, Any]) -> list[Change]:
    """List the settings that resumes have changed. Changes with no step between them are joined."""
    if "config" not in resumed:
        return []
    step, earlier = resumed["step"], resumed["changes"]
    stored = {key: value for key, value in resumed["config"].items() if hasattr(config, key)}
    old, new = _settings(parse(with_options(stored))), _settings(config)
    old |= {change["key"]: change["old"] for change in earlier if change["step"] == step}
    if new.get("task.class_weights") == "balanced":
        new["task.class_weights"] = resumed["balanced_weights"] or "balanced"
    latest = [
        {"step": step, "key": key, "old": old.get(key), "new": new.get(key)}
        for key in old | new
        if key not in _NOT_SETTINGS and not _are_same(key, old.get(key), new.get(key))
    ]
    return [change for change in earlier if change["step"] < step] + latest


def undo_untrue_changes(
    config: Config, resumed: Mapping[str, Any], folder: Path, in_sweep: bool
) -> dict[str, Any] | None:
    """Undo or refuse changes that would put a result on record under settings that did not make it.

    Returns the config with the old settings back, or None if it can stay as it is.
    """
    progress = Progress.of(resumed)
    latest = [each for each in all_changes(config, resumed) if each["step"] == progress.step]
    if own := [change["key"] for change in latest if change["key"].startswith("vars.")]:
        log.warning(
            f"{own[0]} has changed, but a run saves values and not interpolations. A key that was "
            "computed from it follows only if this command or its experiment sets that key again."
        )
    limits_shape = progress.has_passed_a_limit(config.trainer) or _schedules_by_length(config)

    def shapes_weights(key: str) -> bool:
        return limits_shape if key in _LIMITS.values() else not _is_free(key, config)

    untrue = [change for change in latest if shapes_weights(change["key"])]
    if untrue and in_sweep:
        raise ConfigError(
            f"{folder} holds a run with {_describe(untrue)}. A sweep does not go on with other "
            "settings; give it another hydra.sweep.dir"
        )
    if any(change["key"] == "checkpoint" and change["new"] for change in untrue):
        raise ConfigError(
            f"checkpoint={config.checkpoint} would start a new run, but resume= goes on with the "
            f"one in {folder}. Leave one of them out, or choose another hydra.run.dir."
        )
    reason = progress.limit_reached(config.trainer)
    if not untrue or reason is None:
        return None
    restored = _undone(config, untrue)
    own_reason = progress.limit_reached(parse(restored).trainer)
    if own_reason is None:  # It was stopped short of its limits.
        restored["trainer"]["max_steps"] = progress.step
    log.warning(
        f"The run ended at step {progress.step:,} with {_describe(untrue)}, and has no step left "
        "to take, so it keeps those settings and their result. To train on, raise "
        f"{_LIMITS[own_reason or reason]}; for a new run, choose another hydra.run.dir and set "
        "resume=null."
    )
    return restored


def _undone(config: Config, changes: list[Change]) -> dict[str, Any]:
    plain = config.to_plain()
    added = [change for change in changes if change["old"] is None]
    for change in added:
        assign(plain, tuple(change["key"].split(".")), ABSENT)
    for change in (change for change in changes if change not in added):
        assign(plain, tuple(change["key"].split(".")), change["old"])
    return {key: value for key, value in plain.items() if value != {}}


def _schedules_by_length(config: Config) -> bool:
    """Whether the limits set the learning rate of every step, as under a cosine schedule."""
    own = [each.get("scheduler") for each in config.optimizers.values() if isinstance(each, dict)]
    return any(
        "total_steps" in components.parameters_of(components.locate(node, "scheduler"))
        for node in (config.scheduler, *own)
        if isinstance(node, dict) and node.get("total_steps") is None
    )


def _settings(config: Config) -> dict[str, Any]:
    return {tree.dotted(*path): value for path, value in flatten(config.to_record()) if value != {}}


def _are_same(key: str, old: Any, new: Any) -> bool:
    if key == "checkpoint" and old and new:
        return Path(old).absolute() == Path(new).absolute()
    return old == new


def _is_free(key: str, config: Config) -> bool:
    if key in (f"data.val.{name}" for name in named_sets(config.data.val)):
        return True
    return key in _FREE or key.startswith(_FREE_GROUPS)


def _describe(changes: list[Change]) -> str:
    return ", ".join(f"{c['key']}={c['old']} (not {c['new']})" for c in changes[:5])
