"""`mode=train`."""

import logging
from typing import Any

from lightning_utilities.core.imports import RequirementCache
from torch import nn

from trainer import reporting
from trainer.events import Callback, RunStart
from trainer.experiment import components
from trainer.experiment.data import Datasets, fitted_task, summary
from trainer.experiment.models import build_model, require_room, wanted_sizes
from trainer.experiment.modes.job import Job
from trainer.experiment.outcome import Outcome
from trainer.loop.state.parts import Weights

log = logging.getLogger("trainer")


def train(job: Job) -> Outcome:
    config, data = job.config, Datasets(job.config)
    callbacks = _callbacks(job) if job.writes else []
    datasets = _read(data)
    config.task = fitted_task(config.task, datasets["train"], data.reader.labels)
    sizes = wanted_sizes(config.model, data.size)
    trainer = job.make_trainer(
        _starting_model(job, sizes),
        components.build(config.task, "task"),
        optimizer=components.factory(config.optimizer, "optimizer"),
        scheduler=config.scheduler and components.factory(config.scheduler, "scheduler"),
        param_groups=config.param_groups,
        callbacks=[_Provenance(job, datasets), *callbacks],
        folder=job.folder,
        extra={"config": config.to_plain(), "reader": data.reader.state_dict(), "sizes": sizes},
    )
    loaders = {
        part: data.loader(dataset, is_training=part == "train")
        for part, dataset in datasets.items()
    }
    metrics = {"val": trainer.fit(loaders["train"], loaders.get("val"), config.resume)}
    metrics["test"] = trainer.evaluate(loaders["test"]) if "test" in loaders else {}
    job.finish(trainer, list(loaders.values()), metrics)
    return Outcome(metrics, trainer.progress.monitor if metrics["val"] else None)


def _read(data: Datasets) -> dict[str, Any]:
    """The datasets that the run has, of "train", "val" and "test"."""
    train, val = data.training()
    datasets = {"train": train}
    if val is not None:
        datasets["val"] = val
    if data.data.test is not None:
        datasets["test"] = data.read("test")
    kind = data.data.reader["_target_"].rpartition(".")[2].removesuffix("Reader").lower()
    log.info(f"Data ({kind}): {', '.join(summary(*each) for each in datasets.items())}.")
    return datasets


def _starting_model(job: Job, sizes: dict[str, int]) -> nn.Module:
    config = job.config
    require_room(config.model, sizes, config.optimizer, job.devices[0])
    model = build_model(config.model, sizes)
    if config.checkpoint:  # A resumed run's own weights replace these.
        Weights(model).load_state_dict(job.read_checkpoint("model")["model"])
    return model


def _callbacks(job: Job) -> list[Callback]:
    nodes = {"logger": job.config.logger}
    nodes |= {f"callbacks.{name}": node for name, node in job.config.callbacks.items()}
    for key, node in nodes.items():
        if job.config.model in (node or {}).values():
            log.warning(f"{key} gets a second model, which is not trained. Use event.model.")
    callbacks = [reporting.Console(), reporting.History()]
    callbacks += [components.build(node, key) for key, node in nodes.items() if node is not None]
    if RequirementCache("matplotlib"):
        callbacks.append(reporting.LearningCurves())
    if job.traffic:
        callbacks.append(job.traffic)
    return callbacks


class _Provenance(Callback):
    """Writes only once the run has started, so that a refused resume overwrites nothing."""

    def __init__(self, job: Job, datasets: dict[str, Any]) -> None:
        self.job, self.datasets = job, datasets

    def on_run_start(self, event: RunStart) -> None:
        self.job.record_provenance(self.datasets)
