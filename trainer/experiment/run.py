"""From a composed config to an outcome: here, on ranks that it starts, or as one rank of a job."""

import contextlib
import dataclasses
import logging
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch.distributed as dist

from trainer.errors import ConfigError
from trainer.experiment.config.inheritance import Given
from trainer.experiment.config.resolve import Resolved, find_origin, resolve
from trainer.experiment.config.schema import Config, parse
from trainer.experiment.exporting import export, on_the_cpu
from trainer.experiment.inference import evaluate, inspect_checkpoint, predict
from trainer.experiment.job import Outcome, from_rank_0, start_job
from trainer.experiment.sizing import size_up
from trainer.experiment.training import train
from trainer.loop.faults import explaining_errors
from trainer.parallel import launcher
from trainer.parallel.membership import global_rank, in_job
from trainer.utils.notices import show_notices

log = logging.getLogger("trainer")
_MODES = {"train": train, "evaluate": evaluate, "predict": predict, "export": export}
_PLACING = ("device_ids", "gpus", "strategy", "processes", "simulate")


def run(plain: Mapping[str, Any], folder: Path, given: Given, home: Path) -> Outcome:
    """Resolve the config and run it. Relative paths start at `home`, the command's folder."""
    typed = parse(plain)
    if typed.is_distributed:
        launcher.adopt_srun_ranks()
    show_notices(global_rank())
    if typed.mode == "inspect":
        inspect_checkpoint(home / str(typed.checkpoint))
        return Outcome()

    if typed.simulate != "shapes":
        return _run(typed, plain, folder, given, home)
    if typed.mode != "train" or typed.resume is not None:
        raise ConfigError("simulate=shapes sizes up a new run; leave mode and resume out")
    with tempfile.TemporaryDirectory() as scratch:  # It is to leave nothing that looks like a run.
        return _run(typed, plain, Path(scratch), given, home)


def _run(
    typed: Config, plain: Mapping[str, Any], folder: Path, given: Given, home: Path
) -> Outcome:
    def resolved(given: Given) -> Resolved:
        with contextlib.chdir(home):
            origin = from_rank_0(lambda: find_origin(typed, folder))
            return Resolved(resolve(plain, folder, given, origin), origin, home)

    if in_job():  # Only rank 0 has the folder, so the config is resolved once the ranks have met.
        if not typed.is_distributed:
            raise ConfigError(
                "a launcher started this process as a rank, but strategy=dp would train once in "
                "each; add strategy=ddp"
            )
        placed = dataclasses.replace(given, keys=given.keys | {(key,) for key in _PLACING})
        outcome = run_here(typed, folder, lambda: resolved(placed))
        dist.destroy_process_group()
        return outcome

    final = resolved(given)
    if final.config.mode == "export":
        final = final._replace(config=on_the_cpu(final.config))
    if final.config.is_distributed:
        from trainer.experiment.ranks import launch

        return launch(final, folder)
    if launcher.srun_task_count() > 1:
        log.warning(
            f"srun started {launcher.srun_task_count()} tasks, and each trains a model of its own. "
            "For one model, add strategy=ddp."
        )
    return run_here(final.config, folder, lambda: final)


def run_here(placing: Config, folder: Path, resolved: Callable[[], Resolved]) -> Outcome:
    """Run all of a job, or one rank of it. `placing` gives the devices, which come first."""
    with start_job(placing, folder, resolved) as job, explaining_errors(job.devices):
        return size_up(job) if job.config.simulate == "shapes" else _MODES[job.config.mode](job)
