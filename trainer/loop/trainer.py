"""The public face of the loop: place, check, wrap, and only then make the optimizer."""

import contextlib
import dataclasses
import inspect
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from trainer.errors import ConfigError, PlacementError, suggest
from trainer.events import Callback
from trainer.loop import evaluation
from trainer.loop.faults import explaining_full_device
from trainer.loop.feed import Feed
from trainer.loop.progress import Progress
from trainer.loop.run import Run
from trainer.loop.settings import PRECISIONS, Settings
from trainer.loop.snapshots import Snapshots
from trainer.loop.updater import Groups, Updater, group_parameters
from trainer.optim import Adagrad
from trainer.parallel.data_parallel import concatenate
from trainer.parallel.distributed import Processes, rank_device
from trainer.parallel.strategies import OneDevice, Threads, Work
from trainer.placement import (
    device_guard,
    device_of,
    place,
    randomness,
    require_on,
    resolve_device_ids,
)
from trainer.placement.devices import CPU
from trainer.tasks import Task

log = logging.getLogger("trainer")
PathLike = str | os.PathLike[str]


def choose_devices(device_ids: Sequence[int] | None, strategy: str) -> list[torch.device]:
    """The devices of this process."""
    if strategy not in ("dp", "ddp"):
        raise ConfigError(f"strategy is {strategy!r}; give dp or ddp")
    return [rank_device(device_ids)] if strategy == "ddp" else resolve_device_ids(device_ids)


