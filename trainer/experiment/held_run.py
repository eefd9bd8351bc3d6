"""Trains within another program, and holds the run's folder in memory until it is saved."""

import gc
import json
import signal
import tempfile
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from trainer.checkpoint import archive
from trainer.checkpoint.folder import Checkpoints, read_mapped
from trainer.errors import ConfigError, Interrupted, TrainingError
from trainer.experiment.config.inheritance import Given
from trainer.experiment.config.resolve import Resolved, resolve
from trainer.experiment.config.stored import escaped, needing_trust
from trainer.experiment.job import Outcome, start_job, write_json
from trainer.experiment.trained import load_model
from trainer.experiment.training import train
from trainer.loop.faults import explaining_errors
from trainer.loop.progress import Progress
from trainer.placement import randomness
from trainer.readers.cache import caching_in
from trainer.utils.output import writing

# Runs draw from the process's generators, so two at once would not follow their seeds.
_one_at_a_time = threading.RLock()


class HeldRun:
    """The files of a run, by their paths within its folder, and its best `model` on the CPU.

    A pickle holds only the files, so a later release opens it as it would the folder.
    """

    def __init__(self, files: Mapping[str, bytes], allow: Sequence[str]) -> None:
        self._files, self._allow = files, allow
        with _one_at_a_time, randomness.preserved(), tempfile.TemporaryDirectory() as scratch:
            run = Checkpoints(Path(scratch))
            self._write(run.run)
            self.model = load_model(run.run, allow=allow)
            last = read_mapped(run.last)
            self.config, self.history = last["config"], Progress.of(last).history

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._files, self._allow)

    def save(self, folder: Path, train: Path | None) -> None:
        """Write the run's folder, with `train` on record as the file of its training rows."""
        self._write(folder)
        _record_source(folder, train)

    def _write(self, folder: Path) -> None:
        with writing(folder):
            for name, content in self._files.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(content)


def train_and_hold(
    plain: Mapping[str, Any], scratch: Path, shows_progress: bool
) -> tuple[HeldRun, Outcome]:
    """Train as the command would. All that is written goes under `scratch`."""
    run = Checkpoints(scratch / "run")
    config = resolve(plain, run.run, Given(frozenset(), frozenset()), None)
    if config.is_distributed:
        raise ConfigError(
            f"strategy={config.strategy} needs processes that only the command starts; for several "
            "GPUs in this process, leave it out and set device_ids"
        )
    if config.simulate == "shapes":
        raise ConfigError("simulate=shapes trains no model; leave it out, or use the command")
    resolved = Resolved(config, None, Path.cwd())
    try:
        with (
            _one_at_a_time,
            caching_in(scratch / "cache"),
            start_job(config, run.run, lambda: resolved, is_quiet=True) as job,
            explaining_errors(job.devices),
        ):
            outcome = train(job, shows_progress)
    except Interrupted as stop:
        if stop.signal == signal.SIGINT:  # It is to stop a notebook's cell, and not its kernel.
            raise KeyboardInterrupt from None
        raise
    if job.device_ids:
        gc.collect()  # A cycle may hold the GPUs' memory, and the claim on them.
    if not run.best.exists():
        raise TrainingError(
            f"trainer.max_time={config.trainer.max_time} ran out before any weights were chosen; "
            "raise it, or limit the run with trainer.max_steps"
        )
    return HeldRun(_files_of(run), list(needing_trust(plain).values())), outcome


def _files_of(run: Checkpoints) -> dict[str, bytes]:
    """Read the run's files, less a spare checkpoint and what is true only of this process."""
    run.previous.unlink(missing_ok=True)
    (run.run / ".lock").unlink(missing_ok=True)
    record = run.run / "run.json"
    write_json(record, json.loads(record.read_bytes()) | {"arguments": []})
    paths = filter(Path.is_file, run.run.rglob("*"))
    return {path.relative_to(run.run).as_posix(): path.read_bytes() for path in paths}


def _record_source(folder: Path, train: Path | None) -> None:
    """Replace `data.train`, which names a temporary file, in each record of the run's config."""
    for file in list(Checkpoints(folder).folder.glob("*.pt")):
        content = archive.read(file)
        content["config"]["data"]["train"] = train and str(train)
        archive.write(content, file)
    with writing(folder):
        OmegaConf.save(escaped(content["config"]), folder / "config.yaml")
