"""Mistakes in what a `Trainer` is given, found before anything is moved."""

import dataclasses
import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import nn

from trainer.errors import ConfigError, suggest
from trainer.events import Callback
from trainer.loop.hooks import check_signatures
from trainer.loop.settings import Settings
from trainer.parallel.module import RESERVED_NAMES
from trainer.shares import is_distributed
from trainer.tables.sharded import SHARE
from trainer.tasks import Task

log = logging.getLogger("trainer")
_FROM_LIGHTNING = {
    "training_step": "step",
    "validation_step": "step",
    "test_step": "step",
    "predict_step": "predict",
    "configure_optimizers": "the Trainer's optimizer= and scheduler=",
}


def check_setting_names(names: Iterable[str]) -> None:
    known = [field.name for field in dataclasses.fields(Settings)]
    for name in names:
        if name not in known:
            raise ConfigError(f"Trainer has no setting {name}. {suggest(name, known)}")


def check_saving(settings: Settings, folder: Path | None, shard: str | None) -> None:
    if settings.keep_best > 1 and folder is None:
        raise ConfigError(f"trainer.keep_best={settings.keep_best} keeps files; pass folder=")
    if settings.save_frozen_once and shard:
        raise ConfigError("trainer.save_frozen_once cannot be used with shard=; leave one out")


def check_parts(model: Any, task: Any, optimizer: Any, callbacks: list[Any]) -> None:
    if not isinstance(model, nn.Module):
        raise ConfigError(f"the model is a {type(model).__name__}; give an nn.Module")
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        raise ConfigError("the model is wrapped already; give model.module, and set device_ids")
    for name, parameter in model.named_parameters():
        if name.rpartition(".")[2] == SHARE or is_distributed(parameter):
            raise ConfigError(
                f"the model is sharded already ({name}); go on with the Trainer that sharded it, "
                "or build it anew and resume"
            )
    if not isinstance(task, Task):
        raise ConfigError(f"the task is {task!r}; give an instance of a trainer.Task subclass")
    if isinstance(optimizer, list | tuple | dict):
        raise ConfigError("optimizer takes one factory; give several by name, as optimizers=")
    if not callable(optimizer):
        raise ConfigError(
            f"the optimizer is a {type(optimizer).__name__}, but it has to be made after the model "
            "is placed. Give a factory, such as lambda params: trainer.optim.Adam(params, lr=0.01)."
        )
    for callback in callbacks:
        if not isinstance(callback, Callback):
            raise ConfigError(f"callbacks holds {callback!r}; give instances of trainer.Callback")
        check_signatures(callback)
    _warn_of_slips_in(task)


def _warn_of_slips_in(task: Task) -> None:
    kind = type(task)
    for name in dir(kind):
        is_foreign = name in _FROM_LIGHTNING or name.startswith("on_")
        if is_foreign and callable(getattr(kind, name)):
            instead = _FROM_LIGHTNING.get(name, "a Callback")
            log.warning(f"The trainer never calls {kind.__name__}.{name}; it uses {instead}.")
    for name in task.metrics.keys() & RESERVED_NAMES:
        log.warning(
            f"The metric named {name!r} takes the place of the validation {name}, also in choosing "
            "the best weights. Give it another name."
        )
