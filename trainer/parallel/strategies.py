"""Where a batch runs. The loop talks to one of these and never asks which."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from trainer.errors import ConfigError
from trainer.parallel.data_parallel import DataParallel, concatenate
from trainer.sparse.shards import take_whole
from trainer.tasks import StepOutput, Task


class Work(nn.Module):
    """A model with its task: what is placed, replicated and run on a shard."""

    def __init__(self, model: nn.Module, task: Task, dtype: torch.dtype | None, kind: str) -> None:
        super().__init__()
        self.model, self.task, self.dtype, self.kind = model, task, dtype, kind
        self.__dict__["compiled"] = None  # Not a submodule, or its tensors would count twice.

    def forward(self, batch: Any, predict: bool = False) -> Any:
        model = self.model if self.compiled is None else self.compiled
        with torch.autocast(self.kind, self.dtype) if self.dtype else contextlib.nullcontext():
            if predict:
                return self.task.predict(model, batch)  # type: ignore[arg-type]
            output = self.task.step(model, batch)  # type: ignore[arg-type]
        if not isinstance(output, StepOutput) or output.loss_sum.dim() != 0:
            raise ConfigError(
                f"{type(self.task).__name__}.step must return StepOutput(loss_sum, count) with a "
                "scalar loss_sum; sum the loss over the rows"
            )
        # Only evaluation needs predictions, so in training they never leave their device.
        return output if not self.training else StepOutput(*output[:2], scalars=output.scalars)


def merge(outputs: Sequence[StepOutput], device: torch.device) -> StepOutput:
    """Several shards' outputs as one, on `device`."""

    def here(value: Tensor | float) -> Any:
        return value.to(device) if isinstance(value, Tensor) else value

    counts = [here(output.count) for output in outputs]
    total = sum(counts)
    scalars: dict[str, Any] = {}
    for output, count in zip(outputs, counts, strict=True):
        for name, value in (output.scalars or {}).items():
            scalars[name] = scalars.get(name, 0) + here(value) * count / at_least_one(total)
    seen = concatenate([(output.predictions, output.targets) for output in outputs], device)
    loss_sum: Any = sum(here(output.loss_sum) for output in outputs)
    return StepOutput(loss_sum, total, seen[0], seen[1], scalars)


def at_least_one(count: Any) -> Any:
    """A count that is safe to divide by: where nothing was counted, the sum is zero too."""
    return count + (count == 0)


class OneDevice:
    """No wrapper and no other process. The other strategies override what they change."""

    rank, ranks = 0, 1
    exchanges_gradients = False

    def __init__(self, work: Work, devices: Sequence[torch.device]) -> None:
        self.work, self.devices, self.device = work, list(devices), devices[0]

    def own_share(self, batch: Any) -> Any:
        """This process's rows of a batch that every process has in full; None if it has none."""
        return batch

    def step(self, batch: Any) -> StepOutput | None:
        """None if this process has no rows in the batch."""
        return self.work.forward(take_whole(batch, self.device))

    def predict(self, batch: Any) -> Any:
        return self.work.forward(take_whole(batch, self.device), predict=True)

    def total(self, loss_sum: Any, count: Any) -> tuple[Any, Any]:
        """The sums over all processes."""
        return loss_sum, count

    def sum_gradients(self, parameters: Sequence[Tensor]) -> None:
        """Leave the sum over all processes in each `.grad`."""

    def share_buffers(self) -> None:
        """Give all processes rank 0's buffers, such as batch norm's statistics."""

    def collect(self, value: Any) -> list[Any]:
        """Every process's value, by rank."""
        return [value]

    def broadcast(self, value: Any) -> Any:
        """Rank 0's value."""
        return value

    def highest(self, number: int) -> int:
        """The largest of all processes' numbers."""
        return number


class Threads(OneDevice):
    """DataParallel: a replica in a thread for each device."""

    exchanges_gradients = True

    def __init__(self, work: Work, devices: Sequence[torch.device]) -> None:
        super().__init__(work, devices)
        self.wrapper = DataParallel(work, [device.index for device in devices])

    def step(self, batch: Any) -> StepOutput:
        return merge(self.wrapper.run_shards(batch), self.device)

    def predict(self, batch: Any) -> Any:
        return self.wrapper(batch, predict=True)
