"""Trains the model of a config and judges the result, for `mode=train`."""

import copy
import dataclasses
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from lightning_utilities.core.imports import RequirementCache
from torch import nn

from trainer import reporting
from trainer.errors import ConfigError
from trainer.events import Callback, RunStart
from trainer.experiment.config import components
from trainer.experiment.config.changes import Change, all_changes
from trainer.experiment.data import fitted_task
from trainer.experiment.job import Job, Outcome, from_rank_0, remove_results
from trainer.experiment.start import prepare
from trainer.loop.trainer import Trainer
from trainer.readers.torch_data import known_classes
from trainer.sparse import SparseDataset
from trainer.tasks import Regression, Task, constant

log = logging.getLogger("trainer")
_MARGIN = 0.99  # A loss within a hundredth of the constant's is no better.
_FEW_STEPS = 50
_PART_NAMES = {"val": "validation", "test": "test", "train": "training"}


def train(job: Job, shows_progress: bool = True) -> Outcome:
    config, console = job.config, reporting.Console()
    own = _own_callbacks(job)
    shown = [console] if shows_progress else []
    callbacks = [*shown, *_with_bundled(job, own)] if job.writes else own
    resumed = job.origin.summary if job.origin and job.origin.is_resumed else {}
    start = prepare(job)
    data, datasets = start.data, start.datasets
    if not config.shard:
        start.load_weights()

    is_balanced = config.task.get("class_weights") == "balanced"
    # The task's class weights and target scale are known only now, and go on record.
    task = fitted_task(config.task, datasets["train"], data.reader.labels)
    config = job.config = dataclasses.replace(config, task=task)
    changes = all_changes(config, resumed)
    balanced_before = resumed.get("balanced_weights")
    trainer = trainer_for(
        job,
        start.model,
        callbacks=[_Provenance(job, datasets, changes), *callbacks],
        folder=job.locked or job.folder,
        extra={
            "config": config.to_record(),
            "reader": data.reader.state_dict(),
            "sizes": start.sizes,
            "split_ends": data.split_ends,
            "changes": changes,
            "balanced_weights": config.task["class_weights"] if is_balanced else balanced_before,
        },
    )
    if config.shard:  # Only now does a model that was on `meta` have memory to load into.
        start.load_weights()
    start.hand_over(trainer)
    trainer.holds_results_back = True
    loaders = {
        part: data.loader(dataset, is_training=part == "train")
        for part, dataset in datasets.items()
    }
    console.loss_to_beat = loss_to_beat(trainer.task, datasets["train"], datasets.get("val"))

    named = {part[4:]: each for part, each in loaders.items() if part.startswith("val.")}
    resume = job.origin.point if job.origin else None
    metrics = {"val": trainer.fit(loaders["train"], named or loaders.get("val"), resume)}
    monitor = trainer.progress.monitor if metrics["val"] else None
    if trainer.stop_reason == "max_time":  # It is not finished, and has no time for the test set.
        return Outcome(metrics, monitor, is_finished=False)
    metrics["test"] = trainer.evaluate(loaders["test"]) if "test" in loaders else {}
    job.finish(trainer, list(loaders.values()), metrics)
    trainer.announce_results(metrics)
    if not config.trainer.limit_batches:  # The constant's loss is of all rows.
        warn_if_no_better(trainer.task, datasets, metrics, trainer.progress.history)
    return Outcome(metrics, monitor)


def trainer_for(job: Job, model: nn.Module, **options: Any) -> Trainer:
    config = job.config
    return job.make_trainer(
        model,
        components.build(config.task, "task"),
        optimizer=components.factory(config.optimizer, "optimizer"),
        scheduler=config.scheduler and components.factory(config.scheduler, "scheduler"),
        param_groups=config.param_groups,
        optimizers=_optimizers(config.optimizers),
        **options,
    )


def _optimizers(nodes: Mapping[str, Any]) -> dict[str, Any]:
    """Replace the config of each named optimizer and its scheduler by a factory."""
    optimizers = copy.deepcopy({name: node or {} for name, node in nodes.items()})
    for name, options in optimizers.items():
        for key in ("optimizer", "scheduler"):
            if isinstance(options, dict) and options.get(key) is not None:
                options[key] = components.factory(options[key], f"optimizers.{name}.{key}")
    return optimizers


