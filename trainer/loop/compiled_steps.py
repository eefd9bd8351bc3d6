"""Many steps of a linear model in one call of the back end, with no Python between them.

Anything of the user's that a step would call stands in the way, as a kernel would pass it over.
"""

import logging
import time
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from trainer import optim, tasks
from trainer.backends import Plan, backend_for
from trainer.batches import GROUP, WEIGHT
from trainer.loop.callbacks import Callbacks
from trainer.loop.faults import require_finite_loss
from trainer.loop.fetcher import DataFetcher
from trainer.loop.meter import LossMeter
from trainer.loop.optimizers import Optimizers
from trainer.loop.optimizers.managed import ManagedOptimizer
from trainer.loop.settings import Settings
from trainer.optim.lazy import parameters_of
from trainer.sparse import SparseLinear, SparseLoader, SparseRows
from trainer.sparse.sources import as_stored
from trainer.tables.product import require_matching
from trainer.utils.own_code import is_patched

log = logging.getLogger("trainer")
_SECONDS = 0.25  # For a call, as signals and the progress bar wait for its end.
_MOST_STEPS = 1024
_TASKS = tasks.Classification, tasks.Multilabel, tasks.Regression
_OPTIMIZERS = optim.SGD, optim.Adagrad, optim.Adam
_HOOK_LISTS = "forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks"
_FORWARD_METHODS = "__call__", "forward", "_multiply"


class CompiledSteps:
    """Takes a linear model's steps in the back end. A resume keeps to that, as rounding differs."""

    def __init__(
        self, train: DataFetcher, settings: Settings, optimizers: Optimizers, callbacks: Callbacks
    ) -> None:
        self.train, self.settings, self.callbacks = train, settings, callbacks
        self.optimizers, self.managed = optimizers, optimizers.first
        self.is_chosen = False
        self.steps_per_call = 1

    def choose(self) -> None:
        """Decide whether a new run takes its steps this way, and say why if it does not."""
        if not _is_linear_on_cpu(self.train):
            return
        watcher = self.callbacks.watcher()
        obstacle = f"{watcher} has an on_step" if watcher else self._obstacle()
        if obstacle:
            log.info(f"Steps are taken one at a time and not compiled, as {obstacle}.")
        self.is_chosen = self.train.is_by_rows = obstacle is None

    def are_possible(self) -> bool:
        """Whether the next steps can be compiled. A callback may have added a hook, say."""
        return self.train.is_by_rows and self._obstacle() is None

    def _obstacle(self) -> str | None:
        if reader := self.callbacks.gradient_reader:
            return f"{reader} has an on_gradients"
        if self.optimizers.by_name:
            return "optimizers is set"
        return _obstacle_to_compiling(self.train, self.settings, self.managed)

    def run(self, batches: list[np.ndarray], meter: LossMeter) -> tuple[float, Tensor, int]:
        """Take a step for each array of row numbers. Returns the last rate, loss and count."""
        began = time.perf_counter()
        module: Any = self.train.strategy.module
        model, dataset = module.model, self.train.loader.dataset
        model.require_width(dataset.shape[1])
        require_matching(dataset.shape[1], model.weight)
        rows = np.concatenate(batches)
        if dataset.rows is not None:
            rows = dataset.rows[rows]
        outputs = model.weight.new_empty(()).expand(len(rows), model.weight.shape[1])
        loss = module.task.describe_loss(outputs, _targets(dataset.stored_targets, rows))

        first_step = self.managed.steps + 1
        plans, lr = self._plan(len(batches))
        loss_sums = backend_for(model.weight).train_linear(
            as_stored(dataset.features, model.weight.device),
            rows,
            self.train.loader.batch_size,
            loss,
            plans[model.weight],
            plans.get(model.bias),
        )
        for step, loss_sum in enumerate(loss_sums, start=first_step):
            require_finite_loss(loss_sum, step)
        meter.add(sum(loss_sums), len(rows), None)

        fitting = int(len(batches) * _SECONDS / (time.perf_counter() - began))
        self.steps_per_call = min(max(fitting, 1), _MOST_STEPS)
        return lr, model.weight.new_tensor(loss_sums[-1]), len(batches[-1])

    def _plan(self, steps: int) -> tuple[dict[Tensor, Plan], float]:
        """Run the optimizer's counts and the schedule ahead. Also returns the last step's rate."""
        managed = self.managed
        optimizer: Any = managed.optimizer
        plans = {}
        for parameter in managed.parameters:
            parameter.grad = None
            plans[parameter] = Plan([], [parameter])
        optimizer.step()  # It changes nothing, but a scheduler warns if it is never called.
        for _ in range(steps):
            lr = managed.lr
            optimizer.plan_step(plans)
            managed.step_schedule()
        return plans, lr

    def state_dict(self) -> bool:
        return self.is_chosen

    def load_state_dict(self, is_chosen: bool) -> None:
        self.is_chosen = is_chosen
        if is_chosen and _is_linear_on_cpu(self.train):
            self.train.is_by_rows = _obstacle_in_loader(self.train.loader) is None


