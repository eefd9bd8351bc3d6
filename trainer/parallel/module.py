"""A model with its task: what is placed, replicated and run on a shard."""

import contextlib
import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from trainer.backends.cpu.cores import cores
from trainer.batches import Joiner
from trainer.errors import ConfigError
from trainer.parallel.batch_norm import WholeBatchNorm
from trainer.parallel.traces import traces_removed
from trainer.placement import randomness
from trainer.tables.sharded import SHARE
from trainer.tasks import StepOutput, Task
from trainer.tasks.base import gatherer

RESERVED_NAMES = ("loss", "rows")  # The loop reports these itself.


class ModelWithTask(nn.Module):
    def __init__(
        self, model: nn.Module, task: Task, autocast: torch.dtype | None, device_type: str
    ):
        super().__init__()
        self.model, self.task = model, task
        self.autocast_dtype, self.device_type = autocast, device_type
        self.__dict__["compiled"] = None  # Not a submodule, or its tensors would count twice.
        self.step_name = "step"  # The task's method. Each of several optimizers has its own.
        self.syncs_batch_norm = False

    def compile_model(self) -> None:
        self.__dict__["compiled"] = torch.compile(self.model)

    def parameters_by_name(self) -> dict[str, nn.Parameter]:
        """Return the parameters as users name them: the model's bare, the task's under `task.`."""
        named = [*self.model.named_parameters(), *self.task.named_parameters(prefix="task")]
        return {_whole_name(name): parameter for name, parameter in named}

    @property
    def is_bundled(self) -> bool:
        """Whether the model and the task are ours, and so treat each row or query by itself."""
        return all(type(each).__module__.startswith("trainer.") for each in (self.model, self.task))

    @contextlib.contextmanager
    def trial(self, devices: Sequence[torch.device]) -> Iterator[None]:
        """Steps within this are not compiled, and leave no trace in the module or a generator."""
        with traces_removed(self), randomness.preserved(devices):
            self.__dict__["compiled"] = None
            yield

    def forward(self, batch: Any, predict: bool = False) -> Any:
        cores.watch()
        parts: Any = self._modules  # To read them as attributes would show in a small step.
        model, task = parts["model"] if self.compiled is None else self.compiled, parts["task"]
        method = getattr(task, "predict" if predict else self.step_name)
        gather = gatherer.get() if self.syncs_batch_norm else None
        if self.autocast_dtype is None and gather is None:
            output = method(model, batch)
        else:
            with contextlib.ExitStack() as modes:
                if self.autocast_dtype is not None:
                    modes.enter_context(torch.autocast(self.device_type, self.autocast_dtype))
                if gather is not None:
                    modes.enter_context(WholeBatchNorm(gather))
                output = method(model, batch)
        if predict:
            return output
        _check_output(output, task, self.step_name)
        if self.training:  # Only evaluation needs predictions, so they need not leave the device.
            return StepOutput(
                output.loss_sum,
                output.count,
                scalars=output.scalars,
                unweighted_count=output.unweighted_count,
            )
        return output


def _whole_name(name: str) -> str:
    return name.removesuffix(SHARE) + "weight" if name.rpartition(".")[2] == SHARE else name


def _check_output(output: Any, task: Task, method: str) -> None:
    if not isinstance(output, StepOutput) or output.loss_sum.dim() != 0:
        raise ConfigError(
            f"{type(task).__name__}.{method} must return StepOutput(loss_sum, count) with a "
            "scalar loss_sum; sum the loss over the rows"
        )
    for name in output.scalars or ():
        if name in RESERVED_NAMES or str(name).startswith("/"):
            raise ConfigError(
                f"{type(task).__name__}.{method} gives a scalar named {name!r}, but the trainer "
                f"uses that name itself; give it another, such as 'own_{name.lstrip('/')}'"
            )


def merge(outputs: Sequence[StepOutput], joiner: Joiner) -> StepOutput:
    """Merge the shards' outputs into one, on the joiner's device."""

    def here(value: Tensor | float) -> Any:
        return value.to(joiner.device) if isinstance(value, Tensor) else value

    counts = [here(output.count) for output in outputs]
    sums: dict[str, Any] = {}
    weights: dict[str, Any] = {}  # A scalar is a mean over the shards that give it.
    for output, count in zip(outputs, counts, strict=True):
        for name, value in (output.scalars or {}).items():
            sums[name] = sums.get(name, 0) + here(value) * count
            weights[name] = weights.get(name, 0) + count
    loss_sum = functools.reduce(operator.add, (here(output.loss_sum) for output in outputs))
    rows = [each.unweighted_count for each in outputs if each.unweighted_count is not None]
    return StepOutput(
        loss_sum,
        sum(counts),
        predictions=joiner.join([output.predictions for output in outputs]),
        targets=joiner.join([output.targets for output in outputs]),
        extras=joiner.join([output.extras for output in outputs]),
        scalars={name: total / at_least_one(weights[name]) for name, total in sums.items()},
        unweighted_count=sum(rows) if rows else None,
    )


def at_least_one(count: Any) -> Any:
    """Replace a count of 0 by 1, to divide by it: where nothing was counted, the sum is 0 too."""
    return count + (count == 0)
