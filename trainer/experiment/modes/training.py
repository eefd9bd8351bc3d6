"""`mode=train`."""

import copy
import logging
from collections.abc import Mapping
from typing import Any

from lightning_utilities.core.imports import RequirementCache
from torch import nn

from trainer import reporting
from trainer.errors import CheckpointError
from trainer.events import Callback, RunStart
from trainer.experiment import components, records, verdict, warm_start
from trainer.experiment.changes import Change, all_changes
from trainer.experiment.data import Datasets, fitted_task, summary
from trainer.experiment.growth import Growth
from trainer.experiment.models import Sizes, build_model, wanted_sizes
from trainer.experiment.modes.job import Job, from_rank_0
from trainer.experiment.origin import Origin, find_origin
from trainer.experiment.outcome import Outcome
from trainer.experiment.room import require_room
from trainer.loop.state.parts import Weights
from trainer.readers import TorchData

log = logging.getLogger("trainer")


def train(job: Job) -> Outcome:
    config, console = job.config, reporting.Console()
    own = _own_callbacks(job)
    callbacks = [console, *_with_bundled(job, own)] if job.writes else own
    origin: Origin | None = from_rank_0(lambda: find_origin(config, job.folder))
    is_resumed = origin is not None and origin.is_resumed
    encoding = warm_start.encoding_to_keep(config, origin)
    data = Datasets(config)
    datasets = _read(data, encoding)
    reader_state = data.reader.state_dict()
    if origin and is_resumed and isinstance(data.reader, TorchData):
        _require_same_classes(origin.summary.get("reader", {}).get("classes"), data.reader.classes)
    if encoding is None:
        warm_start.warn_if_meaning_changed(reader_state, origin)

    is_balanced = config.task.get("class_weights") == "balanced"
    config.task = fitted_task(config.task, datasets["train"], data.reader.labels)
    sizes = {name: data.size(name) for name in wanted_sizes(config.model)}
    moved = data.reader.moved if config.data.grow else None
    growth = None if moved is None else Growth(moved, data.reader.width)
    changes = all_changes(config, origin.summary) if origin and is_resumed else []
    balanced_before = origin.summary.get("balanced_weights") if origin and is_resumed else None
    trainer = job.make_trainer(
        _starting_model(job, sizes, is_resumed, growth),
        components.build(config.task, "task"),
        optimizer=components.factory(config.optimizer, "optimizer"),
        scheduler=config.scheduler and components.factory(config.scheduler, "scheduler"),
        param_groups=config.param_groups,
        optimizers=_optimizers(config.optimizers),
        callbacks=[_Provenance(job, datasets, changes), *callbacks],
        folder=job.folder,
        extra={
            "config": config.to_record(),
            "reader": reader_state,
            "sizes": sizes,
            "changes": changes,
            "balanced_weights": config.task["class_weights"] if is_balanced else balanced_before,
        },
    )
    if config.shard:  # Only now does a model that was on `meta` have memory to load into.
        _warm_start(job, trainer.model, is_resumed, growth)
    loaders = {
        part: data.loader(dataset, is_training=part == "train")
        for part, dataset in datasets.items()
    }
    console.loss_to_beat = verdict.loss_to_beat(
        trainer.task, datasets["train"], datasets.get("val")
    )

    named = {part[4:]: each for part, each in loaders.items() if part.startswith("val.")}
    metrics = {"val": trainer.fit(loaders["train"], named or loaders.get("val"), config.resume)}
    monitor = trainer.progress.monitor if metrics["val"] else None
    if trainer.stop_reason == "max_time":  # It is not finished, and has no time for the test set.
        return Outcome(metrics, monitor, is_finished=False)
    metrics["test"] = trainer.evaluate(loaders["test"]) if "test" in loaders else {}
    job.finish(trainer, list(loaders.values()), metrics)
    for callback in own:
        if isinstance(callback, reporting.MLflow):
            callback.record_results(metrics)
    if not config.trainer.limit_batches:  # The constant's loss is of all rows.
        verdict.warn_if_no_better(trainer.task, datasets, metrics, trainer.progress.history)
    return Outcome(metrics, monitor)


