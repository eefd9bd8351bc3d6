"""A sparse matrix times a table, and the table's gradient: numba on the CPU, else torch ops."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.errors import DataError
from trainer.sparse.tensors import Csr, row_sparse
from trainer.sparse.threads import launch


def has_kernels(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype == torch.float32 and tensor.is_contiguous()


@functools.cache
def _kernels() -> Any:
    from trainer.sparse import kernels  # numba takes a third of a second to import.

    return kernels


def _arrays(matrix: Csr) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The kernels' view of a CPU matrix, checked, since torch does not check what it is given."""
    offsets, columns, values = (np.ascontiguousarray(part.numpy()) for part in matrix[:3])
    if len(values) != len(columns) or not _kernels().is_valid(offsets, columns, matrix.width):
        raise DataError(
            f"the sparse batch has a column outside 0..{matrix.width - 1}, or row offsets that do "
            "not fit its entries; build it with check_invariants=True to see which"
        )
    return offsets.astype(np.int32, copy=False), columns.astype(np.int32, copy=False), values


def _multiply(parts: Sequence[Any], table: Tensor) -> Tensor:
    """`parts` are CSR offsets, columns and values: arrays for the kernels, or else tensors."""
    offsets, columns, values = parts
    if isinstance(offsets, Tensor):
        return F.embedding_bag(
            columns, table, offsets, mode="sum", per_sample_weights=values, include_last_offset=True
        )
    out = np.empty((len(offsets) - 1, table.shape[1]), np.float32)
    launch(_kernels().multiply, offsets, out.shape[1], *parts, table.detach().numpy(), out)
    return torch.from_numpy(out)


@functools.cache
def _identity(bits: int) -> tuple[np.ndarray, np.ndarray]:
    return np.arange(1 << bits, dtype=np.int32), np.ones(1 << bits, np.float32)


class RowGradient(NamedTuple):
    """The gradient of a table's `rows`, not yet multiplied out: `transposed @ upstream`."""

    rows: Tensor  # Sorted and distinct.
    transposed: Sequence[Any]  # CSR parts with one row for each of `rows`.
    upstream: Tensor

    @classmethod
    def of(cls, parts: Sequence[Any], width: int, upstream: Tensor) -> "RowGradient":
        offsets, columns, values = parts
        if isinstance(offsets, np.ndarray):
            rows, ranks = _kernels().rank_columns(columns, width)
            if upstream.shape[1] == 1:  # Adding up single floats is cheaper than transposing.
                factors = upstream.numpy().ravel()
                sums = _kernels().sum_columns(offsets, ranks, values, len(rows), factors)
                return cls.of_sums(torch.from_numpy(rows), torch.from_numpy(sums[:, None]))
            transposed = _kernels().transpose(offsets, ranks, values, len(rows))
            return cls(torch.from_numpy(rows), transposed, upstream)
        # A stable sort fixes the order of each sum, so the bits are the same on every run.
        ordered, order = columns.sort(stable=True)
        # The one wait for the host: it has to learn how many rows there are.
        distinct, counts = ordered.unique_consecutive(return_counts=True)
        starts = F.pad(counts.cumsum(0), (1, 0))
        sources = Csr(offsets, columns, values, width).row_numbers()[order].long()
        return cls(distinct.long(), (starts, sources, values[order]), upstream)

    @classmethod
    def of_sums(cls, rows: Tensor, sums: Tensor) -> "RowGradient":
        """A CPU gradient that is multiplied out already, so that `transposed` is the identity."""
        counting, ones = _identity(len(rows).bit_length())
        return cls(
            rows, (counting[: len(rows) + 1], counting[: len(rows)], ones[: len(rows)]), sums
        )

    def values(self) -> Tensor:
        return _multiply(self.transposed, self.upstream)


