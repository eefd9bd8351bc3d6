"""Averaging gradients over the ranks, each in the way that suits it.

A parameter goes to torch's DDP once it has had a dense gradient. For tables and the rest, the ranks
first agree, on the host, on what each of them holds.
"""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from trainer.parallel.buckets import Backward, Buckets
from trainer.parallel.endurance import Endurance
from trainer.parallel.module import ModelWithTask
from trainer.placement.collectives import all_gather, all_reduce_sum
from trainer.placement.devices import CPU
from trainer.tables import Deferring, Table, exchange, tables_in

_FEW_WEIGHTS = 1 << 16


class Reducer:
    """Averages the gradients over the ranks, during one call of `fit`."""

    def __init__(self, module: ModelWithTask, device: torch.device, hosts: Any) -> None:
        self._device, self._hosts = device, hosts
        self._names: dict[Tensor, str] = {p: name for name, p in module.named_parameters()}
        tables = tables_in(module)
        self._tables = {w: table for w, table in tables.items() if not table.is_sharded}
        self._bucketed: set[str] = set()
        # A few dense weights can go with a table's exchange, for less than DDP's own work costs.
        dense = sum(each.numel() for each in self._names if each not in tables)
        self._uses_buckets = not tables or dense > _FEW_WEIGHTS
        self._buckets: dict[Tensor, Buckets] = {}  # For each optimizer, by its first parameter.

    def accumulate(
        self,
        loss: Tensor | None,
        run: Backward,
        parameters: Sequence[Tensor],
        endurance: Endurance | None,
    ) -> None:
        """`run` an earlier backward pass of a step. DDP sums only gradients that it saw arrive."""
        buckets = self._choose_buckets(parameters, endurance)
        if loss is not None and buckets is not None:
            buckets.accumulate(loss, run)
        elif loss is not None:
            run(loss)

    def backward(
        self,
        loss: Tensor | None,
        run: Backward,
        parameters: Sequence[Tensor],
        endurance: Endurance | None,
    ) -> None:
        """`run` a step's last backward pass, and leave the mean over ranks in each `.grad`."""
        buckets = self._choose_buckets(parameters, endurance)
        bucketed = set(buckets.parameters if buckets else ())
        others = [each for each in parameters if each not in bucketed]
        sparse = None
        with Deferring([self._tables[weight] for weight in self._tables.keys() & others]):
            if buckets is not None:
                sparse = buckets.backward(loss, run)
            elif loss is not None:
                run(loss)
        if endurance:  # Before the rest, for which a rank that is full would have no room.
            endurance.settle()
        if others:
            self._reduce_afterwards(others)
        if sparse is not None and buckets:
            self._add_sparse(buckets.parameters, sparse)

    def _add_sparse(self, bucketed: Sequence[Tensor], sparse: Mapping[Tensor, Tensor]) -> None:
        """Average and add the sparse gradients of parameters that are dense in other steps."""
        dense = [each.grad for each in bucketed]
        for parameter in bucketed:
            parameter.grad = sparse.get(parameter)
        self._reduce_afterwards(bucketed)
        for parameter, grad in zip(bucketed, dense, strict=True):
            if grad is not None:
                parameter.grad = grad if parameter.grad is None else grad + parameter.grad

    def _choose_buckets(
        self, parameters: Sequence[Tensor], endurance: Endurance | None
    ) -> Buckets | None:
        if not parameters:
            return None
        wanted = [p for p in parameters if p.requires_grad and self._names.get(p) in self._bucketed]
        wanted = [p for p in wanted if p.device == self._device]  # DDP takes one kind of device.
        key = parameters[0]
        if key in self._buckets and not self._buckets[key].holds_exactly(wanted):
            self._buckets.pop(key).close()  # First, or there would be two sets of them.
        if wanted and key not in self._buckets:
            with endurance.enduring() if endurance else contextlib.nullcontext():
                self._buckets[key] = Buckets(wanted, self._hosts)
            if endurance:
                endurance.agree()
        return self._buckets.get(key)

    def _reduce_afterwards(self, parameters: Sequence[Tensor]) -> None:
        tables = [self._tables.get(each) or Table(each) for each in parameters]
        own = torch.tensor([exchange.describe(table) for table in tables], device=CPU)
        described = torch.stack(all_gather(own, self._hosts), dim=1).tolist()
        dense: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
        for table, listed in zip(tables, described, strict=True):
            weight, forms = table.weight, [exchange.Form(*each) for each in listed]
            if not any(form.is_dense for form in forms):
                exchange.average_sparse(table, forms)
                continue
            table.write_out()
            dense.setdefault((weight.device, weight.dtype), []).append(weight)
            is_ever_sparse = weight in self._tables or any(form.is_sparse for form in forms)
            if self._uses_buckets and weight in self._names and not is_ever_sparse:
                self._bucketed.add(self._names[weight])
        for group in dense.values():
            _average_dense(group)

    def close(self) -> None:
        while self._buckets:
            self._buckets.popitem()[1].close()

    def state_dict(self) -> dict[str, Any]:
        """Save what DDP holds: with three ranks or more, a bucket's content sets a sum's order."""
        return {"bucketed": sorted(self._bucketed)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._bucketed = set(state["bucketed"])


def _average_dense(parameters: list[Tensor]) -> None:
    """Average the gradients in one collective. A rank that lacks one adds zeros."""
    grads = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in parameters]
    flat = torch.cat([grad.flatten() for grad in grads])
    all_reduce_sum(flat.div_(dist.get_world_size()))
    means = flat.split([parameter.numel() for parameter in parameters])
    for parameter, mean in zip(parameters, means, strict=True):
        parameter.grad = torch.empty_like(parameter).copy_(mean.view(parameter.shape))