def _read(data: Datasets, encoding: Mapping[str, Any] | None) -> dict[str, Any]:
    """All that the run has, by their keys under `data`."""
    datasets = data.training(encoding)
    if data.data.test is not None:
        datasets["test"] = data.read("test")
    kind = data.data.reader["_target_"].rpartition(".")[2].removesuffix("Reader").lower()
    log.info(f"Data ({kind}): {', '.join(summary(*each) for each in datasets.items())}.")
    return datasets


def _require_same_classes(old: list[Any] | None, new: list[Any] | None) -> None:
    """A dataset has no fingerprint that would show it."""
    if old and new and [*map(str, old)] != [*map(str, new)]:
        raise CheckpointError(
            f"the training data's classes were {old[:9]} but are now {new[:9]}. Resume with the "
            "same, in the same order."
        )


def _starting_model(job: Job, sizes: Sizes, is_resumed: bool, growth: Growth | None) -> nn.Module:
    config = job.config
    ranks = len(job.plan) if config.shard else None
    require_room(config.model, sizes, config.optimizer, job.devices[0], ranks)
    model = build_model(config.model, sizes, config.shard)
    if not config.shard:
        _warm_start(job, model, is_resumed, growth)
    return model


def _warm_start(job: Job, model: nn.Module, is_resumed: bool, growth: Growth | None) -> None:
    if job.config.checkpoint and not is_resumed:
        weights, saved = Weights(model), job.read_checkpoint("model")["model"]
        weights.load_state_dict(saved if growth is None else growth.widen(saved, weights))


def _optimizers(nodes: Mapping[str, Any]) -> dict[str, Any]:
    """With a factory in place of each optimizer's and scheduler's config."""
    optimizers = copy.deepcopy({name: node or {} for name, node in nodes.items()})
    for name, options in optimizers.items():
        for key in ("optimizer", "scheduler"):
            if isinstance(options, dict) and options.get(key) is not None:
                options[key] = components.factory(options[key], f"optimizers.{name}.{key}")
    return optimizers


def _own_callbacks(job: Job) -> list[Callback]:
    """Those of the config. Other ranks than 0 build only the ones that are for every rank."""
    given = {"logger": job.config.logger}
    given |= {f"callbacks.{name}": node for name, node in job.config.callbacks.items()}
    nodes = {key: node for key, node in given.items() if node is not None}
    built = {}
    for key, node in nodes.items() if job.writes else ():
        if job.config.model in node.values():
            log.warning(f"{key} gets a second model, which is not trained. Use event.model.")
        built[key] = components.build(node, key)
    shared = from_rank_0(lambda: [key for key in built if getattr(built[key], "every_rank", False)])
    if job.writes:
        return list(built.values())
    return [components.build(nodes[key], key) for key in shared]


def _with_bundled(job: Job, own: list[Callback]) -> list[Callback]:
    callbacks = [reporting.History(), *own]
    if RequirementCache("matplotlib"):
        callbacks.append(reporting.LearningCurves())
    if job.traffic:
        callbacks.append(job.traffic)
    return callbacks


class _Provenance(Callback):
    """Writes only once the run has started, so that a refused resume overwrites nothing."""

    def __init__(self, job: Job, datasets: dict[str, Any], changes: list[Change]) -> None:
        self.job, self.datasets, self.changes = job, datasets, changes

    def on_run_start(self, event: RunStart) -> None:
        folder = self.job.folder
        if not event.step and (folder / "metrics.json").exists():
            log.warning(f"{folder} has results but no checkpoint, so a new run replaces them.")
        records.remove_results(folder)
        self.job.record_provenance(self.datasets, changes=self.changes)
