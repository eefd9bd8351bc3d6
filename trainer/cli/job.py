"""What Hydra calls with each config that it has composed. Up to here, torch is not imported."""

import contextlib
from pathlib import Path
from typing import Any

import filelock
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from trainer.cli.loading import loading_torch
from trainer.experiment import spelling


class Failure(BaseException):
    """Carries its cause past Hydra, which would print a line of its own before ours."""


def job(composed: DictConfig) -> float | None:
    """Returns the monitored validation metric, for a sweeper to optimise."""
    hydra = HydraConfig.get()
    folder = Path(hydra.runtime.output_dir)
    if hydra.mode == RunMode.MULTIRUN:
        with loading_torch():
            from trainer.cli.running import run_in_sweep

        return run_in_sweep(composed, folder)
    try:
        unresolved: Any = OmegaConf.to_container(composed)
        spelling.check_config(unresolved)
        with loading_torch():
            from trainer.cli.running import run_alone

        return run_alone(composed, folder)
    except Exception as error:
        raise Failure from error
    finally:
        _remove_if_unused(folder)


def _remove_if_unused(folder: Path) -> None:
    """Hydra makes the folder before we can refuse the config."""
    with contextlib.suppress(OSError):
        if folder != Path.cwd() and {path.name for path in folder.iterdir()} <= {".lock"}:
            with filelock.FileLock(folder / ".lock", timeout=0):  # Not if another run has it.
                (folder / ".lock").unlink()
            folder.rmdir()
