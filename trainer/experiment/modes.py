"""Train, evaluate or predict in this process: all of a run, or one rank of it."""

import contextlib
import dataclasses
import logging
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from lightning_utilities.core.imports import RequirementCache
from torch import nn

from trainer import reporting
from trainer.checkpoint.folder import Checkpoints, best_file
from trainer.checkpoint.storage import read_on_host
from trainer.errors import CheckpointError
from trainer.events import Callback
from trainer.experiment import components, records
from trainer.experiment.data import Datasets, fitted_task
from trainer.experiment.devices import (
    Traffic,
    placement_report,
    plan_rows,
    rehearsal,
    show_placement,
)
from trainer.experiment.models import build_model, require_room, wanted_sizes
from trainer.experiment.predictions import prediction_rows
from trainer.experiment.schema import Config
from trainer.experiment.trained import restore
from trainer.loop import Trainer
from trainer.loop.snapshots import load_weights
from trainer.loop.trainer import choose_devices
from trainer.parallel.distributed import global_rank, join
from trainer.placement import device_guard, randomness
from trainer.reporting.tables import show_table, write_csv
from trainer.sparse import SparseDataset
from trainer.tasks import Task

log = logging.getLogger("trainer")


@dataclasses.dataclass
class Outcome:
    metrics: dict[str, dict[str, float]] = dataclasses.field(default_factory=dict)
    monitor: str | None = None  # As in "min loss".

    @property
    def score(self) -> float | None:
        """The monitored validation metric."""
        return self.metrics["val"][self.monitor.split(" ", 1)[1]] if self.monitor else None


def run_here(config: Config, folder: Path) -> Outcome:
    with contextlib.ExitStack() as stack:
        simulation = stack.enter_context(rehearsal(config))
        devices = choose_devices(config.device_ids, config.strategy)
        stack.enter_context(device_guard(devices[0]))
        plan = plan_rows(devices, global_rank() if config.strategy == "ddp" else None)
        if config.strategy == "ddp":
            join(devices[0])
            plans: list[Any] = [None] * dist.get_world_size()
            dist.all_gather_object(plans, plan)
            plan = [row for rows in plans for row in rows]
        job = _Job(config, folder, devices, plan, Traffic(simulation) if simulation else None)
        if job.writes:
            stack.enter_context(records.sole_writer(folder))
            job.begin()
        randomness.seed_all(config.seed, devices)
        return job.train() if config.mode == "train" else job.use()


