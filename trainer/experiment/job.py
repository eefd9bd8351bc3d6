"""What every mode shares: its devices, its folder, and the records of its start and end."""

import contextlib
import dataclasses
import importlib.metadata
import json
import logging
import math
import platform
import re
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from omegaconf import OmegaConf
from torch import nn

from trainer import migrate
from trainer.checkpoint.folder import Checkpoints, LockedFolder, best_file, sole_writer
from trainer.checkpoint.storage import read_on_host
from trainer.errors import CheckpointError
from trainer.experiment.config.resolve import Origin, Resolved, require_same_origin
from trainer.experiment.config.schema import Config
from trainer.experiment.config.stored import escaped
from trainer.experiment.data import summary
from trainer.experiment.devices import (
    Traffic,
    is_rehearsed,
    placement_report,
    plan_rows,
    rehearsal,
    show_placement,
    with_backends,
    with_parts,
)
from trainer.loop import Trainer
from trainer.loop.devices import take_devices
from trainer.loop.progress import Monitor
from trainer.parallel.launcher import join
from trainer.parallel.membership import global_rank
from trainer.parallel.strategies import strategy_named
from trainer.placement import device_guard, randomness
from trainer.placement.devices import CPU
from trainer.placement.parts import read_place
from trainer.reporting.tables import show_table
from trainer.sparse import SparseDataset
from trainer.tasks import Task
from trainer.utils import tree
from trainer.utils.output import replacing, writing
from trainer.utils.redaction import hidden_in, secret_keys

log = logging.getLogger("trainer")
_PACKAGES = "placed-trainer numpy scipy numba torchmetrics hydra-core pyarrow scikit-learn"


@dataclasses.dataclass
class Job:
    config: Config
    origin: Origin | None
    home: Path
    folder: Path
    devices: list[torch.device]  # Of this process.
    device_ids: list[int] | None  # Of the whole run, once any have been picked.
    plan: list[dict[str, str]]
    traffic: Traffic | None
    locked: LockedFolder | None = None  # On rank 0.
    is_quiet: bool = False  # Whether it prints no table and draws no curves.

    @property
    def writes(self) -> bool:
        return global_rank() == 0

    def make_trainer(self, model: nn.Module, task: Task, **options: Any) -> Trainer:
        config, settings = self.config, dataclasses.asdict(self.config.trainer)
        if config.simulate and settings["compile"]:
            log.warning("torch.compile is not rehearsed; going on uncompiled.")
            settings["compile"] = False
        for key in ("strategy", "shard", "shard_blocks", "place"):
            options[key] = getattr(config, key)
        return Trainer(model, task, device_ids=self.device_ids, **options, **settings)

    def read_checkpoint(self, needed: str) -> dict[str, Any]:
        """Read the file of `checkpoint=`, which must have the `needed` entry."""
        path = str(self.config.checkpoint)
        content = read_on_host(best_file(Path(path)))[0]
        if needed not in content:
            raise CheckpointError(f"checkpoint={path} has no {needed!r} entry; give one from a run")
        return content

    def record_provenance(self, datasets: Mapping[str, Any], **more: Any) -> None:
        if self.writes:
            data = {part: _facts(part, dataset) for part, dataset in datasets.items()}
            facts = {"git": _git_state(self.home), "devices": self.plan, "data": data, **more}
            _write_provenance(self.folder, self.config, facts)

    def finish(self, trainer: Trainer, loaders: Sequence[Any], metrics: dict[str, Any]) -> None:
        placement = placement_report(trainer, loaders, self.traffic)
        if not self.writes:
            return
        write_json(self.folder / "placement.json", placement)
        if metrics:
            write_json(self.folder / "metrics.json", metrics)
        if self.is_quiet:
            return
        show_placement(placement)
        if rows := _row_for_each_set(metrics):
            show_table(rows)
        print(f"Run folder: {self.folder}")


