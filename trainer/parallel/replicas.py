"""Copying a module to other GPUs for one call, leaving its big tables behind.

It follows torch's `replicate`, and uses the same private dicts and hook.
"""

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parallel import comm

from trainer.placement.scan import placed_modules
from trainer.tables import RemoteTable, leave_table_behind, reads_by_rows


class _Fork(torch.autograd.Function):
    """Gives each replica an alias of each tensor, and sums their gradients in replica order.

    Left to autograd, they would be added as each GPU's thread delivered them, and the bits would
    vary from run to run. The first device's own terms come before this sum: its thread runs
    newer nodes first, and this node is older than all of that device's forward pass.
    """

    @staticmethod
    def forward(ctx: Any, replicas: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.count = len(tensors)
        ctx.set_materialize_grads(False)
        return tuple(tensor.detach() for _ in range(replicas) for tensor in tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *(_sum(grads[first :: ctx.count]) for first in range(ctx.count))


def _sum(grads: Sequence[Tensor | None]) -> Tensor | None:
    given = [grad for grad in grads if grad is not None]
    given.sort(key=lambda grad: grad.is_sparse)  # torch adds sparse to dense, but not the reverse.
    return functools.reduce(operator.add, given) if given else None


class _Copy(torch.autograd.Function):
    """Copies tensors to a GPU. Unlike with torch's `Broadcast`, an unused one gets no gradient."""

    @staticmethod
    def forward(ctx: Any, device: torch.device, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.home = tensors[0].device
        ctx.set_materialize_grads(False)
        resolved = [tensor.resolve_conj() for tensor in tensors]
        copies = comm.broadcast_coalesced(resolved, [ctx.home.index, device.index])[1]
        # A complex tensor arrives as pairs of reals, at an offset that may not suit its dtype.
        return tuple(
            torch.view_as_complex(copy.clone()) if tensor.is_complex() else copy
            for tensor, copy in zip(tensors, copies, strict=True)
        )

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *(None if grad is None else grad.to(ctx.home) for grad in grads)


def _copy_all(tensors: list[Tensor], device: torch.device) -> list[Tensor]:
    copies = {tensor: tensor.to(device) for tensor in tensors if tensor.layout != torch.strided}
    for learns in (True, False):  # Apart, or the frozen ones would come to require gradients.
        dense = [t for t in tensors if t.layout == torch.strided and t.requires_grad == learns]
        if dense:
            copies.update(zip(dense, _Copy.apply(device, *dense), strict=True))
    return [copies[tensor] for tensor in tensors]


def replicate(module: nn.Module, devices: Sequence[torch.device]) -> list[nn.Module]:
    """Return a replica on each of `devices`, whose gradients flow back to `module`.

    What `place` has put elsewhere stays there, and all replicas use it.
    """
    is_placed = {part: device is not None for _, part, device in placed_modules(module)}
    slots = [(part, name, tensor) for part in is_placed for name, tensor in _own_tensors(part)]
    tensors = list({tensor: None for _, _, tensor in slots})
    staying = {tensor: name in part._buffers for part, name, tensor in slots if is_placed[part]}
    travelling = {
        tensor: None
        for part, name, tensor in slots
        if not is_placed[part] and (name != "weight" or not reads_by_rows(part))
    }

    replicas = []
    for device, sources in zip(devices, _aliases(tensors, len(devices)), strict=True):
        sent = _copy_all([sources[tensor] for tensor in travelling], device)
        copies = dict(zip(travelling, sent, strict=True))
        for tensor, is_buffer in staying.items():  # Only the first device's call changes buffers.
            copies[tensor] = tensor.clone() if is_buffer else sources[tensor]
        replicas.append(_assemble(list(is_placed), sources, copies, device))
    return replicas


def _aliases(tensors: list[Tensor], replicas: int) -> list[dict[Tensor, Tensor]]:
    """Return, for each replica, what stands for each tensor on that tensor's own device."""
    sources = [{tensor: tensor for tensor in tensors} for _ in range(replicas)]
    learning = [t for t in tensors if t.requires_grad and t.layout == torch.strided]
    for device in dict.fromkeys(tensor.device for tensor in learning):
        there = [tensor for tensor in learning if tensor.device == device]
        aliases = iter(_Fork.apply(replicas, *there) if replicas else ())
        for own in sources:
            own.update({tensor: next(aliases) for tensor in there})
    return sources


def _own_tensors(part: nn.Module) -> list[tuple[str, Tensor]]:
    named = [*dict.items(part._parameters), *dict.items(part._buffers)]
    return [(name, tensor) for name, tensor in named if tensor is not None]


def _assemble(
    parts: list[Any], sources: Mapping[Any, Tensor], copies: Mapping[Any, Any], device: torch.device
) -> nn.Module:
    """Build a replica of `parts[0]`. A table with no copy is read from its source when used."""
    replicas = {part: _empty_replica(part) for part in parts}
    remote_table = functools.cache(lambda weight: RemoteTable(weight, sources[weight], device))
    for part, replica in replicas.items():
        replica._modules = {name: replicas.get(child) for name, child in part._modules.items()}
        replica._buffers = {name: copies.get(t) for name, t in dict.items(part._buffers)}
        replica._parameters = {name: copies.get(t) for name, t in dict.items(part._parameters)}
        if reads_by_rows(part) and part.weight not in copies:  # A tied table has come over already.
            leave_table_behind(part, replica, remote_table(part.weight))
    return replicas[parts[0]]


def _empty_replica(part: nn.Module) -> Any:
    if isinstance(part, LazyModuleMixin):  # Its own method refuses even when it has its shapes.
        return nn.Module._replicate_for_data_parallel(part)
    return part._replicate_for_data_parallel()
