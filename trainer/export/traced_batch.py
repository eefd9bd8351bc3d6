"""The sparse batch that a model sees while it is traced, as torch cannot trace sparse tensors."""

from collections.abc import Callable
from typing import Any, NoReturn, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.export.failures import Untraceable
from trainer.placement.layouts import Csr, PaddedCsr
from trainer.tables.product import product, with_bias


class _NoSuchMethod(Untraceable, AttributeError):
    """It is an `AttributeError` too, so that `hasattr` keeps working."""


class TracedBatch(PaddedCsr):
    """Our layers read its parts. For a model in plain torch, it also acts as a sparse tensor.

    That covers its accessors, `to_dense`, and its products with a dense matrix.
    """

    requires_grad = False

    def __init__(self, parts: Csr, layout: torch.layout) -> None:
        super().__init__(parts)
        self.layout = layout
        self.is_sparse, self.is_sparse_csr = layout == torch.sparse_coo, layout == torch.sparse_csr

    # A loader's CSR batch has 32-bit indices, and its COO batch has 64-bit ones.

    def crow_indices(self) -> Tensor:
        return self.parts.offsets.int()

    def col_indices(self) -> Tensor:
        return self.parts.columns.int()

    def indices(self) -> Tensor:
        return torch.stack([self.parts.traced_row_numbers(), self.parts.columns])

    def values(self) -> Tensor:
        return self.parts.values

    def coalesce(self) -> Self:
        return self

    def float(self) -> Self:
        return self

    def to_sparse_csr(self) -> Self:
        return type(self)(self.parts, torch.sparse_csr)

    def to_sparse_coo(self) -> Self:
        return type(self)(self.parts, torch.sparse_coo)

    def to_dense(self) -> Tensor:
        (rows, width), values = self.shape, self.parts.values
        places = self.parts.traced_row_numbers() * width + self.parts.columns
        return values.new_zeros(rows * width).scatter_add(0, places, values).view(rows, width)

    def matmul(self, other: Tensor) -> Tensor:
        if other.dim() == 1:
            return product(self.parts, other[:, None])[:, 0]
        return product(self.parts, other)

    __matmul__ = mm = matmul

    def __getattr__(self, name: str) -> NoReturn:
        raise _NoSuchMethod(_unsupported(f"x.{name}"))

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Tensor:
        if function not in _PRODUCTS or not args or not isinstance(args[0], cls):
            raise Untraceable(_unsupported(getattr(function, "__name__", str(function))))
        return _PRODUCTS[function](*args, **(kwargs or {}))


def _linear(input: TracedBatch, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return with_bias(input @ weight.T, bias)


def _unsupported(name: str) -> str:
    return (
        f"{name} cannot be traced on a sparse batch. Use SparseLinear, x @ weight, x.values() and "
        "the indices, or x.to_dense()"
    )


_PRODUCTS: dict[Any, Callable[..., Tensor]] = {
    F.linear: _linear,
    torch.matmul: TracedBatch.matmul,
    torch.mm: TracedBatch.matmul,
    torch.sparse.mm: TracedBatch.matmul,
}
