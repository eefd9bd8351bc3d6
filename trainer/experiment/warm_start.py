"""`checkpoint=` in training: the new data is read as the checkpoint's own was."""

import logging
from collections.abc import Mapping
from typing import Any

from trainer import tree
from trainer.experiment import components
from trainer.experiment.schema import Config
from trainer.experiment.settling import Origin
from trainer.readers import Reader

log = logging.getLogger("trainer")


def encoding_to_keep(config: Config, origin: Origin | None) -> Mapping[str, Any] | None:
    """The reader's state to go by, or None if it is to be fitted."""
    if origin is None or config.checkpoint is None or config.data.refit:
        return None
    kind, state = components.locate(config.data.reader, "data"), origin.summary.get("reader")
    if not (state and isinstance(kind, type) and issubclass(kind, Reader)):
        return None
    if state.get("format") != kind.format:
        return None
    if not origin.is_resumed:
        keep_fitted_options(config, origin.summary, "To fit them again, set data.refit=true.")
    return state


def keep_fitted_options(config: Config, saved: Mapping[str, Any], advice: str = "") -> None:
    """The saved state overrides these, so the config must not claim otherwise."""
    own, before = config.data.reader, saved.get("config", {}).get("data", {})
    for key in getattr(components.locate(own, "data"), "fitted_options", ()):
        if before and (own.get(key) or None) != (before.get(key) or None) and key in own:
            log.warning(
                f"data.{key}={own[key]} is ignored, since the weights were trained on features "
                f"that were made another way. {advice}".strip()
            )
            del own[key]
            own |= {key: before[key]} if key in before else {}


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
    terms = [[t["column"], t["vocabulary"], t["weighting"]] for t in state.get("terms", ())]
    shared = [state.get("classes"), state.get("weighting"), state.get("hash_features")]
    return tree.map_leaves(plain, [*shared, state.get("index_base"), numbers, terms])
