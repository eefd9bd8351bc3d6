"""Copying a module to another GPU for one call, leaving its big tables behind.

It follows torch's `replicate`, and uses the same private dicts and hook.
"""

import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import comm

from trainer.sparse import SparseLinear
from trainer.sparse.product import take_rows


class _Copy(torch.autograd.Function):
    """Unlike torch's `Broadcast`, an unused tensor gets no gradient, just as on one device."""

    @staticmethod
    def forward(ctx: Any, device: torch.device, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.home = tensors[0].device
        ctx.set_materialize_grads(False)
        return tuple(comm.broadcast_coalesced(tensors, [ctx.home.index, device.index])[1])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *(None if grad is None else grad.to(ctx.home) for grad in grads)


def _copy_all(tensors: list[Tensor], device: torch.device) -> dict[Tensor, Tensor]:
    copies = {tensor: tensor.to(device) for tensor in tensors if tensor.layout != torch.strided}
    for learns in (True, False):  # Apart, or the frozen ones would come to require gradients.
        dense = [t for t in tensors if t.layout == torch.strided and t.requires_grad == learns]
        if dense:
            copies.update(zip(dense, _Copy.apply(device, *dense), strict=True))
    return copies


class _WeightOnDemand(dict[str, Any]):
    """A table's parameters in a replica. Code that asks for the whole weight still gets it."""

    fetch: Callable[[], Tensor]

    def __getitem__(self, name: str) -> Any:
        if name == "weight" and super().__getitem__(name) is None:
            self[name] = self.fetch()
        return super().__getitem__(name)

    def items(self) -> Iterator[tuple[str, Any]]:  # type: ignore[override]
        return ((name, self[name]) for name in self)

    def values(self) -> Iterator[Any]:  # type: ignore[override]
        return (self[name] for name in self)


def _reads_by_rows(module: nn.Module) -> bool:
    if module._parameters.get("weight") is None:
        return False
    if type(module) in (nn.Embedding, nn.EmbeddingBag):
        return bool(module.sparse) and module.max_norm is None and module.padding_idx is None
    return isinstance(module, SparseLinear)


def _embed(module: Any, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    rows, ranks = input.unique(return_inverse=True)
    narrow = copy.copy(module)
    narrow._parameters, narrow.sparse = {"weight": take_rows(module.weight, rows.long())}, False
    return narrow.forward(ranks.to(input.dtype), *args, **kwargs)


def _leave_table(original: Any, replica: Any, device: torch.device) -> None:
    table, grad_mode = original.weight, torch.is_grad_enabled()

    def fetch() -> Tensor:
        with torch.set_grad_enabled(grad_mode):
            return _copy_all([table], device)[table]

    replica._parameters = _WeightOnDemand(replica._parameters)
    replica._parameters.fetch = fetch
    if isinstance(original, SparseLinear):
        replica.remote_weight = lambda: table
    else:
        replica.forward = functools.partial(_embed, original)


def replicate(module: nn.Module, device: torch.device) -> nn.Module:
    """A replica on `device` whose gradients flow back to `module`."""
    parts = list(module.modules())
    tables = {part for part in parts if _reads_by_rows(part)}
    wanted = {
        tensor: None
        for part in parts
        for name, tensor in (*dict.items(part._parameters), *dict.items(part._buffers))
        if tensor is not None and not (part in tables and name == "weight")
    }
    copies: dict[Any, Any] = _copy_all(list(wanted), device)
    replicas: dict[Any, Any] = {part: part._replicate_for_data_parallel() for part in parts}
    for part, replica in replicas.items():
        replica._modules = {name: replicas.get(child) for name, child in part._modules.items()}
        replica._buffers = {name: copies.get(t) for name, t in dict.items(part._buffers)}
        replica._parameters = {name: copies.get(t) for name, t in dict.items(part._parameters)}
        if part in tables and part.weight not in copies:  # A tied table has come over already.
            _leave_table(part, replica, device)
    return replicas[module]
