"""`strategy=ddp`: a process for each device."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parameter import is_lazy

from trainer.batches import Shard
from trainer.errors import ConfigError
from trainer.parallel import lazy_modules
from trainer.parallel.endurance import Endurance
from trainer.parallel.gathering import gather_among_ranks, gathering_with
from trainer.parallel.idle_ranks import Collectives, CollectiveWatch, first_rows
from trainer.parallel.launcher import adopt_srun_ranks, as_duration, join, rank_device
from trainer.parallel.module import ModelWithTask
from trainer.parallel.rank_zero import refusing_collectives, showing_delay
from trainer.parallel.reducer import Reducer
from trainer.parallel.strategies.base import Options, Strategy
from trainer.placement import collectives, map_tensors, named_tensors, to_device
from trainer.placement.devices import CPU
from trainer.placement.shortage import Shortage
from trainer.tasks import StepOutput


class DistributedStrategy(Strategy):
    is_distributed = True
    may_idle_devices = False  # A rank with no rows may have to run the step all the same.
    _needs_every_rank = False  # Whether it always has to.

    def __init__(
        self, module: ModelWithTask, devices: Sequence[torch.device], options: Options
    ) -> None:
        super().__init__(module, devices, options)
        join(self.device, options.timeout)
        self.rank, self.world_size = dist.get_rank(), dist.get_world_size()
        # Sizes and flags go between hosts, so that agreeing on them never waits for a GPU.
        self.hosts = None
        if "gloo" not in dist.get_backend():
            self.hosts = dist.new_group(backend="gloo", timeout=as_duration(options.timeout))
        collectives.link_ranks(self.hosts, options.timeout)
        self._collectives: dict[Any, Collectives] = {}  # By the kind of step, and the modes.
        self._idle_loss: Tensor | None = None
        self._endurance: Endurance | None = None  # Only during an `attempt`.
        self._place()

    def _place(self) -> None:
        self._place_module()
        self._broadcast([each for _, each in named_tensors(self.module) if each not in self.splits])

    def _check_host_parts(self) -> None:
        super()._check_host_parts()
        if self.hosts is not None:
            raise ConfigError(
                "place puts a part on the host, which the program's process group cannot reach; "
                "make it with init_process_group('cpu:gloo,cuda:nccl'), or let the trainer make it"
            )

    @staticmethod
    def choose_devices(device_ids: Sequence[int] | None) -> list[torch.device]:
        adopt_srun_ranks()
        return [rank_device(device_ids)]

    @property
    def places(self) -> list[torch.device | None]:
        return [self.device if rank == self.rank else None for rank in range(self.world_size)]

    def compile(self) -> None:
        self.module.compile_model()

    def initialize(self, shards: Sequence[Shard], predict: bool = False) -> None:
        names = list(lazy_modules.uninitialized(self.module))
        self._dry_run(shards, predict)
        tensors: dict[str, Any] = dict(named_tensors(self.module))
        shapes = self.broadcast_object({n: tensors[n].shape for n in names if self.rank == 0})
        for name, shape in shapes.items():
            if is_lazy(tensors[name]):
                tensors[name].materialize(shape)
        self._broadcast([tensors[name] for name in names])

    def _dry_run(self, shards: Sequence[Shard], predict: bool) -> None:
        if self.rank == 0:  # It has rows in every batch.
            batch = shards[0].moved()
            lazy_modules.dry_run(self.module, self.device, lambda: self.module(batch, predict))
            lazy_modules.require_initialized(self.module)

    def step(self, shards: Sequence[Shard]) -> StepOutput | None:
        return self._call(shards, predict=False)

    def predict(self, shards: Sequence[Shard]) -> Any:
        return self._call(shards, predict=True)

    def _call(self, shards: Sequence[Shard], predict: bool) -> Any:
        self._idle_loss = None
        stand_in = self._stand_in(shards, predict) if getattr(shards, "leaves_idle", False) else []
        if shards or not stand_in:
            return self._run(shards, predict)
        try:
            output = self._run(stand_in, predict, has_rows=False)
        except Exception as error:
            error.add_note(
                "This rank had no rows of a short batch, and ran the step to answer its "
                "collectives. If the step cannot take an empty batch, set data.drop_last=true."
            )
            raise
        if not predict and output.loss_sum.requires_grad:
            self._idle_loss = output.loss_sum * 0  # The backward pass may have collectives too.
        return None

    def _run(self, shards: Sequence[Shard], predict: bool, has_rows: bool = True) -> Any:
        if not shards or (self._endurance and not self._endurance.may_run(shards[0], predict)):
            return None
        gather = functools.partial(gather_among_ranks, hosts=self.hosts, has_rows=has_rows)
        with self.enduring(), gathering_with(gather):
            return self.module(shards[0].moved(), predict)
        return None  # It ran out of memory, and is idle for the rest of the attempt.

    def _stand_in(self, shards: Sequence[Shard], predict: bool) -> list[Shard]:
        """Return what a rank with no rows is to run, if anything. All ranks have to call this."""

        @functools.cache
        def borrow() -> Any:
            lender = -self.all_reduce_max(-self.rank if shards else -self.world_size)
            own = shards[0]._replace(device=CPU).moved() if self.rank == lender else None
            return self.all_gather_object(own)[lender]

        kind = self._collectives_in(borrow, predict)
        if kind == Collectives.OWN:
            return [Shard(first_rows(borrow(), 0), self.device)]
        is_needed = kind == Collectives.GATHER or self._needs_every_rank
        return [Shard(borrow(), self.device)] if is_needed else []

    def calls_own_collectives(self, batch: Any) -> bool:
        return self._collectives_in(lambda: batch, predict=False) == Collectives.OWN

    def _collectives_in(self, batch: Callable[[], Any], predict: bool) -> Collectives:
        """Find which collectives the step calls, by a trial in which all ranks run one batch."""
        module = self.module
        if module.is_bundled:
            return Collectives.NONE
        kind = predict, module.step_name, *(part.training for part in module.modules())
        if kind not in self._collectives:
            shards = [Shard(batch(), self.device)]
            with module.trial(self.all_devices), CollectiveWatch() as watch:
                self._run(shards, predict)
            self._collectives[kind] = Collectives(self.all_reduce_max(watch.seen))
        return self._collectives[kind]

    @contextlib.contextmanager
    def _attempt_on_gpu(self) -> Iterator[None]:
        if self.world_size == 1:
            with super()._attempt_on_gpu():
                yield
            return
        endurance = self._endurance = Endurance(self)
        try:
            yield
            if not endurance.is_settled:
                endurance.settle()
        except Shortage:
            self._reducer.close()  # DDP may have been left in mid-step.
            raise
        finally:
            self._endurance = None

    def enduring(self) -> contextlib.AbstractContextManager[None]:
        return self._endurance.enduring() if self._endurance else super().enduring()

    def backward(
        self, loss_sum: Tensor | None, divisor: Any, parameters: Sequence[Tensor], is_last: bool
    ) -> None:
        idle_loss, self._idle_loss = self._idle_loss, None
        loss_sum = idle_loss if loss_sum is None else loss_sum

        def run(loss: Tensor) -> None:
            with self.enduring():  # torch's engines take the mean over ranks, and not the sum.
                self._run_backward(loss, divisor / self.world_size)

        if self.world_size > 1:
            reduce = self._reducer.backward if is_last else self._reducer.accumulate
            whole = [each for each in parameters if each not in self.splits]
            reduce(loss_sum, run, whole, self._endurance)
        elif loss_sum is not None:
            run(loss_sum)

    @functools.cached_property
    def _reducer(self) -> Reducer:
        return Reducer(self.module, self.device, self.hosts)

    def state_dict(self) -> dict[str, Any]:
        return self._reducer.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state:
            self._reducer.load_state_dict(state)

    def end_training(self) -> None:
        if reducer := vars(self).pop("_reducer", None):
            reducer.close()

    def all_reduce_loss(self, loss_sum: Any, count: Any) -> tuple[Any, Any]:
        sums = torch.zeros(2, device=self.device)
        sums[0] += loss_sum
        sums[1] += count
        collectives.all_reduce_sum(sums)
        return sums[0], sums[1]

    def all_reduce_sum(self, tensor: Tensor) -> None:
        collectives.all_reduce_sum(tensor)

    def all_reduce_maxima(self, numbers: list[int]) -> list[int]:
        return collectives.all_reduce_maxima(numbers, self.hosts)

    def all_gather_object(self, value: Any) -> list[Any]:
        values: list[Any] = [None] * self.world_size
        # On the host first, or each rank would unpickle tensors onto the sender's GPU.
        dist.all_gather_object(values, map_tensors(_host_copy, to_device(value, CPU)), self.hosts)
        return values

    def broadcast_object(self, value: Any) -> Any:
        box = [to_device(value, CPU)]
        dist.broadcast_object_list(box, src=0, group=self.hosts, device=CPU)
        return box[0]

    def broadcast_buffers(self) -> None:
        self._broadcast(list(self.module.buffers()))

    @contextlib.contextmanager
    def rank_zero_only(self, owner: object, method: str) -> Iterator[None]:
        is_ours = str(getattr(getattr(owner, method), "__module__", "")).startswith("trainer.")
        if self.world_size == 1 or is_ours:  # The bundled hooks call no collective.
            yield
            return
        caller = f"{type(owner).__name__}.{method}"
        hosts, self.hosts = self.hosts, None  # So that our own collectives are refused too.
        try:
            with refusing_collectives(caller), showing_delay(caller):
                yield
        finally:
            self.hosts = hosts

    @torch.no_grad()
    def _broadcast(self, tensors: list[Tensor], group: Any = None) -> None:
        for tensor in tensors:
            # A sparse buffer is a constant of the model.
            if not is_lazy(tensor) and tensor.layout == torch.strided:
                packed = tensor.detach().resolve_conj().contiguous()
                dist.broadcast(packed, src=0, group=group)
                if tensor.is_conj() or not tensor.is_contiguous():
                    tensor.copy_(packed)


def _host_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone()  # A view would be pickled with all its storage.
