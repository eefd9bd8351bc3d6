"""Whether a run is so plainly ours that a back end can take its steps whole.

Anything of the user's that a step would call stands in the way, as a kernel would pass it over.
"""

from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as torch_module

from trainer import optim, tasks
from trainer.backends import backend_for
from trainer.batches import GROUP, WEIGHT
from trainer.loop.feed import Feed
from trainer.loop.own_code import is_patched
from trainer.loop.settings import Settings
from trainer.loop.step.optimization import Optimization
from trainer.optim.base import parameters_of
from trainer.sparse import SparseLinear, SparseLoader

_TASKS = tasks.Classification, tasks.Multilabel, tasks.Regression
_OPTIMIZERS = optim.SGD, optim.Adagrad, optim.Adam
_HOOK_LISTS = "forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks"
_FORWARD_METHODS = "__call__", "forward", "_multiply"


def is_linear_on_cpu(train: Feed) -> bool:
    strategy = train.strategy
    is_alone = strategy.world_size == 1 and strategy.device.type == "cpu" and not strategy.splits
    return is_alone and isinstance(strategy.module.model, SparseLinear)


def obstacle(train: Feed, settings: Settings, optimization: Optimization) -> str | None:
    """Why a linear model's steps on the CPU cannot be compiled, if they cannot."""
    module = train.strategy.module
    optimizer: Any = optimization.optimizer
    plain = Settings()
    for name in ("accumulate", "clip_norm", "precision", "compile", "ema_decay"):
        if getattr(settings, name) != getattr(plain, name):
            return f"trainer.{name} is set"
    if type(module.task) not in _TASKS or is_patched(module.task):
        return f"the task is a {type(module.task).__name__}"
    if type(optimizer) not in _OPTIMIZERS or is_patched(optimizer):
        return "the optimizer is not trainer.optim's SGD, Adagrad or Adam"
    if optimizer.has_step_hooks():
        return "the optimizer has hooks"
    if _is_own_scheduler(optimization.schedule.scheduler):
        return "the scheduler is a class of its own"
    loader, model = train.loader, module.model
    return (
        obstacle_in_loader(loader)
        or _obstacle_in_model(model, optimizer)
        or _obstacle_in_size(loader, model)
    )


def obstacle_in_loader(loader: Any) -> str | None:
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
    if _has_hooks(model) or torch.is_anomaly_enabled():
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
    """A schedule is run ahead of the steps, and such a one might look at the weights."""
    if scheduler is not None and not type(scheduler).__module__.startswith(("torch.", "trainer.")):
        return True
    return any(map(_is_own_scheduler, getattr(scheduler, "_schedulers", ())))


def _has_hooks(model: nn.Module) -> bool:
    """torch has no public way to ask."""
    for name in _HOOK_LISTS:
        if getattr(model, f"_{name}") or getattr(torch_module, f"_global_{name}"):
            return True
    return any(p._backward_hooks or p._post_accumulate_grad_hooks for p in model.parameters())
