"""The interface of a strategy. The loop never asks which one it has."""

import abc
import contextlib
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.dropout import _DropoutNd
from torch.overrides import has_torch_function_unary

from trainer.batches import Shard
from trainer.errors import ConfigError
from trainer.parallel.module import ModelWithTask
from trainer.parallel.spreading import spread
from trainer.placement import named_tensors
from trainer.placement.devices import CPU
from trainer.placement.parts import Place, describe, find_parts, place
from trainer.placement.scan import placed_modules
from trainer.placement.shares import Split
from trainer.placement.shortage import Shortage, usage_at
from trainer.tasks import StepOutput

log = logging.getLogger("trainer")
_NO_SHORTAGE = contextlib.nullcontext()  # The host has none that could be survived.


class Options(NamedTuple):
    timeout: float | None = None  # Seconds for which a rank waits for the others.
    blocks: Sequence[str] | None = None  # The modules that FSDP2 gathers one at a time.
    place: Place | None = None  # The submodules that live elsewhere than on the first device.


class Strategy(abc.ABC):
    """Places a module on `devices[0]`, wraps it, runs it, and keeps the ranks in agreement.

    Every rank makes the same calls in the same order. One that has no rows passes no shards.
    """

    is_distributed: ClassVar[bool]  # Whether each device needs a process, started by a launcher.
    may_idle_devices: ClassVar[bool]  # Whether a short batch may go to fewer than it could.
    rank: int
    world_size: int

    def __init__(
        self, module: ModelWithTask, devices: Sequence[torch.device], options: Options
    ) -> None:
        self.module, self.devices, self.device = module, list(devices), devices[0]
        self.options, self._run_backward = options, Backward()
        self.splits: dict[Tensor, Split] = {}  # For each parameter that is one rank's share.
        self.all_devices = list(devices)  # Also those that hold only parts, and run no shard.

    def parameters_by_name(self) -> dict[str, nn.Parameter]:
        """Return the parameters that the optimizer is to be made from."""
        return self.module.parameters_by_name()

    # Placing and wrapping

    def _place_module(self) -> None:
        """Move the module to the first device, and the parts that `place` names to theirs."""
        model, wanted = self.module.model, self.options.place or {}
        if wanted == "auto":
            parts = self.broadcast_object(spread(model, self.devices))
            log.info(f"place=auto puts {describe(parts or {'': self.device})}.")
        else:
            parts = find_parts(model, wanted)
        if not wanted and not self.splits:  # Shares are on their device before the rest.
            _say_if_spread(model, self.device)
        if self.device != CPU and CPU in parts.values():
            self._check_host_parts()
            self.all_devices.append(CPU)
        by_module = {model.get_submodule(name): device for name, device in parts.items()}
        place(self.module, self.device, by_module)
        self.devices[1:] = [each for each in self.devices[1:] if each not in parts.values()]
        if len(self.devices) > 1:
            _say_if_dropout_is_shared(model)

    def _check_host_parts(self) -> None:
        if self.module.autocast_dtype == torch.float16:
            raise ConfigError(
                "place puts a part on the host, so set trainer.precision=bf16, not fp16"
            )

    @staticmethod
    @abc.abstractmethod
    def choose_devices(device_ids: Sequence[int] | None) -> list[torch.device]:
        """Return the devices of this process."""

    @property
    @abc.abstractmethod
    def places(self) -> list[torch.device | None]:
        """The device for each part of a global batch; None for a part that another rank runs."""

    @abc.abstractmethod
    def compile(self) -> None:
        """`torch.compile` the model, or say why not."""

    @abc.abstractmethod
    def initialize(self, shards: Sequence[Shard], predict: bool = False) -> None:
        """Give lazy modules their shapes and weights, from a first batch."""

    # Running a batch

    @abc.abstractmethod
    def step(self, shards: Sequence[Shard]) -> StepOutput | None:
        """Run the task's step on this process's shards. Return one output, on the first device."""

    @abc.abstractmethod
    def predict(self, shards: Sequence[Shard]) -> Any:
        """Return the task's predictions for this process's shards, or None if it has no shard."""

    def calls_own_collectives(self, batch: Any) -> bool:
        """Return whether the step calls any but `all_gather`. All ranks give the same batch."""
        return False

    # Running out of memory

    def attempt(self) -> contextlib.AbstractContextManager[None]:
        """Surround steps and backward passes. If one runs out of memory, all raise `Shortage`."""
        return _NO_SHORTAGE if self.device == CPU else self._attempt_on_gpu()

    @contextlib.contextmanager
    def _attempt_on_gpu(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            if (usage := usage_at(error, self.device)) is None:
                raise
            raise Shortage(usage) from None

    def enduring(self) -> contextlib.AbstractContextManager[None]:
        """Surround any further work within an `attempt` that may run out of memory on one rank."""
        return contextlib.nullcontext()

    # Gradients

    @abc.abstractmethod
    def backward(
        self, loss_sum: Tensor | None, divisor: Any, parameters: Sequence[Tensor], is_last: bool
    ) -> None:
        """Add the gradient of `loss_sum / divisor`, where all ranks give the same `divisor`.

        After the step's last batch, the `parameters` have its sum over ranks and batches.
        """

    def state_dict(self) -> dict[str, Any]:
        """Return what the strategy has found out in training, which a resume needs."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:  # noqa: B027
        """Restore a state, which may have been saved by another strategy."""

    def end_training(self) -> None:  # noqa: B027
        """Forget that state, and free what only training needs."""

    # Agreeing across ranks

    @abc.abstractmethod
    def all_reduce_loss(self, loss_sum: Any, count: Any) -> tuple[Any, Any]:
        """Return both values summed over all ranks, without waiting for the device."""

    @abc.abstractmethod
    def all_reduce_sum(self, tensor: Tensor) -> None:
        """Sum the tensor over all ranks, in place and on its device."""

    @abc.abstractmethod
    def all_reduce_maxima(self, numbers: list[int]) -> list[int]:
        """Return the element-wise maximum of all ranks' lists."""

    def all_reduce_max(self, number: int) -> int:
        return self.all_reduce_maxima([number])[0]

    @abc.abstractmethod
    def all_gather_object(self, value: Any) -> list[Any]:
        """Return every rank's value, in rank order."""

    @abc.abstractmethod
    def broadcast_object(self, value: Any) -> Any:
        """Return rank 0's value on every rank."""

    @abc.abstractmethod
    def broadcast_buffers(self) -> None:
        """Give all ranks rank 0's buffers, such as batch norm's statistics."""

    @abc.abstractmethod
    def rank_zero_only(self, owner: object, method: str) -> contextlib.AbstractContextManager[Any]:
        """Guard a call that the other ranks do not make, so that it cannot hang them."""


def _say_if_spread(model: nn.Module, device: torch.device) -> None:
    found = dict.fromkeys(str(tensor.device) for _, tensor in named_tensors(model))
    if len(found) > 1 and "meta" not in found:
        log.warning(
            f"The model was on {' and '.join(found)}, and is moved whole to {device}. To keep its "
            "parts apart, name them in place."
        )


def _say_if_dropout_is_shared(model: nn.Module) -> None:
    for prefix, module, device in placed_modules(model):
        if device is not None and isinstance(module, _DropoutNd) and module.p:
            log.warning(
                f"All replicas share the dropout {prefix[:-1]} on {device}, and draw from it in no "
                "fixed order, so this run cannot be repeated exactly. Place only the layers with "
                "weights, or use strategy=ddp."
            )
            return


class Backward:
    """Runs the backward pass of `loss_sum / divisor`.

    It starts from 1 / divisor and keeps that tensor, which saves a tenth of a small step.
    """

    def __init__(self) -> None:
        self._seeds: dict[Any, Tensor] = {}

    def __call__(self, loss_sum: Tensor, divisor: Tensor | float) -> None:
        if isinstance(divisor, Tensor):
            loss_sum.backward(torch.ones_like(loss_sum) / divisor)
        elif has_torch_function_unary(loss_sum):
            loss_sum.backward(self._seed(loss_sum, divisor))
        else:  # Past `backward`'s checks of its arguments, which take another tenth.
            start = (loss_sum,), (self._seed(loss_sum, divisor),)
            options: Any = {"allow_unreachable": True, "accumulate_grad": True}
            torch.autograd._engine_run_backward(*start, False, False, (), **options)

    def _seed(self, loss_sum: Tensor, divisor: float) -> Tensor:
        key = divisor, loss_sum.dtype, loss_sum.device
        # A CUDA graph needs one of its own, and a backward function may have written to it.
        if loss_sum.is_cuda and torch.cuda.is_current_stream_capturing():
            return torch.full_like(loss_sum, 1 / divisor)
        if key not in self._seeds or self._seeds[key]._version:
            self._seeds = {key: torch.full_like(loss_sum, 1 / divisor)}
        return self._seeds[key]
