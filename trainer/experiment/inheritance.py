"""The keys that a run takes from a checkpoint, because the user did not set them."""

import copy
import dataclasses
import logging
from collections.abc import Iterator, Mapping
from typing import Any

from trainer import tree
from trainer.experiment.schema import DATA_KEYS
from trainer.experiment.stored import shipped_targets

log = logging.getLogger("trainer")
Plain = dict[str, Any]

GROUPS = ("data", "task", "model", "optimizer", "scheduler", "logger")
ABSENT = object()
_SHOWN = 8
# Further training does not inherit these. Losing any but the usual values is worth a warning.
_WAYS_TO_VALIDATE = (
    ("data", "val_split", ("stratified", "random")),
    ("trainer", "monitor", ("loss",)),
)


@dataclasses.dataclass(frozen=True)
class Given:
    """What the user has set: on the command line, in an experiment, or in files of their own."""

    keys: frozenset[tree.Path]
    groups: frozenset[str]  # Chosen, as by `model=mlp`, which sets none of that group's keys.
    in_sweep: bool = False

    def has(self, *key: str) -> bool:
        return any(path[: len(key)] == key for path in self.keys)


def flatten(node: Any, path: tree.Path = ()) -> Iterator[tuple[tree.Path, Any]]:
    """A list is one value, as it is to an override."""
    if isinstance(node, Mapping) and node:
        for key, child in node.items():
            yield from flatten(child, (*path, key))
    else:
        yield path, node


def for_resume(composed: Plain, saved: Plain, given: Given) -> Plain:
    saved = dict(saved)
    if given.has("device_ids") or given.has("strategy"):
        saved.pop("processes", None)
    drop_unfit_sharding(saved, {k: composed[k] for k in ("strategy", "shard") if given.has(k)})
    if given.has("processes") and composed.get("processes"):
        saved.pop("device_ids", None)
    return _merge(composed, saved | {"resume": composed["resume"]}, given)


def drop_unfit_sharding(saved: Plain, changes: Plain) -> None:
    """Resuming under another `strategy` or `shard` must not need the old one's keys unset."""
    if changes.get("strategy", "ddp") != "ddp":
        saved.pop("shard", None)
    if changes.get("shard", saved.get("shard")) != "all":
        saved.pop("shard_blocks", None)


def for_inference(composed: Plain, saved: Plain, given: Given) -> Plain:
    needed = needed_for_inference(saved, composed["mode"])
    needed["trainer"] = composed.get("trainer", {}) | needed["trainer"]
    return _merge(composed, composed | needed, given)


def needed_for_inference(saved: Plain, mode: str) -> Plain:
    """Neither the training data nor the training devices are."""
    task = dict(saved["task"])
    if mode == "predict":  # It computes no metric, so none needs trust.
        task.pop("metrics", None)
    return {
        "model": saved["model"],
        "task": task,
        "seed": saved["seed"],
        "data": saved["data"] | {"train": None, "val": None},
        "trainer": {"precision": saved["trainer"]["precision"]},
    }


def for_warm_start(composed: Plain, saved: Plain, given: Given) -> Plain:
    """Only what gives the weights their meaning: the reader, the model and the task."""
    base = composed | {"model": saved["model"]}
    left_out = (
        ("metrics", "target_mean", "target_scale") if composed["data"]["refit"] else ("metrics",)
    )
    task = {key: value for key, value in saved["task"].items() if key not in left_out}
    if task["_target_"] in (*shipped_targets(), composed["task"]["_target_"]):
        base["task"] = task
    if not saved["data"]["_target_"].endswith(".TorchData"):
        data = {key: value for key, value in composed["data"].items() if key in DATA_KEYS}
        if saved["data"]["_target_"] != composed["data"]["_target_"]:
            data |= dict.fromkeys(("train", "val", "test"))
        reader = {key: value for key, value in saved["data"].items() if key not in DATA_KEYS}
        input_form = {"layout": saved["data"]["layout"], "rules": saved["data"].get("rules", 1)}
        base["data"] = data | reader | input_form
    for group, key, usual in _WAYS_TO_VALIDATE:
        earlier = saved[group].get(key, usual[0])
        if earlier not in (*usual, composed[group].get(key)) and not given.has(group, key):
            log.warning(f"The checkpoint's run had {group}.{key}={earlier}; to keep that, set it.")
    return _merge(composed, base, given)


def _merge(composed: Plain, base: Plain, given: Given) -> Plain:
    merged = copy.deepcopy(base)
    for group in GROUPS:
        is_chosen = group in given.groups or given.has(group, "_target_")
        if is_chosen and _target(composed.get(group)) != _target(merged.get(group)):
            merged[group] = copy.deepcopy(composed.get(group))
    for path in sorted(given.keys, key=len):
        assign(merged, path, _look_up(composed, path))

    _tell_what_was_taken(composed, merged)
    return merged


def _tell_what_was_taken(composed: Plain, merged: Plain) -> None:
    taken = []
    for path, value in flatten(merged):
        own = _look_up(composed, path)
        if value != (None if own is ABSENT else own):
            taken.append(f"{tree.dotted(*path)}={value}")
    if taken:
        more = f", and {len(taken) - _SHOWN} more" if len(taken) > _SHOWN else ""
        log.info(f"Taken from the checkpoint: {' '.join(taken[:_SHOWN])}{more}")


def _target(node: Any) -> Any:
    return node.get("_target_") if isinstance(node, Mapping) else None


def _look_up(node: Any, path: tree.Path) -> Any:
    for key in path:
        if isinstance(node, list):  # An override such as model.hidden.0=8 sets the whole list.
            return node
        node = node.get(key, ABSENT) if isinstance(node, Mapping) else ABSENT
    return node


def assign(node: Any, path: tree.Path, value: Any) -> None:
    if isinstance(value, list):
        path = tuple(_before_index(path))
    for key in path[:-1]:
        if not isinstance(node.get(key), dict):
            if value is ABSENT:
                return
            node[key] = {}
        node = node[key]
    if value is ABSENT:
        node.pop(path[-1], None)
    else:
        node[path[-1]] = copy.deepcopy(value)


def _before_index(path: tree.Path) -> Iterator[Any]:
    for key in path:
        if str(key).isdigit():
            return
        yield key
