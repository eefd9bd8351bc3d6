"""The keys that a run takes from a checkpoint, because the user did not set them."""

import copy
import dataclasses
import logging
from collections.abc import Iterator, Mapping
from typing import Any

from trainer.experiment.config.schema import DATA_KEYS, GROUPS, shipped_targets
from trainer.experiment.data import named_sets
from trainer.placement.parts import gpus_in, read_place
from trainer.utils import tree

log = logging.getLogger("trainer")
Plain = dict[str, Any]

ABSENT = object()
PLACEMENT_KEYS = "device_ids", "processes", "strategy", "shard", "place", "gpus.count", "gpus.free"
_SHOWN = 8


@dataclasses.dataclass(frozen=True)
class Given:
    """What the user has set: on the command line, in an experiment, or in files of their own."""

    keys: frozenset[tree.Path]
    groups: frozenset[str]  # Chosen, as by `model=mlp`, which sets none of that group's keys.
    in_sweep: bool = False

    def has(self, *key: str) -> bool:
        return any(path[: len(key)] == key for path in self.keys)


def flatten(node: Any, path: tree.Path = ()) -> Iterator[tuple[tree.Path, Any]]:
    """Yield the path and value of each key. A list is one value, as it is to an override."""
    if isinstance(node, Mapping) and node:
        for key, child in node.items():
            yield from flatten(child, (*path, key))
    else:
        yield path, node


def for_resume(composed: Plain, saved: Plain, given: Given) -> Plain:
    """A resumed run keeps every key that the user has not set."""
    changes = {key: composed.get(key) for key in PLACEMENT_KEYS if given.has(*key.split("."))}
    base = without_unfit_placement(saved, changes) | {"resume": composed["resume"]}
    return _merge(composed, base, given)


def without_unfit_placement(saved: Plain, changes: Plain) -> Plain:
    """Drop the saved keys that would contradict those `PLACEMENT_KEYS` that the user has set."""
    picks = "gpus.count" in changes or "gpus.free" in changes
    is_unfit = {
        "processes": "device_ids" in changes or "strategy" in changes or picks,
        "device_ids": bool(changes.get("processes")) or picks,
        "gpus": changes.get("device_ids") is not None or bool(changes.get("processes")),
        "shard": changes.get("strategy", "ddp") != "ddp" or bool(changes.get("place")),
        "place": "place" in changes
        or bool(changes.get("shard") or (changes and _names_gpus(saved))),
    }
    kept = {key: value for key, value in saved.items() if not is_unfit.get(key)}
    if changes.get("shard", kept.get("shard")) != "all":
        kept.pop("shard_blocks", None)
    return kept


def _names_gpus(saved: Plain) -> bool:
    """Whether its `place` holds only for the GPUs that the run had."""
    return bool(gpus_in(read_place(saved.get("place"))))


def for_inference(composed: Plain, saved: Plain, given: Given) -> Plain:
    needed = needed_for_inference(saved, composed["mode"])
    if given.has("place") or composed.get("shard"):
        del needed["place"]
    needed["trainer"] = composed.get("trainer", {}) | needed["trainer"]
    return _merge(composed, composed | needed, given)


def needed_for_inference(saved: Plain, mode: str) -> Plain:
    """Keep what scoring needs of a saved config, which is neither the training data nor devices."""
    task = dict(saved["task"])
    if mode != "evaluate":  # It computes no metric, so none needs trust.
        task.pop("metrics", None)
    data = saved["data"] | {"train": None, "val": None}
    if mode == "export" and not isinstance(data.get("test"), Mapping):  # The file may be gone.
        data["test"] = None
    return {
        "model": saved["model"],
        "task": task,
        "seed": saved["seed"],
        "place": None if _names_gpus(saved) else saved.get("place"),  # A table may fit no GPU.
        "data": data,
        "trainer": {"precision": saved["trainer"]["precision"]},
    }


def for_warm_start(composed: Plain, saved: Plain, given: Given) -> Plain:
    """The model goes on as it was read, trained and judged. The data and the limits are new."""
    kept = ("model", "optimizer", "param_groups", "optimizers", "seed")  # It draws the split.
    base = composed | {key: saved[key] for key in kept if key in saved}
    base["data"] = _data_to_go_on(composed["data"], saved["data"])
    if saved["task"]["_target_"] in (*shipped_targets(), composed["task"]["_target_"]):
        base["task"] = _task_to_go_on(composed, saved, given)
        if not given.has("trainer", "monitor") and not _chosen_anew("task", composed, saved, given):
            base["trainer"] = composed["trainer"] | _monitor_to_go_on(composed, saved)
    if _chosen_anew("optimizer", composed, saved, given):  # Their options were the old class's.
        base["param_groups"] = composed["param_groups"]
    return _merge(composed, base, given)


def _data_to_go_on(composed: Plain, saved: Plain) -> Plain:
    split = {key: saved[key] for key in ("val_split", "val_fraction")}
    data = {key: value for key, value in composed.items() if key in DATA_KEYS}
    if saved["_target_"] != composed["_target_"]:
        data |= dict.fromkeys(("train", "val", "test"))
    reader = {key: value for key, value in saved.items() if key not in DATA_KEYS}
    return data | reader | split | {"layout": saved["layout"]}


def _task_to_go_on(composed: Plain, saved: Plain, given: Given) -> Plain:
    """Keep the saved task, but of its metrics only the monitored one, as each may need trust."""
    task = dict(saved["task"])
    if composed["data"]["refit"]:
        task = {k: v for k, v in task.items() if k not in ("target_mean", "target_scale")}
    metrics = task.pop("metrics", None) or {}
    _, monitored = _set_and_metric(saved)
    needed = {name: each for name, each in metrics.items() if monitored.startswith(name)}
    return task | {"metrics": needed} if needed and not given.has("trainer", "monitor") else task


def _monitor_to_go_on(composed: Plain, saved: Plain) -> Plain:
    (name, metric), sets = _set_and_metric(saved), named_sets(composed["data"]["val"])
    if sets and name not in sets:  # Only the loss is known for all sets together.
        return {}
    monitor = f"{name}/{metric}" if sets else metric
    return {"monitor": monitor, "direction": saved["trainer"]["direction"]}


def _set_and_metric(saved: Plain) -> tuple[str, str]:
    """Split a monitor such as `new/accuracy` into its set, which may be empty, and its metric."""
    name, _, metric = saved["trainer"]["monitor"].removeprefix("val_").rpartition("/")
    return name, metric


def _chosen_anew(group: str, composed: Plain, base: Plain, given: Given) -> bool:
    is_chosen = group in given.groups or given.has(group, "_target_")
    return is_chosen and _target(composed.get(group)) != _target(base.get(group))


def _merge(composed: Plain, base: Plain, given: Given) -> Plain:
    merged = copy.deepcopy(base)
    for group in GROUPS:
        if _chosen_anew(group, composed, base, given):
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
