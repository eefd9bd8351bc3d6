"""Train, evaluate or predict in this process: all of a run, or one rank of it."""

from pathlib import Path

from trainer.experiment.modes.inference import evaluate, predict
from trainer.experiment.modes.job import start_job
from trainer.experiment.modes.training import train
from trainer.experiment.outcome import Outcome
from trainer.experiment.schema import Config

_MODES = {"train": train, "evaluate": evaluate, "predict": predict}


def run_here(config: Config, folder: Path) -> Outcome:
    with start_job(config, folder) as job:
        return _MODES[config.mode](job)
