"""A process for each device, on plain `torch.distributed` collectives.

torch's DistributedDataParallel cannot send sparse gradients over NCCL, and hangs when a rank has
no rows or skips a parameter. Here the ranks first agree, on the host, on what each of them holds.
"""

import os
import time
import uuid
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from trainer.errors import ConfigError, TrainingError
from trainer.parallel.strategies import OneDevice, Work
from trainer.placement import map_tensors, named_tensors, resolve_device_ids, to_device
from trainer.placement.devices import CPU
from trainer.sparse.product import sum_repeats
from trainer.sparse.shards import shard_sizes, take_shard
from trainer.tasks import StepOutput

_NONE, _DENSE = -1, -2  # Otherwise a gradient is described by its number of sparse rows.


def in_job() -> bool:
    """Whether a launcher such as torchrun started this process as a rank."""
    return dist.is_initialized() or {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys()


def local_rank() -> int:
    """Where no launcher says otherwise, all ranks are taken to be on one machine."""
    return int(os.environ.get("LOCAL_RANK", global_rank()))


def global_rank() -> int:
    if dist.is_initialized():
        return dist.get_rank()
    return int(os.environ["RANK"]) if in_job() else 0


def rank_device(device_ids: Sequence[int] | None) -> torch.device:
    """Local rank `r` uses `device_ids[r]`. With no ids it uses GPU `r`, if there are GPUs."""
    local = local_rank()
    if device_ids is None:
        return resolve_device_ids([local] if torch.cuda.is_available() else [])[0]
    if (devices := resolve_device_ids(device_ids)) == [CPU]:
        return CPU
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", max(len(devices), local + 1)))
    if len(devices) != ranks:
        raise ConfigError(
            f"device_ids={list(device_ids)} names {len(devices)} GPU(s), but this machine runs "
            f"{ranks} rank(s); name one GPU for each rank"
        )
    return devices[local]


def join(device: torch.device) -> None:
    """Join the launcher's job, unless the caller has made a process group already."""
    if dist.is_initialized():
        return
    if not in_job():
        raise ConfigError("strategy='ddp' found no job to join; start this program with torchrun")
    use_nccl = device.type == "cuda" and dist.is_nccl_available()
    store, rank, ranks = next(dist.rendezvous("env://"))
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if use_nccl else "gloo",
        store=dist.PrefixStore(_fresh_prefix(store, rank, ranks), store),
        rank=rank,
        world_size=ranks,
    )


def _fresh_prefix(store: dist.Store, rank: int, ranks: int) -> str:
    """A name that all ranks of this attempt share, and that no earlier attempt has used.

    A restarted job gets the launcher's old store, which still lists the dead ranks' addresses.
    Restart counts will not do, as they differ between machines.
    """
    own = uuid.uuid4().hex
    if rank:
        store.set(f"asks/{rank}", own)
        prefix = store.get(f"answer/{own}").decode()
        store.set(f"{prefix}/heard/{rank}", "yes")
        return prefix
    deadline = time.monotonic() + dist.constants.default_pg_timeout.total_seconds()
    for other in range(1, ranks):
        while not store.check([f"{own}/heard/{other}"]):  # The first question may be an old one.
            if time.monotonic() > deadline:
                raise TrainingError(f"rank {other} did not join the job; see its own output")
            store.set(f"answer/{store.get(f'asks/{other}').decode()}", own)
            time.sleep(0.01)
    return own


