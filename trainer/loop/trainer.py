"""The public face of the loop: place, check, wrap, and only then make the optimizer."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any, Unpack

import torch
from torch import nn

from trainer.backends import backend_named, using
from trainer.backends.cpu.cores import cores
from trainer.batches import Joiner
from trainer.checkpoint.folder import LockedFolder
from trainer.errors import ConfigError, DataError
from trainer.events import Callback, Results
from trainer.loop import checks, evaluation
from trainer.loop.callbacks import Callbacks
from trainer.loop.checkpoint_manager import CheckpointManager
from trainer.loop.devices import check_place, chosen_already, read_gpus, take_devices
from trainer.loop.evaluation import Loaders, Validation, by_name
from trainer.loop.faults import (
    Holdings,
    ModelAudit,
    deterministic_kernels,
    explaining_errors,
    explaining_placement,
)
from trainer.loop.fetcher import DataFetcher
from trainer.loop.fingerprints import Fingerprints
from trainer.loop.freezing import StartingFlags, follow_rank_0
from trainer.loop.micro_batches import MicroBatches
from trainer.loop.optimizers import Optimizers
from trainer.loop.optimizers.carrying import CarriedState
from trainer.loop.optimizers.spec import Groups, OptimizerSpec, read_specs
from trainer.loop.profiling import Profiler
from trainer.loop.progress import Progress
from trainer.loop.rollback import Rollback
from trainer.loop.run import Run
from trainer.loop.settings import Gpus, SettingKeywords, Settings
from trainer.loop.snapshot import (
    OtherRanksBuffers,
    RandomState,
    Snapshot,
    states_in,
)
from trainer.loop.starting import check_validation, start_at_best_constant, trained_models
from trainer.loop.train_step import TrainStep
from trainer.optim import auto
from trainer.parallel import lazy_modules
from trainer.parallel.blocks import check_blocks
from trainer.parallel.module import ModelWithTask
from trainer.parallel.strategies import Options, strategy_named
from trainer.placement import (
    DeviceLike,
    device_guard,
    device_of,
    named_tensors,
    randomness,
    require_on,
    tensors_in,
)
from trainer.placement.borders import closing_crossings
from trainer.placement.devices import CPU
from trainer.sparse import SparseDataset
from trainer.tasks import Task

PathLike = str | os.PathLike[str]
_AUTOCAST = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


class Trainer:
    """Trains any `nn.Module` on any iterable of batches.

    The model and the task are moved to the first device and checked at once. The optimizer is made
    only after that, in `fit`, so it is given as a factory.

    Args:
        model: The model, not wrapped in any `DataParallel`.
        task: The loss and the metrics.
        optimizer: A factory that gets the placed parameters, as `partial(optim.Adam, lr=0.01)`.
        device_ids: GPUs in order, or `[]` for the CPU. None picks a free GPU, if there is any.
        gpus: What to pick instead, as `{"count": 2, "free": "20GiB", "wait": 3600}`.
        place: Devices for submodules by name or pattern, as `{"table": "cpu"}`, or "auto".
        scheduler: A factory that gets the optimizer, and `total_steps` if it names that.
        param_groups: Options by parameter name, as `[{"match": "*.bias", "lr": 0.01}]`.
        optimizers: Several that take turns, as `{"critic": {}, "generator": {"every": 5}}`.
        callbacks: There are none by default, so nothing is printed.
        folder: Where checkpoints go. With none, nothing is written.
        extra: Plain data to add to each checkpoint.
        strategy: "dp" for a thread on each GPU, or "ddp" to join the job that `torchrun` started.
        shard: With "ddp", "tables" or "all" divides those weights among the ranks.
        shard_blocks: With `shard="all"`, the blocks that are gathered one at a time.
        **settings: Any `trainer.` key, such as `max_epochs`, with the same default.
    """

    def __init__(
        self,
        model: nn.Module,
        task: Task,
        optimizer: Callable[..., torch.optim.Optimizer] = auto,
        device_ids: Sequence[int] | None = None,
        *,
        gpus: Mapping[str, Any] | None = None,
        place: Mapping[str, DeviceLike] | str | None = None,
        scheduler: Callable[..., Any] | None = None,
        param_groups: Groups = (),
        optimizers: Mapping[str, Mapping[str, Any]] | None = None,
        callbacks: Iterable[Callback] = (),
        folder: PathLike | None = None,
        extra: Mapping[str, Any] | None = None,
        strategy: str = "dp",
        shard: str | None = None,
        shard_blocks: Sequence[str] | None = None,
        **settings: Unpack[SettingKeywords],
    ) -> None:
        checks.check_setting_names(settings)
        self.settings = Settings(**settings)
        self.model, self.task, self.callbacks = model, task, list(callbacks)
        checks.check_parts(model, task, optimizer, self.callbacks)
        self.folder = None if folder is None else Path(folder)
        self._is_locked = isinstance(folder, LockedFolder)
        checks.check_saving(self.settings, self.folder, shard)
        self._specs = read_specs(optimizers, OptimizerSpec(optimizer, scheduler), task, shard)
        self._groups, self._extra = param_groups, extra or {}
        self.optimizer: torch.optim.Optimizer | None = None  # Made by `fit`.
        self.progress = Progress()
        self.stop_reason: str | None = None  # Of the last `fit`, as in `RunEnd`.
        self.holds_results_back = False  # The command adds the test scores to them first.
        self.carried: CarriedState | None = (
            None  # The state that the next `fit`'s optimizer takes on.
        )
        self._encoding: dict[str, Any] | None = None  # That of the file that it was trained on.

        kind = strategy_named(strategy, shard)
        check_blocks(shard_blocks, shard)
        checks.check_splitting(task, kind.is_distributed)
        parts, wanted = check_place(place, kind.is_distributed, shard), read_gpus(gpus)
        if device_ids is None and wanted == Gpus() and not kind.is_distributed:
            device_ids = chosen_already(model)
        self._reservation = take_devices(kind, device_ids, wanted, parts)
        devices, home = self._reservation.devices, self._reservation.devices[0]
        options = Options(self.settings.collective_timeout, shard_blocks, parts)
        module = ModelWithTask(model, task, _AUTOCAST[self.settings.precision], home.type)
        module.syncs_batch_norm = self.settings.sync_batch_norm
        with explaining_placement(module, devices), device_guard(home):
            self._backend = backend_named(self.settings.gpu_backend, devices)
            self.strategy = kind(module, devices, options)
            if self.settings.compile:
                self.strategy.compile()
        self.devices = self.strategy.devices
        checks.check_splitting(task, len(self.devices) > 1)

    @property
    def device(self) -> torch.device:
        """The device that the model is on, but for the parts that `place` names."""
        return device_of(self.model) or self.devices[0]

    def fit(
        self, train: Iterable[Any], val: Loaders | None = None, resume: PathLike | None = None
    ) -> dict[str, float]:
        """Train the model, leave the best weights in it, and return their validation metrics.

        `val` is a loader, or a dict of them by name. `resume` is a checkpoint, a run's folder, or
        "auto" for `folder` if it has a checkpoint. Each call makes a new optimizer, which takes on
        the last call's state unless the weights have been changed since. Afterwards `stop_reason`
        says why it ended.
        """
        with self._checked(), contextlib.ExitStack() as stack:
            for part in (self.model, self.task):
                if not part.training:  # Otherwise, parts that were put in eval mode stay so.
                    part.train()
            if rank := self.strategy.rank:  # Ranks seeded alike must not share their dropout.
                randomness.seed_all((torch.initial_seed() + rank) % 2**63, self.devices)
            stack.callback(self.strategy.end_training)
            checkpoints = CheckpointManager(self.strategy, self.settings, self.folder, self._extra)
            if not self.strategy.broadcast_object(self._is_locked):
                checkpoints.lock(stack)
            run = self._prepare(train, val, checkpoints, resume)
            self.stop_reason, metrics = run.execute()
            self.carried = CarriedState.from_run(run.optimizers)
            trained_models.add(self.model)
            self._running_callbacks = run.callbacks
        if self.stop_reason != "max_time" and not self.holds_results_back:
            self.announce_results({"val": metrics})
        return metrics

    def announce_results(self, metrics: Mapping[str, Mapping[str, float]]) -> None:
        """Call `on_results`, which `fit` does itself unless the trainer `holds_results_back`."""
        best_step = self.progress.best_step
        step = self.progress.step if best_step is None else best_step
        views = {part: MappingProxyType(values) for part, values in metrics.items()}
        with self._on_device():
            self._running_callbacks.notify("on_results", Results(step, MappingProxyType(views)))

    def evaluate(self, loader: Loaders) -> dict[str, float]:
        """Score the model on a loader, or a dict of them. Returns `loss`, `rows` and metrics."""
        with self._checked():
            checks.check_encodings(self._encoding, by_name(loader).values())
            val = Validation(loader, self.strategy, self.settings)
            if not val:
                raise DataError(f"evaluate got {loader!r}; give a loader, or a dict of them")
            return val.evaluate().metrics

    def predict(self, loader: Iterable[Any]) -> Any:
        """Return the task's scores for every row, in order, on the CPU."""
        with self._checked():
            checks.check_encodings(self._encoding, [loader])
            batches = list(evaluation.predict(loader, self.strategy, self.settings))
        predictions, rows = zip(*batches, strict=True)
        return Joiner(CPU, rows=rows).join(predictions)

    def predict_batches(self, loader: Iterable[Any]) -> Iterator[Any]:
        """Yield the scores a batch at a time. Gradients are off until the iterator is finished."""
        with self._checked():
            checks.check_encodings(self._encoding, [loader])
            for predictions, _ in evaluation.predict(loader, self.strategy, self.settings):
                yield predictions

    def _prepare(
        self,
        train: Iterable[Any],
        val: Loaders | None,
        checkpoints: CheckpointManager,
        resume: PathLike | None,
    ) -> Run:
        """Make the run's parts, and restore them if it is resumed."""
        settings, strategy, module = self.settings, self.strategy, self.strategy.module
        train_fetcher = DataFetcher(train, strategy, settings.limit_batches)
        validation = Validation(val, strategy, settings)
        profilers = [Profiler(settings.profile)] if settings.profile else []
        callbacks = Callbacks([*self.callbacks, *profilers], strategy)
        dataset = getattr(train, "dataset", None)
        if isinstance(dataset, SparseDataset):
            checks.check_encodings(self._encoding if self.carried else None, [train])
            self._encoding = dataset.encoding
            checks.check_encodings(self._encoding, by_name(val).values())
            self.task.check_training_rows(dataset)
        saved = checkpoints.load(resume)

        # The weights come before the optimizer, because lazy modules have no shapes until then.
        sets = {f"{name} validation".lstrip(): each for name, each in by_name(val).items()}
        is_kept = checkpoints.is_on_disk or saved is not None
        fingerprints = Fingerprints(**{"training": train, **sets} if is_kept else {})
        follow_rank_0(strategy)
        flags = StartingFlags(module)  # A checkpoint has them under the name "switches".
        if saved is not None:  # What is frozen decides what the optimizer gets.
            Snapshot(fingerprints=fingerprints, switches=flags).restore(saved)
            checkpoints.weights.restore(saved)
            require_on(module, strategy.device)
        elif lazy_modules.uninitialized(module):
            micro_batches = MicroBatches(train_fetcher, settings)
            strategy.initialize(micro_batches.first_piece(train_fetcher.peek()))

        resumed, progress, batches = states_in(saved or {}), Progress(), train_fetcher.length()
        optimizers = Optimizers(
            self._specs, strategy, settings, self._groups, progress, batches, resumed
        )
        if not validation and any(each.schedule.follows_metric for each in optimizers):
            raise ConfigError("a plateau scheduler needs validation data; give some")
        self.optimizer, self.progress = optimizers.first.optimizer, progress
        callbacks.optimizer, callbacks.optimizers = self.optimizer, optimizers.by_name
        rollback = Rollback(train_fetcher, can_save=checkpoints.is_on_disk)
        train_step = TrainStep(train_fetcher, settings, optimizers, callbacks, progress, rollback)
        self.task.set_progress(0, 0)
        check_validation(settings, validation, module)

        training = Snapshot(
            fingerprints=fingerprints,
            switches=flags,
            progress=progress,  # A schedule that counts epochs reads it.
            **train_step.parts(),
            **validation.parts(),
            loader=train_fetcher,
            callbacks=callbacks,
            random=RandomState(strategy),
            buffers=OtherRanksBuffers(strategy),
            strategy=strategy,
        )
        checkpoints.track(training, self.progress)
        if saved is None:
            if self.carried is not None:
                self.carried.give_to(optimizers)
            if settings.start_at_constant:
                start_at_best_constant(strategy, dataset)
            self.progress.start_is_trained = self.model in trained_models
            train_step.compiled.choose()
        else:
            optimizers.require_same(resumed)
            training.restore(saved)
            validation.require_same_sets(self.progress.history)
            checkpoints.take_over(saved)

        self.carried = None
        return Run(
            settings=settings,
            strategy=strategy,
            train=train_fetcher,
            val=validation,
            optimizers=optimizers,
            train_step=train_step,
            audit=ModelAudit(strategy, optimizers),
            checkpoints=checkpoints,
            progress=self.progress,
            callbacks=callbacks,
            folder=self.folder,
        )

    @contextlib.contextmanager
    def _on_device(self) -> Iterator[None]:
        devices = self.strategy.all_devices
        with (
            device_guard(devices[0]),
            closing_crossings(),
            explaining_errors(devices, self._holdings),
            using(self._backend, devices),
            deterministic_kernels() if self.settings.deterministic else contextlib.nullcontext(),
        ):
            try:
                yield
            finally:
                cores.release()

    def _holdings(self) -> Holdings:
        states = list(self.optimizer.state.values()) if self.optimizer else []
        weights = [tensor for _, tensor in named_tensors(self.strategy.module)]
        return {"weights": list(set(weights)), "the optimizer's state": tensors_in(states)}

    def _checked(self) -> contextlib.AbstractContextManager[None]:
        require_on(self.strategy.module, self.devices[0])
        return self._on_device()
