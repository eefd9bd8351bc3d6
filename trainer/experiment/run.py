"""From a resolved config to an outcome. Whatever can be refused is, before any data is read."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch.distributed as dist

from trainer.errors import ConfigError
from trainer.experiment import components
from trainer.experiment.data import check_data
from trainer.experiment.modes import run_here
from trainer.experiment.modes.inspection import inspect_checkpoint
from trainer.experiment.notices import show_notices
from trainer.experiment.outcome import Outcome
from trainer.experiment.schema import Config, parse
from trainer.experiment.stored import require_named
from trainer.parallel.launcher import in_job


def run(plain: Mapping[str, Any], folder: Path) -> Outcome:
    show_notices()
    config = parse(plain)
    if config.mode == "inspect":
        inspect_checkpoint(Path(str(config.checkpoint)))
        return Outcome()
    require_named(plain)
    _check_components(config)
    if config.is_distributed and not in_job():
        from trainer.experiment.ranks import launch

        return launch(config, folder)
    if not config.is_distributed and in_job():
        raise ConfigError(
            "a launcher started this process as a rank, but strategy=dp would train once in each; "
            "add strategy=ddp"
        )
    outcome = run_here(config, folder)
    if dist.is_initialized():
        dist.destroy_process_group()
    return outcome


def _check_components(config: Config) -> None:
    check_data(config.data)
    nodes: dict[str, Any] = {"task": config.task, "model": config.model}
    if config.mode == "train":
        nodes["optimizer"] = config.optimizer
        nodes |= {"scheduler": config.scheduler} if config.scheduler else {}
    for key, node in nodes.items():
        components.check_keys(node, key)