class Trainer:
    """Trains any `nn.Module` on any iterable of batches.

    `optimizer` and `scheduler` are factories, called with the placed parameters and with the
    optimizer. A scheduler steps with the optimizer, and gets `total_steps` if it names that.
    `param_groups` are like `[{"match": "*.bias", "lr": 0.01}]`. With a `folder`, checkpoints are
    saved there, each with `extra` in it. Other keywords are the fields of `Settings`.
    """

    def __init__(
        self,
        model: nn.Module,
        task: Task,
        optimizer: Callable[[Any], torch.optim.Optimizer] = Adagrad,
        device_ids: Sequence[int] | None = None,
        *,
        scheduler: Callable[..., Any] | None = None,
        param_groups: Groups = (),
        callbacks: Iterable[Callback] = (),
        folder: PathLike | None = None,
        extra: Mapping[str, Any] | None = None,
        strategy: str = "dp",
        **settings: Any,
    ) -> None:
        known = [field.name for field in dataclasses.fields(Settings)]
        for name in settings.keys() - known:
            raise ConfigError(f"Trainer has no setting {name}. {suggest(name, known)}")
        self.settings = Settings(**settings)
        self.model, self.task, self.callbacks = model, task, list(callbacks)
        _check_parts(model, task, optimizer, self.callbacks)
        self.folder = None if folder is None else Path(folder)
        self._make_optimizer, self._make_scheduler = optimizer, scheduler
        self._groups, self._extra = param_groups, extra or {}
        self.optimizer: torch.optim.Optimizer | None = None  # Made by `fit`.
        self.progress = Progress()

        self.devices = choose_devices(device_ids, strategy)
        if not task.splittable and (len(self.devices) > 1 or strategy == "ddp"):
            raise PlacementError(
                f"{type(task).__name__} is not splittable: its rows depend on each other, so it "
                "cannot be shared among devices. Give device_ids one id, with strategy=dp."
            )
        work = Work(model, task, PRECISIONS[self.settings.precision], self.devices[0].type)
        with self._on_device():
            place(work, self.devices[0])
            if self.settings.compile and len(self.devices) > 1:
                # Compiled code is bound to the original's tensors, so replicas could not use it.
                log.warning(
                    "Going on uncompiled: on several devices, compiling needs strategy=ddp."
                )
            elif self.settings.compile:
                work.__dict__["compiled"] = torch.compile(model)
            kind = Processes if strategy == "ddp" else Threads if self.devices[1:] else OneDevice
            self.strategy = kind(work, self.devices)

    @property
    def device(self) -> torch.device:
        """Where the model is."""
        return device_of(self.model) or self.devices[0]

    def fit(
        self, train: Iterable[Any], val: Iterable[Any] | None = None, resume: PathLike | None = None
    ) -> dict[str, float]:
        """Train, with a new optimizer. Leaves the best weights in the model; returns their metrics.

        `resume` is a checkpoint, a run's folder, or "auto" for `folder` if it has a checkpoint.
        """
        strategy = self.strategy
        with self._checked():
            if not self.model.training:  # Otherwise, parts that were put in eval mode stay so.
                self.model.train()
            self.task.train()
            if strategy.rank:  # Ranks that were seeded alike must not share their dropout.
                randomness.seed_all((torch.initial_seed() + strategy.rank) % 2**63, self.devices)
            feed = Feed(train, strategy)
            self.optimizer = self._make_optimizer(group_parameters(strategy.work, self._groups))
            scheduler = self._schedule(self.optimizer, feed)
            updater = Updater(strategy, self.settings, self.optimizer, scheduler)
            if updater.follows_metric and val is None:
                raise ConfigError("a plateau scheduler needs validation data; give some")
            snapshots = Snapshots(strategy, updater, feed, val, self.folder, self._extra)
            self.progress = snapshots.start(None if resume is None else os.fspath(resume))
            callbacks = self.callbacks if strategy.rank == 0 else []
            parts = strategy, feed, val, updater, snapshots, self.progress, callbacks, self.folder
            return Run(self.settings, *parts).execute()

    def evaluate(self, loader: Iterable[Any]) -> dict[str, float]:
        """`loss`, `rows`, and the task's metrics."""
        with self._checked():
            return evaluation.evaluate(self.strategy, loader)[0]

    def predict(self, loader: Iterable[Any]) -> Any:
        """The task's scores for every row, in order, on the CPU."""
        return concatenate(list(self.predict_batches(loader)), CPU)

    def predict_batches(self, loader: Iterable[Any]) -> Iterator[Any]:
        """As `predict`, a batch at a time. Gradients are off until the iterator is finished."""
        with self._checked():
            yield from evaluation.predict(self.strategy, loader)

    def _schedule(self, optimizer: torch.optim.Optimizer, feed: Feed) -> Any:
        if (make := self._make_scheduler) is None:
            return None
        wanted = inspect.signature(make).parameters.get("total_steps")
        if wanted is None or wanted.default not in (None, wanted.empty):
            return make(optimizer)
        if (total_steps := self.settings.total_steps(feed.length())) is None:
            raise ConfigError("the scheduler needs the run's length; set trainer.max_steps")
        return make(optimizer, total_steps=total_steps)

    @contextlib.contextmanager
    def _on_device(self) -> Iterator[None]:
        with device_guard(self.devices[0]), explaining_full_device(self.devices):
            yield

    def _checked(self) -> contextlib.AbstractContextManager[None]:
        require_on(self.strategy.work, self.devices[0])
        return self._on_device()


def _check_parts(model: Any, task: Any, optimizer: Any, callbacks: list[Any]) -> None:
    if not isinstance(model, nn.Module):
        raise ConfigError(f"the model is a {type(model).__name__}; give an nn.Module")
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        raise ConfigError("the model is wrapped already; give model.module, and set device_ids")
    if not isinstance(task, Task):
        raise ConfigError(f"the task is {task!r}; give an instance of a trainer.Task subclass")
    if not callable(optimizer):
        raise ConfigError(
            f"the optimizer is a {type(optimizer).__name__}, but it has to be made after the model "
            "is placed. Give a factory, such as lambda params: trainer.optim.Adam(params, lr=0.01)."
        )
    for callback in (each for each in callbacks if not isinstance(each, Callback)):
        raise ConfigError(f"callbacks holds {callback!r}; give instances of trainer.Callback")