@dataclasses.dataclass
class _Job:
    config: Config
    folder: Path
    devices: list[torch.device]
    plan: list[dict[str, str]]
    traffic: Traffic | None

    @property
    def writes(self) -> bool:
        return global_rank() == 0

    def begin(self) -> None:
        if self.config.resume is None:
            Checkpoints(self.folder).require_unused()
        if self.config.simulate:
            print(
                "SIMULATED GPUs: placement is checked, but the CPU computes. Timings mean nothing."
            )
        show_table(self.plan)

    def train(self) -> Outcome:
        config, data = self.config, Datasets(self.config)
        callbacks = self._callbacks() if self.writes else []
        train, val = data.training()
        test = None if config.data.test is None else data.read("test")
        parts = {"train": train, "val": val, "test": test}
        parts = {part: dataset for part, dataset in parts.items() if dataset is not None}
        name = config.data.reader["_target_"].rpartition(".")[2].removesuffix("Reader").lower()
        log.info(f"Data ({name}): {', '.join(_summary(*each) for each in parts.items())}.")

        config.task = fitted_task(config.task, train, data.reader.labels)
        sizes = wanted_sizes(config.model, data.size)
        require_room(config.model, sizes, config.optimizer, self.devices[0])
        model = build_model(config.model, sizes)
        if config.checkpoint:  # A resumed run's own weights replace these.
            load_weights(model, _read_best(config.checkpoint, "model")["model"])
        trainer = self._trainer(
            model,
            components.build(config.task, "task"),
            optimizer=components.factory(config.optimizer, "optimizer"),
            scheduler=config.scheduler and components.factory(config.scheduler, "scheduler"),
            param_groups=config.param_groups,
            callbacks=[_Provenance(self, parts), *callbacks],
            folder=self.folder,
            extra={"config": config.to_plain(), "reader": data.reader.state_dict(), "sizes": sizes},
        )
        loaders = {
            part: data.loader(dataset, is_training=part == "train")
            for part, dataset in parts.items()
        }
        metrics = {"val": trainer.fit(loaders["train"], loaders.get("val"), config.resume)}
        metrics["test"] = {} if test is None else trainer.evaluate(loaders["test"])
        self._finish(trainer, list(loaders.values()), metrics)
        return Outcome(metrics, trainer.progress.monitor if metrics["val"] else None)

    def use(self) -> Outcome:
        config, data = self.config, Datasets(self.config)
        content = _read_best(str(config.checkpoint), "reader")
        trainer = self._trainer(*restore(config, content, data.reader))
        # A task with no `predict` of its own predicts through `step`, which takes targets.
        needs_targets = config.mode == "evaluate" or type(trainer.task).predict is Task.predict
        test = data.read("test", labelled=needs_targets)
        log.info(f"Data: {_summary('test', test)}, from {config.data.test}.")
        loader, metrics = data.loader(test), {}
        if config.mode == "evaluate":
            metrics["test"] = trainer.evaluate(loader)
        else:
            rows = prediction_rows(
                trainer.predict_batches(loader), trainer.task, data.reader.classes
            )
            if self.writes:
                write_csv(self.folder / "predictions.csv", rows)
                print(f"Predictions: {self.folder / 'predictions.csv'}")
            else:
                for _ in rows:  # Rank 0 needs this rank's share of each batch.
                    pass
        if self.writes:
            self.record({"test": test})
        self._finish(trainer, [loader], metrics)
        return Outcome(metrics)

    def _trainer(self, model: nn.Module, task: Task, **options: Any) -> Trainer:
        config, settings = self.config, dataclasses.asdict(self.config.trainer)
        if config.simulate and settings["compile"]:
            log.warning("torch.compile is not rehearsed; going on uncompiled.")
            settings["compile"] = False
        placing = {"device_ids": config.device_ids, "strategy": config.strategy}
        return Trainer(model, task, **placing, **options, **settings)

    def _callbacks(self) -> list[Callback]:
        config = self.config
        nodes = {f"callbacks.{name}": node for name, node in config.callbacks.items()}
        callbacks = [reporting.Console(), reporting.History()]
        nodes = {"logger": config.logger, **nodes}
        callbacks += [
            components.build(node, key) for key, node in nodes.items() if node is not None
        ]
        if RequirementCache("matplotlib"):
            callbacks.append(reporting.LearningCurves())
        return [*callbacks, self.traffic] if self.traffic else callbacks

    def record(self, datasets: dict[str, Any]) -> None:
        facts = {
            part: dataset.fingerprint()
            if isinstance(dataset, SparseDataset)
            else {"summary": _summary(part, dataset)}
            for part, dataset in datasets.items()
        }
        records.write_provenance(self.folder, self.config, {"devices": self.plan, "data": facts})

    def _finish(self, trainer: Trainer, loaders: list[Any], metrics: dict[str, Any]) -> None:
        placement = placement_report(trainer, loaders, self.traffic)
        if not self.writes:
            return
        records.write_json(self.folder / "placement.json", placement)
        show_placement(placement)
        if metrics:
            records.write_json(self.folder / "metrics.json", metrics)
        if rows := [{"data": part, **values} for part, values in metrics.items() if values]:
            show_table(rows)
        print(f"Run folder: {self.folder}")


class _Provenance(Callback):
    """Writes only once the run has started, so that a refused resume overwrites nothing."""

    def __init__(self, job: _Job, datasets: dict[str, Any]) -> None:
        self.job, self.datasets = job, datasets

    def on_run_start(self, event: Any) -> None:
        self.job.record(self.datasets)


def _summary(part: str, dataset: Any) -> str:
    if isinstance(dataset, SparseDataset):
        return f"{part} {dataset.shape[0]:,} x {dataset.shape[1]:,}"
    return f"{part} {len(dataset):,} rows" if hasattr(dataset, "__len__") else f"{part} a stream"


def _read_best(path: str, needed: str) -> dict[str, Any]:
    content = read_on_host(best_file(Path(path)))[0]
    if needed not in content:
        raise CheckpointError(f"checkpoint={path} has no {needed!r} entry; give one from a run")
    return content