def _targets(stored: np.ndarray | SparseRows, rows: np.ndarray) -> Tensor:
    targets = stored[rows]
    is_sparse = isinstance(targets, SparseRows)
    return torch.from_numpy(targets.to_scipy().toarray() if is_sparse else targets)


def _is_linear_on_cpu(train: DataFetcher) -> bool:
    strategy = train.strategy
    is_alone = strategy.world_size == 1 and strategy.device.type == "cpu" and not strategy.splits
    return is_alone and isinstance(strategy.module.model, SparseLinear)


def _obstacle_to_compiling(
    train: DataFetcher, settings: Settings, managed: ManagedOptimizer
) -> str | None:
    """Why a linear model's steps on the CPU cannot be compiled, if they cannot."""
    module = train.strategy.module
    optimizer: Any = managed.optimizer
    if changes := settings.changes_to_the_step():
        return f"trainer.{changes[0]} is set"
    if type(module.task) not in _TASKS or is_patched(module.task):
        return f"the task is a {type(module.task).__name__}"
    if type(optimizer) not in _OPTIMIZERS or is_patched(optimizer):
        return "the optimizer is not trainer.optim's SGD, Adagrad or Adam"
    if optimizer.has_step_hooks():
        return "the optimizer has hooks"
    if _is_own_scheduler(managed.schedule.scheduler):
        return "the scheduler is a class of its own"
    loader, model = train.loader, module.model
    return (
        _obstacle_in_loader(loader)
        or _obstacle_in_model(model, optimizer)
        or _obstacle_in_size(loader, model)
    )


def _obstacle_in_loader(loader: Any) -> str | None:
    if type(loader) is not SparseLoader or is_patched(loader):
        return "the loader is not a plain SparseLoader"
    if loader.layout == "dense" or loader.dataset.stored_targets is None or loader.is_sharded:
        return "the batches are not one sparse matrix and its targets"
    if {WEIGHT, GROUP} & loader.dataset.stored_extras.keys():
        return "the rows have weights or groups"
    return None


def _obstacle_in_model(model: Any, optimizer: Any) -> str | None:
    kind = type(model)
    is_inherited = [getattr(kind, name) is getattr(SparseLinear, name) for name in _FORWARD_METHODS]
    if not all(is_inherited) or is_patched(model) or model._compiled_call_impl is not None:
        return f"{kind.__name__} has its own forward pass"
    if has_hooks(model) or torch.is_anomaly_enabled():
        return "the model has hooks"
    own = {model.weight, model.bias} - {None}
    if own != set(parameters_of(optimizer)) or not all(each.requires_grad for each in own):
        return "the optimizer does not train just the weight and the bias"
    if model.bias is not None and model.bias.shape != model.weight.shape[1:]:
        return "the bias has another width than the weight"
    if any(each.dtype != torch.float32 or not each.is_contiguous() for each in own):
        return "the weights are not contiguous float32"
    return None


def _obstacle_in_size(loader: SparseLoader, model: Any) -> str | None:
    features, rows = loader.dataset.features, min(loader.batch_size, loader.rows)
    entries = rows * len(features.columns) / max(len(features), 1)
    if not backend_for(model.weight).compiles_steps(rows, entries, model.weight.shape[1]):
        return "they are large enough to gain from threads"
    return None


def _is_own_scheduler(scheduler: Any) -> bool:
    """Whether the scheduler is a user's. It might read the weights, so it cannot be run ahead."""
    if scheduler is not None and not type(scheduler).__module__.startswith(("torch.", "trainer.")):
        return True
    return any(map(_is_own_scheduler, getattr(scheduler, "_schedulers", ())))


def has_hooks(model: nn.Module) -> bool:
    """Whether a module or one of its own parameters has a hook. torch has no public way to ask."""
    for name in _HOOK_LISTS:
        if getattr(model, f"_{name}") or getattr(torch_module, f"_global_{name}"):
            return True
    own = [each for each in dict.values(model._parameters) if each is not None]
    return any(each._backward_hooks or each._post_accumulate_grad_hooks for each in own)
