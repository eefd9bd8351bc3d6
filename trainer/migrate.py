"""What earlier releases stored, turned into today's form as it is opened.

No other code knows that there were earlier releases. A step here adds and changes only plain data,
since a checkpoint's record of devices goes by the order of its tensors.
"""

import datetime
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainer.errors import CheckpointError

# Of what a checkpoint and a run's config hold. Release 0.1.0 stored no number, and counts as 1.
REVISION = 3
READER_VERSION = 6

Plain = dict[str, Any]
_OF_EVERY_RUN = {"model", "task", "progress", "loader", "random", "fingerprints"}
_ZONED_TIME = re.compile(r"(\d{4}-\d\d-\d\d \d\d:\d\d:\d\d)(\.\d+)?([+-]\d\d(?::?\d\d)?)")
_OF_THE_COMMAND = {"config", "reader", "sizes"}


def checkpoint(content: Plain, header: Mapping[str, Any], path: Path) -> None:
    """Change the content of a run's checkpoint in place. A user's own file is left as it is."""
    revision = _revision(header, path)
    if not content.keys() >= _OF_EVERY_RUN:
        return
    if content.keys() >= _OF_THE_COMMAND and {"version", "format"} <= set(content["reader"]):
        content["reader"] = reader_state(content["reader"])  # It has a number of its own.
    if content.keys() >= _OF_THE_COMMAND and "data" in content["config"]:
        content.setdefault("split_ends", _split_ends(content))
    content["progress"].setdefault("owes_evaluation", False)
    if content.keys() >= _OF_THE_COMMAND:
        _config(content["config"], revision)
    if revision >= 2:
        return
    _progress(content["progress"])
    content["loader"].pop("spares_single_rows", None)
    if average := content.get("__parts__", {}).get("average"):
        average["warm_up_steps"] = 0
    if content.keys() >= _OF_THE_COMMAND:
        content.setdefault("changes", [])
        content.setdefault("balanced_weights", _computed_weights(content["config"]["task"]))
        if content["config"]["data"]["_target_"] == "trainer.readers.TorchData":
            content["reader"].setdefault("classes", None)


def config_of_run(config: Plain, record: Path) -> None:
    """Change a run's `config.yaml` in place. `record` is the `run.json` beside it."""
    facts = json.loads(record.read_text(encoding="utf-8"))
    if "arguments" in facts and "versions" in facts:
        _config(config, _revision(facts, record))


def _revision(record: Mapping[str, Any], path: Path) -> int:
    revision = record.get("revision", 1)
    if revision > REVISION:
        raise CheckpointError(f"{path} is from a later release; upgrade placed-trainer")
    return revision


def _config(config: Plain, revision: int) -> None:
    """Give each key that an earlier config lacks the default of its own time."""
    data, model, task = (config.get(group) or {} for group in ("data", "model", "task"))
    if revision < 3 and data.get("_target_") == "trainer.readers.TableReader":
        data.setdefault("list_pooling", "sum")
    if revision >= 2:
        return
    data.pop("rules", None)  # The reader's state has what is left of it.
    data.setdefault("val_split", "random")
    data.setdefault("refit", True)
    data.setdefault("grow", False)
    if model.get("_target_") == "trainer.models.FactorizationMachine":
        model.setdefault("normalise", False)
    if task.get("_target_") == "trainer.tasks.ModelLoss":
        task.setdefault("shifted", False)


def _split_ends(content: Plain) -> list[int]:
    """Work out from the fingerprints how many rows were split, if any were held out."""
    found = content["fingerprints"]
    if content["config"]["data"].get("val") or not found.keys() >= {"training", "validation"}:
        return []
    return [found["training"]["shape"][0] + found["validation"]["shape"][0]]


def _computed_weights(task: Plain) -> list[float] | None:
    """Tell class weights that `balanced` computed by their digits, as early runs did not say."""
    weights = task.get("class_weights")
    is_computed = isinstance(weights, list) and any(round(each, 6) != each for each in weights)
    return weights if is_computed else None