def sum_repeats(gradient: Tensor) -> Tensor:
    """`coalesce`, but free when the rows already increase, and faster on the CPU when not."""
    if gradient.is_coalesced() or gradient.sparse_dim() != 1:
        return gradient.coalesce()
    # Autograd may drop the coalesced flag, and only the private accessors work without it.
    rows, values = gradient._indices()[0], gradient._values()
    if (rows[1:] > rows[:-1]).all():
        return row_sparse(rows, values, gradient.shape)
    if not has_kernels(values):
        return gradient.coalesce()
    picks = Csr(torch.arange(len(rows) + 1), rows, values.new_ones(len(rows)), len(gradient))
    summed = RowGradient.of(_arrays(picks), picks.width, values.view(len(rows), -1))
    return row_sparse(summed.rows, summed.values().view(-1, *values.shape[1:]), gradient.shape)


_deferred: dict[Tensor, list[RowGradient]] = {}


@contextlib.contextmanager
def defer_gradients(tables: Iterable[Tensor]) -> Iterator[dict[Tensor, list[RowGradient]]]:
    """Within this, backward leaves these tables' gradients in the yielded lists, not in `.grad`.

    An optimizer can then sum and apply each row in one pass, never writing the gradient out.
    """
    pending: dict[Tensor, list[RowGradient]] = {table: [] for table in tables}
    _deferred.update(pending)
    try:
        yield pending
    finally:
        for table in pending:
            del _deferred[table]


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, matrix: Csr, sparse_grad: bool) -> Tensor:
        ctx.parts = _arrays(matrix) if has_kernels(table) and matrix.values.is_cpu else matrix[:3]
        ctx.table, ctx.sparse_grad = table, sparse_grad
        return _multiply(ctx.parts, table)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, None, None]:
        if torch.is_grad_enabled():
            raise NotImplementedError("a sparse product has no second derivative; use dense input")
        table = ctx.table
        gradient = RowGradient.of(ctx.parts, table.shape[0], upstream.contiguous())
        if (pending := _deferred.get(table)) is not None:
            pending.append(gradient)
            return None, None, None
        values = gradient.values()
        if ctx.sparse_grad:
            return row_sparse(gradient.rows, values, table.shape), None, None
        if len(values) < len(table):
            values = torch.zeros_like(table).index_copy_(0, gradient.rows, values)
        return values, None, None


def product(matrix: Csr, table: Tensor, sparse_grad: bool = False) -> Tensor:
    """`matrix @ table`, always in the table's precision: autocast has no sparse kernels."""
    if table.dim() != 2 or table.shape[0] != matrix.width:
        raise DataError(
            f"a batch of {matrix.width:,} columns cannot multiply a weight of shape "
            f"{list(table.shape)}; the weight must be (in_features, out_features)"
        )
    if matrix.values.dtype != table.dtype:
        matrix = matrix._replace(values=matrix.values.to(table.dtype))
    if matrix.values.requires_grad:  # Learned values need a gradient that only torch's op gives.
        return F.embedding_bag(
            matrix.columns,
            table,
            matrix.offsets,
            mode="sum",
            sparse=sparse_grad,
            per_sample_weights=matrix.values,
            include_last_offset=True,
        )
    return _Product.apply(table, matrix, sparse_grad)


def compact(matrix: Csr) -> tuple[Tensor, Csr]:
    """The distinct columns in order, and the matrix narrowed to just those."""
    if matrix.values.is_cpu:
        checked = _arrays(matrix._replace(values=matrix.values.detach().float()))[1]
        rows, ranks = map(torch.from_numpy, _kernels().rank_columns(checked, matrix.width))
    else:
        rows, ranks = matrix.columns.unique(return_inverse=True)
    return rows.long(), matrix._replace(columns=ranks.to(matrix.offsets.dtype), width=len(rows))


class _TakeRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, rows: Tensor) -> Tensor:
        ctx.rows, ctx.shape = rows.to(table.device), table.shape
        return table.index_select(0, ctx.rows).to(rows.device)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return row_sparse(ctx.rows, upstream.to(ctx.rows.device), ctx.shape), None


def take_rows(table: Tensor, rows: Tensor) -> Tensor:
    """Sorted, distinct rows of a table, brought to the device of `rows`. Only they travel."""
    return _TakeRows.apply(table, rows)
