"""One job that Hydra has composed: a whole run, or one run of a sweep."""

import contextlib
import math
import shlex
import sys
import traceback
from pathlib import Path
from typing import Any

import filelock
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from trainer.checkpoint.folder import Checkpoints
from trainer.cli.arguments import quoted
from trainer.cli.sweep import record_job
from trainer.errors import ConfigError, Interrupted, TrainerError
from trainer.experiment.outcome import Outcome
from trainer.experiment.run import run
from trainer.experiment.stored import escaped, own_code
from trainer.parallel.launcher import global_rank

_DIRECTIONS = {"minimize": "min", "maximize": "max"}


class Failure(BaseException):
    """Carries its cause past Hydra, which would print a line of its own before ours."""


def job(composed: DictConfig) -> float | None:
    """Returns the monitored validation metric, for a sweeper to optimise."""
    hydra = HydraConfig.get()
    folder = Path(hydra.runtime.output_dir)
    if hydra.mode != RunMode.MULTIRUN:
        try:
            return _run(composed, folder).score
        except Exception as error:
            raise Failure from error
        finally:
            _remove_if_unused(folder)
    goal = getattr(hydra.sweeper.get("direction"), "name", None)  # Only Optuna's has one.
    try:
        outcome = _run(composed, folder)
        direction = outcome.monitor.direction if outcome.monitor else None
        if goal and direction != _DIRECTIONS[goal]:
            raise ConfigError(
                f"hydra.sweeper.direction={goal}, but the run's goal is "
                f"{outcome.monitor or 'none'}; make the two agree, and keep some validation data"
            )
    except Exception as error:
        # Optuna would give up the whole sweep at an exception, so a failure is the worst score.
        is_mistake = isinstance(error, TrainerError)
        print(f"Error: {error}" if is_mistake else traceback.format_exc(), file=sys.stderr)
        record_job(folder, hydra.overrides.task, None, error)
        return -math.inf if goal == "maximize" else math.inf
    record_job(folder, hydra.overrides.task, outcome, None)
    return outcome.score


def _run(composed: DictConfig, folder: Path) -> Outcome:
    # Looked for before resolving, or a key that refers to it would take the blame.
    if missing := sorted(
        OmegaConf.missing_keys(OmegaConf.create(escaped(OmegaConf.to_container(composed))))
    ):
        raise ConfigError(f"{missing[0]} is not set; add {missing[0]}=VALUE")
    plain: Any = OmegaConf.to_container(composed, resolve=True)
    try:
        return run(plain, folder)
    except Interrupted:
        if global_rank() == 0 and Checkpoints(folder).can_resume():
            named = [f"{key}={path}" for key, path in own_code(plain).items()]
            command = shlex.join(
                ["python", "-m", "trainer", f"resume={quoted(str(folder))}", *named]
            )
            print(f"Stopped by a signal. Continue with:\n  {command}", file=sys.stderr)
        raise


def _remove_if_unused(folder: Path) -> None:
    """Hydra makes the folder before we can refuse the config."""
    with contextlib.suppress(OSError):
        if folder != Path.cwd() and {path.name for path in folder.iterdir()} <= {".lock"}:
            with filelock.FileLock(folder / ".lock", timeout=0):  # Not if another run has it.
                (folder / ".lock").unlink()
            folder.rmdir()
