"""Averaging the gradient of a table that every rank holds whole.

It travels in the smaller of two forms: as its rows, or as the two factors of its `Product`, which
are the batch's entries and the upstream gradient.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.backends import Product, backend_for
from trainer.placement.collectives import all_gather
from trainer.placement.layouts import Csr, row_sparse
from trainer.tables.product import rows_of, sum_repeats
from trainer.tables.table import Table, deliver


class Form(NamedTuple):
    """What a rank holds of a gradient. All zeros stand for none."""

    is_dense: int = 0
    is_sparse: int = 0
    rows: int = 0
    is_product: int = 0
    batch_rows: int = 0
    entries: int = 0


def describe(table: Table) -> Form:
    if len(table.pending) == 1 and table.weight.grad is None:
        matrix, upstream = table.pending[0]
        distinct, _ = backend_for(upstream).compact(matrix)
        return Form(0, 1, len(distinct), 1, len(upstream), len(matrix.columns))
    table.write_out()
    grad = table.weight.grad
    if grad is None:
        return Form()
    if not grad.is_sparse or grad.sparse_dim() != 1:
        return Form(is_dense=1, is_sparse=grad.is_sparse)
    table.weight.grad = sum_repeats(grad)
    return Form(is_sparse=1, rows=len(rows_of(table.weight.grad).rows))


def average_sparse(table: Table, forms: Sequence[Form]) -> None:
    """Give the table the mean over ranks, from what each one has `describe`d."""
    if not any(form.is_sparse for form in forms):
        return
    if _factors_are_smaller(table.weight, forms):
        table.weight.grad = deliver(_gather_factors(table, forms), table.weight)
    else:
        table.write_out()
        table.weight.grad = _gather_rows(table.weight, [form.rows for form in forms])


def _factors_are_smaller(weight: Tensor, forms: Sequence[Form]) -> bool:
    if any(form.is_sparse and not form.is_product for form in forms):
        return False
    index, value = torch.int32.itemsize, weight.element_size()
    row = weight.shape[1:].numel() * value
    as_rows = sum(form.rows * (2 * index + row) for form in forms)
    as_factors = sum(f.entries * (index + value) + f.batch_rows * (index + row) for f in forms)
    return as_factors < as_rows


def _gather_factors(table: Table, forms: Sequence[Form]) -> Product:
    weight = table.weight
    if table.pending:
        matrix, upstream = table.pending.pop()
    else:
        matrix, upstream = Csr.empty(weight), weight.new_zeros(0, weight.shape[1])
    rows, entries = [form.batch_rows for form in forms], [form.entries for form in forms]
    lengths = _concatenated(matrix.offsets.diff().int(), rows)
    offsets = F.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    columns = _concatenated(matrix.columns.int(), entries)
    whole = Csr(offsets, columns, _concatenated(matrix.values, entries), len(weight))
    return Product(whole, _concatenated(upstream, rows).div_(len(forms)))


def _gather_rows(weight: Tensor, counts: Sequence[int]) -> Tensor:
    if weight.grad is None:
        rows, values = weight.new_zeros(0, dtype=torch.long), weight.new_zeros(0, *weight.shape[1:])
    else:
        rows, values, _ = rows_of(weight.grad)
    rows, values = _concatenated(rows, counts), _concatenated(values, counts).div_(len(counts))
    return sum_repeats(row_sparse(rows, values, False, weight.shape))


def _concatenated(own: Tensor, lengths: Sequence[int]) -> Tensor:
    """Join every rank's tensor, in order. They travel padded, as gloo gathers only equal sizes."""
    padded = own.new_zeros(max(lengths), *own.shape[1:])
    padded[: len(own)] = own
    if not len(padded):
        return padded
    return torch.cat([part[:n] for part, n in zip(all_gather(padded), lengths, strict=True)])
