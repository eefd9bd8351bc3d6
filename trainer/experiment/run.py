"""From a resolved config to an outcome: here, on ranks that it starts, or as one rank of a job."""

import contextlib
import dataclasses
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch.distributed as dist

from trainer.errors import ConfigError
from trainer.experiment.inheritance import Given
from trainer.experiment.modes import run_here
from trainer.experiment.modes.inspection import inspect_checkpoint
from trainer.experiment.modes.job import from_rank_0
from trainer.experiment.notices import show_notices
from trainer.experiment.origin import find_origin
from trainer.experiment.outcome import Outcome
from trainer.experiment.schema import Config, parse
from trainer.experiment.settling import settle
from trainer.parallel import slurm
from trainer.parallel.membership import in_job

log = logging.getLogger("trainer")
_PLACING = ("device_ids", "strategy", "processes", "simulate")


def run(plain: Mapping[str, Any], folder: Path, given: Given, home: Path) -> Outcome:
    """Relative paths start at `home`, where the command was typed."""
    config = parse(plain)
    if config.is_distributed:
        slurm.adopt_ranks()
    show_notices()
    if config.mode == "inspect":
        inspect_checkpoint(home / str(config.checkpoint))
        return Outcome()
    if in_job():
        return _run_as_rank(plain, folder, given, home)

    with contextlib.chdir(home):
        config = settle(plain, folder, given, find_origin(config, folder))
    if config.is_distributed:
        from trainer.experiment.ranks import launch

        return launch(config, folder)
    if slurm.task_count() > 1:
        log.warning(
            f"srun started {slurm.task_count()} tasks, and each trains a model of its own. "
            "For one model, add strategy=ddp."
        )
    return run_here(config, folder)


def _run_as_rank(plain: Mapping[str, Any], folder: Path, given: Given, home: Path) -> Outcome:
    """Only rank 0 has the folder, so the config is settled once the ranks have met."""
    config = parse(plain)
    if not config.is_distributed:
        raise ConfigError(
            "a launcher started this process as a rank, but strategy=dp would train once in each; "
            "add strategy=ddp"
        )
    given = dataclasses.replace(given, keys=given.keys | {(key,) for key in _PLACING})

    def settle_together() -> Config:
        with contextlib.chdir(home):
            return settle(plain, folder, given, from_rank_0(lambda: find_origin(config, folder)))

    outcome = run_here(config, folder, settle_together)
    dist.destroy_process_group()
    return outcome
