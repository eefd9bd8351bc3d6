"""`checkpoint=` in training: the new data is read as the checkpoint's own was."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from trainer import tree
from trainer.experiment import components
from trainer.experiment.origin import Origin
from trainer.experiment.schema import Config
from trainer.experiment.stored import stored_config
from trainer.readers import Reader

log = logging.getLogger("trainer")


def encoding_to_keep(config: Config, origin: Origin | None) -> Mapping[str, Any] | None:
    """The reader's state to go by, or None if it is to be fitted."""
    if origin is None or config.checkpoint is None:
        return None
    if config.data.refit and config.mode == "train":
        return None
    kind, state = components.locate(config.data.reader, "data"), origin.summary.get("reader")
    if not (state and isinstance(kind, type) and issubclass(kind, Reader)):
        return None
    return state if state.get("format") == kind.format else None


def keep_fitted_options(config: Config, origin: Origin) -> None:
    """A state that is kept overrides these, so the config must not claim otherwise."""
    if (state := encoding_to_keep(config, origin)) is None:
        return
    own, saved = config.data.reader, origin.summary["config"]["data"]
    advice = " To fit them again, set data.refit=true." if config.mode == "train" else ""
    keys = list(getattr(components.locate(own, "data"), "fitted_options", ()))
    if config.data.grow:  # Then it says which new terms are added.
        keys = [key for key in keys if key != "min_count"]
    if _only_reorders(own.get("classes"), state["classes"]):
        keys.append("classes")
    for key in keys:
        if key in own and (own[key] or None) != (saved.get(key) or None):
            log.warning(
                f"data.{key}={own.pop(key)} is ignored, since the weights were trained "
                f"without it.{advice}"
            )
            if key in saved:
                own[key] = _as_data(saved[key], key)
    if config.data.rules not in (rules := state.get("rules", 1), saved.get("rules", 1)):
        log.warning(f"data.rules={config.data.rules} is ignored: the encoding has {rules}.{advice}")
        config.data.rules = rules


def _only_reorders(stated: Any, saved: Any) -> bool:
    if not isinstance(stated, list) or saved is None:
        return False
    new, old = ([str(each) for each in names] for names in (stated, np.asarray(saved).tolist()))
    return new != old and sorted(new) == sorted(old)


def _as_data(value: Any, key: str) -> Any:
    """It comes from the checkpoint, so it may name no code."""
    return stored_config({"config": {"data": {key: value}}}, Path())["data"][key]


def warn_if_meaning_changed(state: Mapping[str, Any], origin: Origin | None) -> None:
    """For a run that has fitted its reader anew."""
    if origin is None or origin.is_resumed or not origin.summary.get("reader"):
        return
    if _meaning(state) != _meaning(origin.summary["reader"]):
        log.warning(
            "This data's features or classes are not numbered and scaled as the checkpoint's were, "
            "so its weights do not mean here what they meant there."
        )


def _meaning(state: Mapping[str, Any]) -> Any:
    """What decides a column's content, as plain data. The rest of a state serves only notices."""

    def plain(leaf: Any, _: tree.Path) -> Any:
        return leaf.tolist() if hasattr(leaf, "tolist") else leaf

    numbers = [[n["column"], n["mean"], n["deviation"]] for n in state.get("numeric", ())]
    numbers += [[each["column"], each["edges"]] for each in state.get("buckets", ())]
    terms = [[t["column"], t["vocabulary"], t["weighting"]] for t in state.get("terms", ())]
    shared = [state.get("classes"), state.get("weighting"), state.get("hash_features")]
    is_divided = state.get("hash_features") and state.get("by_field")
    own = [state.get("index_base"), state.get("fields"), bool(is_divided)]
    return tree.map_leaves(plain, [*shared, *own, numbers, terms])
