"""Running a job that Hydra has composed, alone or in a sweep, and recording how it ended."""

import math
import shlex
import sys
import traceback
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from trainer.checkpoint.folder import Checkpoints
from trainer.cli import local_gpus
from trainer.cli.arguments import allowing, quoted
from trainer.cli.given import typed_overrides, what_was_given
from trainer.cli.job import as_of_today
from trainer.cli.sweep_table import JobFile
from trainer.errors import ConfigError, Interrupted, TrainerError
from trainer.experiment.defaults import completed
from trainer.experiment.outcome import Outcome
from trainer.experiment.redaction import without_secrets
from trainer.experiment.run import run
from trainer.experiment.stored import escaped, needing_trust
from trainer.output import printable
from trainer.parallel.membership import global_rank

_DIRECTIONS = {"minimize": "min", "maximize": "max"}


def run_alone(composed: DictConfig, folder: Path) -> float | None:
    file = JobFile(folder, typed_overrides(HydraConfig.get()), None)
    return _run_on_record(composed, file).score


def run_in_sweep(composed: DictConfig, folder: Path) -> float | None:
    hydra = HydraConfig.get()
    local_gpus.restore(hydra.launcher.get("gpus_per_node"))
    sweep_folder = Path(hydra.runtime.cwd, hydra.sweep.dir)
    goal = getattr(hydra.sweeper.get("direction"), "name", None)  # Only Optuna's has one.
    worst = -math.inf if goal == "maximize" else math.inf
    try:
        file = JobFile(folder, typed_overrides(hydra), sweep_folder)
        score = _run_on_record(composed, file, goal).score
        return worst if goal and score is None else score
    except Exception as error:
        # Optuna would give up the whole sweep at an exception, so a failure is the worst score.
        is_mistake = isinstance(error, TrainerError)
        print(
            printable(f"Error: {error}") if is_mistake else printable(traceback.format_exc()),
            file=sys.stderr,
        )
        return worst


def _run_on_record(composed: DictConfig, file: JobFile, goal: str | None = None) -> Outcome:
    try:
        outcome = _run(composed, file.path.parent)
        direction = outcome.monitor.direction if outcome.monitor else None
        if goal and outcome.is_finished and direction != _DIRECTIONS[goal]:
            raise ConfigError(
                f"hydra.sweeper.direction={goal}, but the run's goal is "
                f"{outcome.monitor or 'none'}; make the two agree, and keep some validation data"
            )
    except (SystemExit, KeyboardInterrupt):
        file.record(None, "stopped by a signal")
        raise
    except Exception as error:
        lines = printable(str(error)).strip().splitlines() or [type(error).__name__]
        file.record(None, lines[-1])
        raise
    is_too_early = not outcome.is_finished and outcome.score is None
    file.record(outcome, "no score by trainer.max_time" if is_too_early else None)
    return outcome


def _run(composed: DictConfig, folder: Path) -> Outcome:
    # Looked for before resolving, or a key that refers to it would take the blame.
    if missing := sorted(
        OmegaConf.missing_keys(OmegaConf.create(escaped(OmegaConf.to_container(composed))))
    ):
        raise ConfigError(f"{missing[0]} is not set; add {missing[0]}=VALUE")
    hydra = HydraConfig.get()
    whole = OmegaConf.create(completed(as_of_today(composed)))
    plain: Any = OmegaConf.to_container(whole, resolve=True)
    may_inherit = plain.get("resume") is not None or plain.get("checkpoint") is not None
    given = what_was_given(hydra, looks_in_files=may_inherit)
    try:
        outcome = run(plain, folder, given, Path(hydra.runtime.cwd))
    except Interrupted:
        _say_how_to_continue("Stopped by a signal", plain, folder)
        raise
    if not outcome.is_finished:
        _say_how_to_continue("The run is saved, but not finished", plain, folder)
    return outcome


def _say_how_to_continue(news: str, plain: dict[str, Any], folder: Path) -> None:
    if global_rank() == 0 and Checkpoints(folder).can_resume():
        named = allowing([*needing_trust(without_secrets(plain)).values(), *plain.get("allow", ())])
        command = shlex.join(["python", "-m", "trainer", f"resume={quoted(str(folder))}", *named])
        print(f"{news}. Continue with:\n  {command}", file=sys.stderr)
