"""A table's weight as a replica sees it. Its values stay on the original's device."""

import itertools
from typing import Any

import torch
from torch import Tensor

from trainer.backends import Product, backend_for
from trainer.placement.layouts import Csr
from trainer.tables.product import product, with_bias
from trainer.tables.table import Table, deliver


class _StandIn(torch.autograd.Function):
    """A tensor of the weight's shape that takes no memory. Its gradient goes to the weight."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, device: torch.device) -> Tensor:
        ctx.home = weight.device
        ctx.set_materialize_grads(False)
        strides = [0] * weight.dim()
        return torch.empty_strided(weight.shape, strides, dtype=weight.dtype, device=device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        return None if grad is None else grad.to(ctx.home), None


class RemoteTable(Table):
    """A table in a replica. It fetches just the used rows, yet autograd sees a use of `weight`."""

    def __init__(self, original: Tensor, alias: Tensor, device: torch.device) -> None:
        """`alias` stands for the `original` parameter in this replica, on the same device."""
        super().__init__(_StandIn.apply(alias, device))
        self.original, self.stored = original, alias
        self._is_fetched = False
        self._uses = itertools.count()

    def multiply(self, matrix: Csr, bias: Tensor | None = None) -> Tensor:
        if not backend_for(matrix.values).pads:
            return product(*self.gather(matrix), bias=bias)
        # Padded, the rows would be one for each entry. The entries and their sums are far fewer.
        device = self.weight.device
        order = device.index, next(self._uses)

        def deliver_in_order(gradient: Product, _: Tensor) -> Tensor | None:
            return deliver(gradient, self.original, order)

        sums = product(matrix.to(self.stored.device), self.stored, deliver_in_order)
        return with_bias(sums.to(device), bias)

    def fetch_whole(self) -> Tensor:
        """Give `weight` its values and return it, for code that reads all of it."""
        if not self._is_fetched:
            self.weight.data = self.stored.detach().to(self.weight.device)
            self._is_fetched = True
        return self.weight
