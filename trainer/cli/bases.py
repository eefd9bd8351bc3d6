"""The config that overrides apply to: the defaults, or the one saved with a run.

That lets `--cfg` and interpolations see the saved keys. `experiment.inheritance` has the last word.
"""

from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf

from trainer.checkpoint.folder import Checkpoints, best_file, read_newest, read_summary
from trainer.cli.arguments import Arguments, quoted
from trainer.errors import ConfigError
from trainer.experiment.inheritance import needed_for_inference
from trainer.experiment.schema import CONF
from trainer.experiment.stored import escaped, stored_config

SAVED_RUN = "saved_run"


def choose_base(arguments: Arguments) -> tuple[str, list[str]]:
    """The name of the primary config, and overrides to put before the user's."""
    resume, checkpoint = arguments.value("resume"), arguments.value("checkpoint")
    allowed = arguments.value("allow")
    allowed = allowed if isinstance(allowed, list) else []
    if resume not in (None, "auto"):
        path = Path(str(resume))
        saved = stored_config(read_newest(path, read_summary), path, allowed)
        run = Checkpoints.around(path)
        folder = [f"hydra.run.dir={quoted(str(run.run))}"] if run else []
        return _register(saved, arguments), folder
    if checkpoint is not None and arguments.value("mode") in ("evaluate", "predict"):
        for key in filter(arguments.sets, ("data.train", "data.val")):
            raise ConfigError(f"mode={arguments.value('mode')} does not read {key}; use data.test")
        path = best_file(Path(str(checkpoint)))
        saved = stored_config(read_summary(path), path, allowed)
        return _register(needed_for_inference(saved, arguments.value("mode")), arguments), []
    return "config", []


def _register(saved: dict[str, Any], arguments: Arguments) -> str:
    base: Any = OmegaConf.to_container(OmegaConf.load(CONF / "config.yaml"))
    for choice in base["defaults"]:
        if isinstance(choice, dict) and not (group := next(iter(choice))).startswith("override"):
            choice[group] = None
            if arguments.sets(group):  # Chosen anew, so nothing of the old choice may remain.
                saved.pop(group, None)
    if arguments.sets("device_ids") or arguments.sets("strategy"):
        saved.pop("processes", None)
    if arguments.value("processes"):
        saved.pop("device_ids", None)
    ConfigStore.instance().store(SAVED_RUN, base | escaped(saved))
    return SAVED_RUN
