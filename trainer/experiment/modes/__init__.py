"""Train, evaluate or predict in this process: all of a run, or one rank of it."""

from collections.abc import Callable
from pathlib import Path

from trainer.experiment.modes.inference import evaluate, predict
from trainer.experiment.modes.job import start_job
from trainer.experiment.modes.training import train
from trainer.experiment.outcome import Outcome
from trainer.experiment.schema import Config
from trainer.loop.faults import explaining_errors

_MODES = {"train": train, "evaluate": evaluate, "predict": predict}


def run_here(config: Config, folder: Path, settle: Callable[[], Config] | None = None) -> Outcome:
    """`settle` gives the final config, if that can be known only once the ranks have met."""
    with start_job(config, folder, settle) as job, explaining_errors(job.devices):
        return _MODES[config.mode](job)
