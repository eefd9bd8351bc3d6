"""The files that say what a run was and how it ended."""

import contextlib
import importlib.metadata
import json
import math
import platform
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
import torch
from omegaconf import OmegaConf

from trainer import tree
from trainer.errors import ConfigError
from trainer.experiment.schema import Config
from trainer.experiment.stored import escaped
from trainer.output import replacing, writing

_PACKAGES = "placed-trainer numpy scipy numba torchmetrics hydra-core duckdb pyarrow scikit-learn"


def _finite_or_none(value: Any, _: tree.Path) -> Any:
    """JSON has no NaN."""
    return None if isinstance(value, float) and not math.isfinite(value) else value


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    text = json.dumps(tree.map_leaves(_finite_or_none, content), indent=2)
    with replacing(path) as partial:
        partial.write_text(text + "\n", encoding="utf-8")


def write_provenance(folder: Path, config: Config, facts: Mapping[str, Any]) -> None:
    """`config.yaml` and `run.json`: what it takes to reproduce the run."""
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    for name in _PACKAGES.split():
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    with replacing(folder / "config.yaml") as partial:
        OmegaConf.save(escaped(config.to_record()), partial)
    known = {"arguments": sys.argv[1:], "simulated": config.simulate, "versions": versions}
    write_json(folder / "run.json", {**known, **facts})


def remove_results(folder: Path) -> None:
    """They are of an earlier end of the run, and are written again at the next."""
    with writing(folder):
        for name in ("metrics.json", "placement.json", "job.json"):
            (folder / name).unlink(missing_ok=True)


@contextlib.contextmanager
def sole_writer(folder: Path) -> Iterator[None]:
    """The system drops the lock when the process dies, so a killed run never blocks its resume."""
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / ".lock").touch()  # filelock would take a refusal for another run's lock.
        try:
            held = filelock.FileLock(folder / ".lock").acquire(timeout=2)
        except filelock.Timeout:
            raise ConfigError(
                f"another run is writing to {folder}; wait for it, or choose another hydra.run.dir"
            ) from None
    with held:
        yield