class Processes(OneDevice):
    exchanges_gradients = True

    def __init__(self, work: Work, devices: Sequence[torch.device]) -> None:
        super().__init__(work, devices)
        join(self.device)
        self.rank, self.ranks = dist.get_rank(), dist.get_world_size()
        # Sizes and flags go between hosts, so that agreeing on them never waits for a GPU.
        self.hosts = None if "gloo" in dist.get_backend() else dist.new_group(backend="gloo")
        self._share([tensor for _, tensor in named_tensors(work)])

    def own_share(self, batch: Any) -> Any:
        sizes = shard_sizes(batch, self.ranks)
        if sizes is None:
            raise ConfigError("the batch holds no tensor with rows, so ranks cannot share it")
        return take_shard(batch, sizes, self.rank, self.device) if sizes[self.rank] else None

    def step(self, batch: Any) -> StepOutput | None:
        return None if batch is None else super().step(batch)

    def predict(self, batch: Any) -> Any:
        return None if batch is None else super().predict(batch)

    def total(self, loss_sum: Any, count: Any) -> tuple[Any, Any]:
        sums = torch.zeros(2, device=self.device)
        sums[0] += loss_sum
        sums[1] += count
        dist.all_reduce(sums)
        return sums[0], sums[1]

    def sum_gradients(self, parameters: Sequence[Tensor]) -> None:
        mine = torch.tensor([_describe(parameter) for parameter in parameters], device=CPU)
        described = torch.stack(self._gather(mine, self.hosts), dim=1).tolist()
        dense: dict[torch.dtype, list[Tensor]] = {}
        for parameter, kinds in zip(parameters, described, strict=True):
            if _DENSE in kinds:
                dense.setdefault(parameter.dtype, []).append(parameter)
            elif max(kinds) != _NONE:
                self._sum_rows(parameter, [max(kind, 0) for kind in kinds])
        for group in dense.values():
            grads = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in group]
            flat = torch.cat([grad.flatten() for grad in grads])
            dist.all_reduce(flat)
            for parameter, grad in zip(group, flat.split([p.numel() for p in group]), strict=True):
                parameter.grad = torch.empty_like(parameter).copy_(grad.view(parameter.shape))

    def _sum_rows(self, table: Tensor, counts: list[int]) -> None:
        # Padded to one length, because all_gather is the collective that both back ends have.
        rows = torch.zeros(max(counts), dtype=torch.long, device=self.device)
        values = table.new_zeros(max(counts), *table.shape[1:])
        if (grad := table.grad) is not None:
            own = counts[self.rank]
            rows[:own], values[:own] = grad.indices()[0], grad.values()
        if max(counts):
            rows, values = (
                torch.cat([part[:n] for part, n in zip(self._gather(each), counts, strict=True)])
                for each in (rows, values)
            )
        joined = torch.sparse_coo_tensor(
            rows[None], values, table.shape, device=self.device, check_invariants=False
        )
        table.grad = sum_repeats(joined)

    def _gather(self, tensor: Tensor, group: Any = None) -> list[Tensor]:
        parts = [torch.empty_like(tensor) for _ in range(self.ranks)]
        dist.all_gather(parts, tensor, group)
        return parts

    def share_buffers(self) -> None:
        self._share(list(self.work.buffers()))

    @torch.no_grad()
    def _share(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            if tensor.layout == torch.strided:  # A sparse buffer is a constant of the model.
                dist.broadcast(packed := tensor.detach().contiguous(), src=0)
                if not tensor.is_contiguous():
                    tensor.copy_(packed)

    def collect(self, value: Any) -> list[Any]:
        values: list[Any] = [None] * self.ranks
        # On the host first, or each rank would unpickle tensors onto the sender's GPU.
        dist.all_gather_object(values, map_tensors(_host_copy, value), self.hosts)
        return values

    def broadcast(self, value: Any) -> Any:
        box = [to_device(value, CPU)]
        dist.broadcast_object_list(box, src=0, group=self.hosts, device=CPU)
        return box[0]

    def highest(self, number: int) -> int:
        box = torch.tensor([number], device=CPU)
        dist.all_reduce(box, dist.ReduceOp.MAX, self.hosts)
        return int(box)


def _host_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().to(CPU, copy=True)  # A view would be pickled with all its storage.


def _describe(parameter: Tensor) -> int:
    if (grad := parameter.grad) is None:
        return _NONE
    if not grad.is_sparse or grad.sparse_dim() != 1:
        return _DENSE
    parameter.grad = sum_repeats(grad)
    return parameter.grad.indices().shape[1]