def _progress(progress: Plain) -> None:
    progress.setdefault("earlier_history", [])
    progress.setdefault("earlier_scores", [])
    progress["start"], progress["start_is_trained"] = None, False
    if "best_step" not in progress:
        progress["best_step"] = _best_step(progress["history"], progress["scores"])
    sums = progress["train_sums"]
    for name in list(sums):
        if name != "loss" and not str(name).startswith("/"):  # All scalars shared one count.
            sums.setdefault(f"/count/{name}", sums["/count"])


def _best_step(history: list[Plain], scores: list[tuple[float, bool]]) -> int | None:
    """Find the step of the best score. The scores are those of the history's last rows."""
    if not scores:
        return int(history[-1]["step"]) if history else None
    values = [value for value, _ in scores]
    return int(history[values.index(min(values)) - len(values)]["step"])


def reader_state(stored: Mapping[str, Any]) -> Plain:
    """Convert a reader's `state_dict` of any version into a new one of today's."""
    if (version := stored.get("version", 0)) not in range(1, READER_VERSION + 1):
        raise CheckpointError(
            f"the saved reader has version {version!r}, but this release reads up to "
            f"{READER_VERSION}; use the release that wrote it, or a later one"
        )
    state = dict(stored)
    if version < 4:
        _reader_state_4(state)
    if version < 5:
        _reader_state_5(state)
    if version < 6 and state.get("format") == "table":
        state["terms"] = [_filled(each, {"averages": False}) for each in state.get("terms", ())]
    return state | {"version": READER_VERSION}


def _reader_state_4(state: Plain) -> None:
    has_first_rules = state.pop("rules", 1) == 1
    state["parses_label_lists"] = not has_first_rules
    if state.get("format") == "libsvm":
        state.setdefault("fields", None)
    if state.get("format") == "table":
        _table_state(state, has_first_rules)


def _reader_state_5(state: Plain) -> None:
    state |= {"screens_rows": False, "finds_queries": False, "left_out": []}
    if state.get("format") != "table":
        return
    is_of_parquet = state.get("separator") is None
    state["vectors"], state["spells_as_stored"] = [], is_of_parquet
    unchecked = {"in_utc": False, "keeps_case": False, "is_checked": False, "digits": 0}
    state["terms"] = [_filled(each, unchecked) for each in state.get("terms", ())]
    # Parquet's times were written in the machine's zone. A hashed one is taken to have been in UTC.
    for terms in state["terms"] if is_of_parquet else ():
        if terms["analyzer"] in ("category", "id", "multi"):
            vocabulary = terms["vocabulary"]
            has_zones = any(map(_ZONED_TIME.fullmatch, vocabulary))
            terms["respells"] |= has_zones
            terms["in_utc"] = has_zones or (terms["respells"] and not vocabulary)
            terms["vocabulary"] = list(map(_in_utc, vocabulary)) if has_zones else vocabulary


def _in_utc(term: str) -> str:
    if not (parts := _ZONED_TIME.fullmatch(term)):
        return term
    moment = datetime.datetime.fromisoformat(parts[1] + parts[3]).astimezone(datetime.UTC)
    return f"{moment.replace(tzinfo=None)}{parts[2] or ''}+0000"


def _table_state(state: Plain, has_first_rules: bool) -> None:
    state["keeps_backslashes"], state["joins_parquet_lists"] = not has_first_rules, has_first_rules
    state.setdefault("optional", [])
    state.setdefault("by_field", False)
    state.setdefault("buckets", [])
    of_numbers = {"empty": None, "is_log": False}
    state["numeric"] = [_filled(each, of_numbers) for each in state.get("numeric", ())]
    of_terms: Plain = {"separator": None, "empty": None, "nulls": [], "used_buckets": None}
    state["terms"] = [_filled(each, of_terms) for each in state.get("terms", ())]
    for terms in state["terms"]:
        terms["keeps_marks"] = not has_first_rules
        terms["respells"] = not has_first_rules


def _filled(stored: Plain, defaults: Plain) -> Plain:
    """Copy a dict, and add the defaults that it lacks at its end."""
    return stored | {key: value for key, value in defaults.items() if key not in stored}
