"""The public face of the loop: place, check, wrap, and only then make the optimizer."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from trainer.backends import backend_named, using
from trainer.batches import Joiner
from trainer.errors import ConfigError, PlacementError
from trainer.events import Callback
from trainer.loop import checks, evaluation
from trainer.loop.audit import Audit
from trainer.loop.callbacks import Callbacks
from trainer.loop.faults import explaining_errors
from trainer.loop.feed import Feed
from trainer.loop.monitor import check_monitor
from trainer.loop.progress import Progress
from trainer.loop.run import Run
from trainer.loop.settings import Settings
from trainer.loop.state import Saver, Snapshot
from trainer.loop.state.parts import Fingerprints, OtherRanksBuffers, RandomState, weights_of
from trainer.loop.state.store import Store
from trainer.loop.step import Optimization, Stepper
from trainer.loop.step.freezing import StartingSwitches
from trainer.loop.step.groups import Groups
from trainer.loop.step.schedule import Schedule
from trainer.optim import Adagrad
from trainer.parallel import lazy_modules
from trainer.parallel.blocks import check_blocks
from trainer.parallel.module import ModelWithTask
from trainer.parallel.strategies import Options, strategy_named
from trainer.placement import device_guard, device_of, randomness, require_on
from trainer.placement.devices import CPU
from trainer.tasks import Task

PathLike = str | os.PathLike[str]
_AUTOCAST = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


class Trainer:
    """Trains any `nn.Module` on any iterable of batches.

    `optimizer` and `scheduler` are factories, called with the placed parameters and with the
    optimizer. A scheduler steps with the optimizer, and gets `total_steps` if it names that.
    `param_groups` are like `[{"match": "*.bias", "lr": 0.01}]`. With a `folder`, checkpoints are
    saved there, each with `extra` in it. `shard` is "tables" or "all", with `strategy="ddp"`.
    Other keywords are the fields of `Settings`.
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
        shard: str | None = None,
        shard_blocks: Sequence[str] | None = None,
        **settings: Any,
    ) -> None:
        checks.check_setting_names(settings)
        self.settings = Settings(**settings)
        self.model, self.task, self.callbacks = model, task, list(callbacks)
        checks.check_parts(model, task, optimizer, self.callbacks)
        self.folder = None if folder is None else Path(folder)
        self._make_optimizer, self._make_scheduler = optimizer, scheduler
        self._groups, self._extra = param_groups, extra or {}
        self.optimizer: torch.optim.Optimizer | None = None  # Made by `fit`.
        self.progress = Progress()

        kind = strategy_named(strategy, shard)
        check_blocks(shard_blocks, shard)
        options = Options(self.settings.collective_timeout, shard_blocks)
        self.devices = kind.choose_devices(device_ids)
        if not task.splittable and (len(self.devices) > 1 or kind.is_distributed):
            raise PlacementError(
                f"{type(task).__name__} is not splittable: its rows depend on each other, so it "
                "cannot be shared among devices. Give device_ids one id, with strategy=dp."
            )
        home = self.devices[0]
        module = ModelWithTask(model, task, _AUTOCAST[self.settings.precision], home.type)
        with explaining_errors(self.devices), device_guard(home):
            self._backend = backend_named(self.settings.backend, self.devices)
            self.strategy = kind(module, self.devices, options)
            if self.settings.compile:
                self.strategy.compile()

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
        with self._checked():
            if not self.model.training:  # Otherwise, parts that were put in eval mode stay so.
                self.model.train()
            self.task.train()
            if rank := self.strategy.rank:  # Ranks seeded alike must not share their dropout.
                randomness.seed_all((torch.initial_seed() + rank) % 2**63, self.devices)
            try:
                run = self._prepare(train, val, None if resume is None else os.fspath(resume))
                return run.execute()
            finally:
                self.strategy.end_training()

    def evaluate(self, loader: Iterable[Any]) -> dict[str, float]:
        """`loss`, `rows`, and the task's metrics."""
        with self._checked():
            return evaluation.evaluate(Feed(loader, self.strategy)).metrics

    def predict(self, loader: Iterable[Any]) -> Any:
        """The task's scores for every row, in order, on the CPU."""
        with self._checked():
            batches = list(evaluation.predict(Feed(loader, self.strategy)))
        predictions, rows = zip(*batches, strict=True)
        return Joiner(CPU, rows=rows).join(predictions)

    def predict_batches(self, loader: Iterable[Any]) -> Iterator[Any]:
        """As `predict`, a batch at a time. Gradients are off until the iterator is finished."""
        with self._checked():
            for predictions, _ in evaluation.predict(Feed(loader, self.strategy)):
                yield predictions

    def _prepare(self, train: Iterable[Any], val: Iterable[Any] | None, resume: str | None) -> Run:
        """Make the run's parts, and restore them if it is resumed."""
        settings, strategy, module = self.settings, self.strategy, self.strategy.module
        train_feed = Feed(train, strategy)
        val_feed = None if val is None else Feed(val, strategy)
        store = Store(strategy, self.folder, resume)
        saved = store.read_resumed()

        # The weights come before the optimizer, because lazy modules have no shapes until then.
        fingerprints = Fingerprints(training=train, validation=val)
        weights = Snapshot(**weights_of(self.model, self.task))
        switches = StartingSwitches(module)
        if saved is not None:
            Snapshot(fingerprints=fingerprints, switches=switches, **weights.parts).restore(saved)
            require_on(module, strategy.device)
        elif lazy_modules.uninitialized(module):
            strategy.initialize(train_feed.peek())

        optimization = self._make_optimization(train_feed)
        if optimization.schedule.follows_metric and val is None:
            raise ConfigError("a plateau scheduler needs validation data; give some")
        check_monitor(settings, val_feed)
        stepper = Stepper(train_feed, settings, optimization)
        callbacks = Callbacks(self.callbacks, strategy, optimization.optimizer)
        self.optimizer, self.progress = optimization.optimizer, Progress()

        training = Snapshot(
            fingerprints=fingerprints,
            switches=switches,
            freezing=stepper.freezing,
            optimization=optimization,
            compiled_steps=stepper.compiled,
            optimizer_mode=optimization.mode,
            scaler=stepper.gradients,
            loader=train_feed,
            progress=self.progress,
            callbacks=callbacks,
            random=RandomState(strategy),
            buffers=OtherRanksBuffers(strategy),
            strategy=strategy,
        )
        if saved is None:
            stepper.compiled.choose(callbacks.watcher())
        else:
            training.restore(saved)
            self.progress.best_step = store.take_over(saved, self._extra)

        return Run(
            settings=settings,
            strategy=strategy,
            train=train_feed,
            val=val_feed,
            optimization=optimization,
            stepper=stepper,
            audit=Audit(strategy, optimization),
            saver=Saver(store, module, self.progress, weights, training, self._extra),
            progress=self.progress,
            callbacks=callbacks,
            folder=self.folder,
        )

    def _make_optimization(self, train: Feed) -> Optimization:
        total_steps = self.settings.total_steps(train.length())
        make_schedule = functools.partial(Schedule, self._make_scheduler, total_steps=total_steps)
        parameters, splits = self.strategy.parameters_by_name(), self.strategy.splits
        return Optimization(parameters, self._make_optimizer, make_schedule, self._groups, splits)

    @contextlib.contextmanager
    def _on_device(self) -> Iterator[None]:
        devices = self.devices
        with device_guard(devices[0]), explaining_errors(devices), using(self._backend, devices):
            yield

    def _checked(self) -> contextlib.AbstractContextManager[None]:
        require_on(self.strategy.module, self.devices[0])
        return self._on_device()
