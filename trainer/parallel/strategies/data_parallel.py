"""`strategy=dp`: one process, with a replica in a thread for each device after the first."""

import contextlib
import logging
from collections.abc import Sequence
from typing import Any, final

import torch
from torch import Tensor

from trainer.batches import Joiner, Shard
from trainer.parallel import lazy_modules
from trainer.parallel.data_parallel import DataParallel
from trainer.parallel.gathering import ReplicaGather
from trainer.parallel.module import ModelWithTask, merge
from trainer.parallel.strategies.base import Options, Strategy
from trainer.placement import resolve_device_ids
from trainer.tasks import StepOutput

log = logging.getLogger("trainer")


@final
class DataParallelStrategy(Strategy):
    is_distributed = False
    may_idle_devices = True
    rank = 0
    world_size = 1

    def __init__(
        self, module: ModelWithTask, devices: Sequence[torch.device], options: Options
    ) -> None:
        super().__init__(module, devices, options)
        self._place_module()
        ids = [device.index for device in self.devices]
        self.wrapper = DataParallel(module, ids) if len(ids) > 1 else None
        self._lists_seen: set[int | None] = set()

    @staticmethod
    def choose_devices(device_ids: Sequence[int] | None) -> list[torch.device]:
        return resolve_device_ids(device_ids)

    @property
    def places(self) -> list[torch.device | None]:
        return list(self.devices)

    def compile(self) -> None:
        if self.wrapper is None:
            self.module.compile_model()
        else:  # Compiled code is bound to the original's tensors, so replicas could not use it.
            log.warning("Going on uncompiled: on several devices, compiling needs strategy=ddp.")

    def initialize(self, shards: Sequence[Shard], predict: bool = False) -> None:
        batch = shards[0]._replace(device=self.device).moved()
        lazy_modules.dry_run(self.module, self.device, lambda: self.module(batch, predict))

    def step(self, shards: Sequence[Shard]) -> StepOutput:
        if self.wrapper is None:
            return self.module.forward(shards[0].moved())
        return merge(_run_replicas(self.wrapper, shards), self._joiner(shards))

    def predict(self, shards: Sequence[Shard]) -> Any:
        if self.wrapper is None:
            return self.module.forward(shards[0].moved(), predict=True)
        return self._joiner(shards).join(_run_replicas(self.wrapper, shards, predict=True))

    def _joiner(self, shards: Sequence[Shard]) -> Joiner:
        return Joiner(self.device, rows=[shard.rows for shard in shards], seen=self._lists_seen)

    def backward(
        self, loss_sum: Tensor | None, divisor: Any, parameters: Sequence[Tensor], is_last: bool
    ) -> None:
        assert loss_sum is not None
        self._run_backward(loss_sum, divisor)  # Autograd brings the replicas' gradients home.

    def all_reduce_loss(self, loss_sum: Any, count: Any) -> tuple[Any, Any]:
        return loss_sum, count

    def all_reduce_sum(self, tensor: Tensor) -> None:
        """Do nothing, as there is no other rank."""

    def all_reduce_maxima(self, numbers: list[int]) -> list[int]:
        return numbers

    def all_gather_object(self, value: Any) -> list[Any]:
        return [value]

    def broadcast_object(self, value: Any) -> Any:
        return value

    def broadcast_buffers(self) -> None:
        """Do nothing, as replicas get the first device's buffers at each call."""

    def rank_zero_only(self, owner: object, method: str) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()


def _run_replicas(wrapper: DataParallel, shards: Sequence[Shard], **options: Any) -> list[Any]:
    calls = {shard.device: ((shard.moved(),), options) for shard in shards}
    return wrapper.run_calls(calls, ReplicaGather(list(calls)).run)
