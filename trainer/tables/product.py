"""A sparse matrix times a weight under autograd, and the forms that the weight's gradient takes.

That is a `Product` that is not yet multiplied out, a row-sparse tensor, or a dense one.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.backends import Product, Rows, backend_for
from trainer.errors import DataError
from trainer.placement.layouts import Csr, coalesced, row_sparse

# Turns a weight's gradient into what autograd is given for it.
Deliver = Callable[[Product, Tensor], Tensor | None]


def as_sparse(gradient: Product, weight: Tensor) -> Tensor:
    return row_sparse(*backend_for(gradient.upstream).multiply_out(gradient), weight.shape)


def as_dense(gradient: Product, weight: Tensor) -> Tensor:
    return backend_for(gradient.upstream).multiply_out_whole(gradient)


def rows_of(gradient: Tensor) -> Rows:
    """Take a sparse gradient apart. Autograd may drop the flag that the public accessors need."""
    return Rows(gradient._indices()[0], gradient._values(), gradient.is_coalesced())


def sum_repeats(gradient: Tensor) -> Tensor:
    """As `coalesce`, but faster. A back end that pads leaves repeats whose values are zero."""
    if gradient.is_coalesced() or gradient.sparse_dim() != 1:
        return gradient.coalesce()
    rows = rows_of(gradient)
    summed = backend_for(rows.values).without_repeats(rows, len(gradient))
    return row_sparse(*summed, gradient.shape)


def scaled(gradient: Tensor, factor: Tensor | float) -> Tensor:
    """Multiply a sparse gradient by `factor`, into memory of its own."""
    if gradient.sparse_dim() != 1 or not backend_for(gradient._values()).pads:
        gradient = sum_repeats(gradient)  # It leaves less to multiply, unless it pads.
    if gradient.is_coalesced():
        return coalesced(gradient.indices(), gradient.values() * factor, gradient.shape)
    rows, values, is_distinct = rows_of(gradient)
    return row_sparse(rows, values * factor, is_distinct, gradient.shape)


class _Multiply(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, weight: Tensor, bias: Tensor | None, matrix: Csr, deliver: Deliver
    ) -> Tensor:
        backend = backend_for(weight, matrix.values)
        backend.check(matrix)
        # Saved torch's way, so that changing the batch in place is noticed.
        ctx.save_for_backward(matrix.offsets, matrix.columns, matrix.values)
        ctx.weight, ctx.width, ctx.deliver = weight, matrix.width, deliver
        return backend.multiply(matrix, weight, bias)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        offsets, columns, values = ctx.saved_tensors
        upstream, for_weight, for_bias = upstream.contiguous(), None, None
        if ctx.needs_input_grad[0]:
            gradient = Product(Csr(offsets, columns, values, ctx.width), upstream)
            for_weight = ctx.deliver(gradient, ctx.weight)
        if ctx.needs_input_grad[1]:
            for_bias = backend_for(upstream).sum_rows(upstream)
        return for_weight, for_bias, None, None


def refuse_second_derivative() -> None:
    if torch.is_grad_enabled():
        raise NotImplementedError("a sparse product has no second derivative; use dense input")


def product(
    matrix: Csr, weight: Tensor, deliver: Deliver = as_dense, bias: Tensor | None = None
) -> Tensor:
    """Compute `matrix @ weight + bias` in the weight's precision, as autocast has no kernels."""
    require_matching(matrix.width, weight)
    if matrix.values.dtype != weight.dtype or not matrix.values.is_contiguous():
        matrix = matrix._replace(values=matrix.values.to(weight.dtype).contiguous())
    if torch.compiler.is_exporting():
        rows = matrix.offsets.shape[0] - 1
        return with_bias(traced_sums(matrix, weight, matrix.traced_row_numbers(), rows), bias)
    if matrix.values.requires_grad:  # Learned values need a gradient that only torch's op gives.
        out = F.embedding_bag(
            matrix.columns,
            weight,
            matrix.offsets,
            mode="sum",
            sparse=deliver is not as_dense,
            per_sample_weights=matrix.values,
            include_last_offset=True,
        )
        return with_bias(out, bias)
    if bias is not None and _is_a_row_of(weight, bias):
        return _multiply(weight, bias, matrix, deliver)
    return with_bias(_multiply(weight, None, matrix, deliver), bias)


def _multiply(weight: Tensor, bias: Tensor | None, matrix: Csr, deliver: Deliver) -> Tensor:
    if not torch.is_inference_mode_enabled():
        return _Multiply.apply(weight, bias, matrix, deliver)
    # For one served row, autograd's wrapper would take longer than the product.
    backend = backend_for(weight, matrix.values)
    backend.check(matrix)
    return backend.multiply(matrix, weight, bias)


def traced_sums(matrix: Csr, weight: Tensor, places: Tensor, count: int) -> Tensor:
    """Add each entry's row of `weight`, times its value, to its place among `count` sums.

    In ONNX, `embedding_bag` would be a loop over rows. `index_add` would be a ScatterND, which some
    releases of ONNX Runtime divide among threads by entry, so that those of one place race.
    """
    terms = weight.index_select(0, matrix.columns) * matrix.values[:, None]
    sums = terms.new_zeros(count, weight.shape[1])
    return sums.scatter_add(0, places[:, None].expand_as(terms), terms)


def with_bias(out: Tensor, bias: Tensor | None) -> Tensor:
    return out if bias is None else out + bias


def _is_a_row_of(weight: Tensor, bias: Tensor) -> bool:
    """Return whether the bias is just like a row of the weight, so that a kernel can add it."""
    is_alike = bias.dtype == weight.dtype and bias.device == weight.device
    return is_alike and bias.shape == weight.shape[1:] and bias.is_contiguous()


def require_matching(columns: int, weight: Tensor) -> None:
    if weight.dim() != 2 or weight.shape[0] != columns:
        raise DataError(
            f"a batch of {columns:,} columns cannot multiply a weight of shape "
            f"{list(weight.shape)}; the weight must be (in_features, out_features)"
        )


class TakeRows(torch.autograd.Function):
    """Reads sorted rows of a weight. If it is `stored` on another device, only they travel."""

    @staticmethod
    def forward(
        ctx: Any, weight: Tensor, stored: Tensor, rows: Tensor, is_distinct: bool
    ) -> Tensor:
        ctx.rows, ctx.is_distinct, ctx.shape = rows, is_distinct, weight.shape
        return stored.index_select(0, rows.to(stored.device)).to(weight.device)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None, None]:
        return row_sparse(ctx.rows, upstream, ctx.is_distinct, ctx.shape), None, None, None