@contextlib.contextmanager
def start_job(
    config: Config, folder: Path, resolved: Callable[[], Resolved], is_quiet: bool = False
) -> Iterator[Job]:
    """Take the devices of `config`, meet the other ranks, and lock the folder."""
    with contextlib.ExitStack() as stack:
        simulation = stack.enter_context(rehearsal(config))
        kind, parts = strategy_named(config.strategy), read_place(config.place)
        reservation = take_devices(kind, config.device_ids, config.gpus, parts)
        devices = reservation.devices
        ids = config.device_ids if config.is_distributed and reservation.ids else reservation.ids
        stack.enter_context(device_guard(devices[0]))
        if config.is_distributed:
            join(devices[0], config.trainer.collective_timeout)
        plan = _plan_of_all_ranks(devices) if config.is_distributed else plan_rows(devices, None)
        config, origin, home = resolved()
        # A checkpoint may have chosen these.
        plan = with_backends(with_parts(plan, config.place), config.trainer.gpu_backend)
        traffic = Traffic(simulation) if simulation else None
        job = Job(config, origin, home, folder, devices, ids, plan, traffic, is_quiet=is_quiet)
        if job.writes:
            job.locked = stack.enter_context(sole_writer(folder))
            if config.resume is None:
                Checkpoints(folder).require_unused()
            elif config.resume == "auto" or Checkpoints(folder).holds(Path(config.resume)):
                require_same_origin(origin, config, folder)
            for path, _ in secret_keys(config.to_plain()):
                log.info(
                    f"{tree.dotted(*path)} is a secret and is not saved. A resume needs it again."
                )
            if config.simulate:
                print(
                    "SIMULATED GPUs: placement is checked, but the CPU computes. "
                    "Timings mean nothing."
                )
            if not is_quiet:
                show_table(plan)
        stack.enter_context(randomness.preserved(devices))
        randomness.seed_all(config.seed, devices)
        yield job


def from_rank_0(read: Callable[[], Any]) -> Any:
    if not dist.is_initialized():
        return read()
    box = [read() if global_rank() == 0 else None]
    dist.broadcast_object_list(box, src=0, device=CPU)
    return box[0]


def _row_for_each_set(metrics: Mapping[str, Mapping[str, float]]) -> list[dict[str, Any]]:
    rows: dict[str, dict[str, Any]] = {}
    for part, values in metrics.items():
        for key, value in values.items():
            name, _, metric = key.partition("/")
            is_of_a_set = f"{name}/rows" in values and metric
            data, column = (f"{part}.{name}", metric) if is_of_a_set else (part, key)
            rows.setdefault(data, {"data": data})[column] = value
    return list(rows.values())


def _plan_of_all_ranks(devices: list[torch.device]) -> list[dict[str, str]]:
    plans: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(plans, plan_rows(devices, global_rank()))
    return [row for rows in plans for row in rows]


def _facts(part: str, dataset: Any) -> dict[str, Any]:
    if isinstance(dataset, SparseDataset):
        return dataset.fingerprint()
    return {"summary": summary(part, dataset)}


def _git_state(folder: Path) -> dict[str, Any] | None:
    """Return the commit that the folder is at, and whether a tracked file differs from it."""
    git = ["git", "--no-optional-locks", "-c", "core.fsmonitor=false"]
    status = ["status", "--porcelain=v2", "--branch", "--untracked-files=no"]
    try:
        done = subprocess.run([*git, *status], cwd=folder, capture_output=True, timeout=30)
    except (OSError, subprocess.TimeoutExpired):
        return None
    if not (commit := re.search(rb"^# branch\.oid ([0-9a-f]+)$", done.stdout, re.MULTILINE)):
        return None
    is_dirty = any(not line.startswith(b"#") for line in done.stdout.splitlines())
    return {"commit": commit[1].decode(), "dirty": is_dirty}


def _finite_or_none(value: Any, _: tree.Path) -> Any:
    """Replace NaN and infinity by None, since JSON cannot hold them."""
    return None if isinstance(value, float) and not math.isfinite(value) else value


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    text = json.dumps(tree.map_leaves(_finite_or_none, content), indent=2)
    with replacing(path) as partial:
        partial.write_text(text + "\n", encoding="utf-8")


def _write_provenance(folder: Path, config: Config, facts: Mapping[str, Any]) -> None:
    """Write `config.yaml` and `run.json`, which hold what it takes to reproduce the run."""
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    for name in _PACKAGES.split():
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    with replacing(folder / "config.yaml") as partial:
        OmegaConf.save(escaped(config.to_record()), partial)
    plain = config.to_plain()
    known = {
        "revision": migrate.REVISION,
        "arguments": [hidden_in(text, plain) for text in sys.argv[1:]],
        "simulated": config.simulate or is_rehearsed(),
        "versions": versions,
    }
    write_json(folder / "run.json", {**known, **facts})


def remove_results(folder: Path) -> None:
    """Remove the results of an earlier end of the run. The next one writes them again."""
    with writing(folder):
        for name in ("metrics.json", "placement.json", "job.json"):
            (folder / name).unlink(missing_ok=True)


@dataclasses.dataclass
class Outcome:
    """What a run hands back to the command line. Its metrics are under "val" and "test"."""

    metrics: dict[str, dict[str, float]] = dataclasses.field(default_factory=dict)
    monitor: Monitor | None = None
    is_finished: bool = True  # False at `trainer.max_time`.

    @property
    def score(self) -> float | None:
        """The monitored validation metric. One that is undefined counts as the worst."""
        if self.monitor is None:
            return None
        value = self.monitor.value(self.metrics["val"])
        worst = math.inf if self.monitor.direction == "min" else -math.inf
        return worst if math.isnan(value) else value
