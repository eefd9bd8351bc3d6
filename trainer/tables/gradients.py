"""A table's gradient in its three forms: not yet multiplied out, row-sparse, and dense."""

import torch
from torch import Tensor

from trainer.backends import RowGradient, backend_for
from trainer.layouts import row_sparse


def as_sparse(gradient: RowGradient, weight: Tensor) -> Tensor:
    values = backend_for(gradient.upstream).multiply_out(gradient)
    return row_sparse(gradient.rows, values, weight.shape)


def as_dense(gradient: RowGradient, weight: Tensor) -> Tensor:
    values = backend_for(gradient.upstream).multiply_out(gradient)
    if len(values) == len(weight):
        return values
    return torch.zeros_like(weight).index_copy_(0, gradient.rows, values)


def sum_repeats(gradient: Tensor) -> Tensor:
    """`coalesce`, but free when the rows already increase, and faster on the CPU when not."""
    if gradient.is_coalesced() or gradient.sparse_dim() != 1:
        return gradient.coalesce()
    # Autograd may drop the coalesced flag, and only the private accessors work without it.
    rows, values = gradient._indices()[0], gradient._values()
    if not (rows[1:] > rows[:-1]).all():
        rows, values = backend_for(values).sum_repeats(rows, values, len(gradient))
    return row_sparse(rows, values, gradient.shape)