def _own_callbacks(job: Job) -> list[Callback]:
    """Build the config's callbacks. Other ranks than 0 build only those that are for every rank."""
    given = {"logger": job.config.logger}
    given |= {f"callbacks.{name}": node for name, node in job.config.callbacks.items()}
    nodes = {key: node for key, node in given.items() if node is not None}
    built = {}
    for key, node in nodes.items() if job.writes else ():
        if job.config.model in node.values():
            raise ConfigError(
                f"{key} would get a second model, which is not trained; use event.model"
            )
        built[key] = components.build(node, key)
    shared = from_rank_0(lambda: [key for key in built if getattr(built[key], "every_rank", False)])
    if job.writes:
        return list(built.values())
    return [components.build(nodes[key], key) for key in shared]


def _with_bundled(job: Job, own: list[Callback]) -> list[Callback]:
    callbacks = [reporting.History(), *own]
    if not job.is_quiet and RequirementCache("matplotlib"):
        callbacks.append(reporting.LearningCurves())
    if job.traffic:
        callbacks.append(job.traffic)
    return callbacks


class _Provenance(Callback):
    """Writes the run's records once it has started, so that a refused resume overwrites nothing."""

    def __init__(self, job: Job, datasets: dict[str, Any], changes: list[Change]) -> None:
        self.job, self.datasets, self.changes = job, datasets, changes

    def on_run_start(self, event: RunStart) -> None:
        remove_results(self.job.folder)
        self.job.record_provenance(self.datasets, changes=self.changes)


def loss_to_beat(task: Task, train: Any, scored: Any) -> float | None:
    """Return a loss just under the best constant's, or None if the task or data allow no such."""
    loss = constant.loss_of_best(task, _targets(task, train), _targets(task, scored))
    return None if loss is None else _MARGIN * loss


def _targets(task: Task, dataset: Any) -> constant.Targets:
    if isinstance(dataset, SparseDataset):
        return constant.Targets(dataset.targets, dataset.weights)
    is_plain = task.labels == "classes" and getattr(dataset, "target_transform", None) is None
    return constant.Targets(known_classes(dataset) if is_plain else None)


def _targets_have_moved(task: Any, train: Any) -> bool:
    """Whether a regression's targets lie far from the mean that it keeps from its first run."""
    if not (isinstance(task, Regression) and isinstance(train, SparseDataset)):
        return False
    return bool(abs(train.targets.mean() - task.target_mean) > task.target_scale)


def warn_if_no_better(
    task: Task,
    datasets: Mapping[str, Any],
    metrics: Mapping[str, Mapping[str, float]],
    history: Sequence[Mapping[str, float]],
) -> None:
    """Say so, with the likely cause, if the model is no better than one that ignores its input."""
    train, last = datasets["train"], history[-1]
    losses = {part: metrics[part]["loss"] for part in metrics if metrics[part] and part in datasets}
    losses["train"] = last.get("train_loss", np.nan)
    part, loss = next(iter(losses.items()))
    goal, training_goal = (
        loss_to_beat(task, train, datasets[part]),
        loss_to_beat(task, train, train),
    )
    if goal is None or training_goal is None or not loss >= goal:
        return

    if _targets_have_moved(task, train):
        cause = (
            f"The targets are now far from task.target_mean={task.target_mean:.4g}. Raise "
            "optimizer.lr, or start a new run"
        )
    elif losses["train"] > 1.1 * training_goal:
        cause = (
            "It does not even fit the training rows. Lower optimizer.lr, or scale the features: "
            "'data.weighting=[standardise]' if they are dense, or else [max_abs]"
        )
    elif last["step"] < _FEW_STEPS:
        cause = f"It took only {last['step']:,} steps; lower data.batch_size, or train for longer"
    elif losses["train"] < 0.9 * training_goal:
        cause = (
            "It fits the training rows, so it has learned them by heart. Ignore identifiers, add "
            "optimizer.weight_decay, lower optimizer.lr, or get more rows"
        )
    else:
        cause = "The features may say nothing about the label, or optimizer.lr may be too low"
    log.warning(
        f"The model is no better than a constant: its {_PART_NAMES[part]} loss is {loss:.4g}, and "
        f"a constant's is {goal / _MARGIN:.4g}. {cause}."
    )
