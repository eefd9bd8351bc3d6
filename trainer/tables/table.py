"""A weight that is read by rows, with its lookup, gradient, update and average."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.backends import TORCH, Product, Rows, Rule, backend_for
from trainer.placement.layouts import Csr
from trainer.placement.memory import prefer_huge_pages
from trainer.tables.average import Decay, RowAverage
from trainer.tables.product import TakeRows, as_sparse, product, rows_of

# While a table defers, its weight has it under this name. Tied layers thus all find the same one.
_DEFERRING = "_deferring_table"


class Table:
    """A weight that is read by rows. Each thing done to it costs what the batch holds.

    A layer has one for as long as it has its weight, as `layer.table`. Subclasses say where the
    rows are if they are not here: `RemoteTable` on another device, `ShardedTable` among the ranks.
    """

    is_sharded = False
    can_defer = True  # Whether its gradient can stay pending, and be applied in one pass.

    def __init__(self, weight: Tensor) -> None:
        self.weight = weight
        self.stored = weight  # Where its rows are read from.
        self.pending: list[Product] = []
        self.arrived: dict[Any, Product] = {}  # From replicas in a backward pass, in any order.
        self.average: RowAverage | None = None  # Only while a run with `trainer.ema_decay` lasts.

    def forget_run(self) -> None:
        """Drop what a run has left: its average, and any gradient of a step that was cut short."""
        self.pending, self.average = [], None

    # Lookup

    def multiply(self, matrix: Csr, bias: Tensor | None = None) -> Tensor:
        """Compute `matrix @ weight + bias`, such that the weight gets a row-sparse gradient."""
        return product(matrix, self.weight, deliver, bias)

    def take_rows(self, rows: Tensor, is_distinct: bool = True) -> Tensor:
        """Read those rows of the weight. Their numbers must be sorted, and say where they go."""
        here = rows.to(self.weight.device)
        return TakeRows.apply(self.weight, self.stored.detach(), here, is_distinct).to(rows.device)

    def gather(self, matrix: Csr, may_pad: bool = False) -> tuple[Csr, Tensor]:
        """Narrow `matrix` to the columns that it uses, and read their rows of the weight.

        `may_pad` allows further columns, which it does not use, where they spare the host a wait.
        """
        backend = backend_for(matrix.values)
        if backend.pads and not may_pad:
            backend = TORCH
        backend.check(matrix)
        rows, narrow = backend.compact(matrix)
        return narrow, self.take_rows(rows, is_distinct=not backend.pads)

    # Pending gradients

    def take_gradient(self) -> Tensor | Product | None:
        """Return `weight.grad` plus the pending gradients, and forget those."""
        pending, self.pending = self.pending, []
        grad = self.weight.grad
        if not pending:
            return grad
        total = Product.sum_of(pending)
        return total if grad is None else grad + as_sparse(total, self.weight)

    def write_out(self) -> None:
        """Add what is pending to `weight.grad`."""
        if self.pending:
            grad = self.take_gradient()
            self.weight.grad = as_sparse(grad, self.weight) if isinstance(grad, Product) else grad

    # The update

    def update(self, rule: Rule, gradient: Tensor | Product, state: Sequence[Tensor]) -> None:
        """Apply `rule` to the rows that a sparse gradient holds, and to no other."""
        tensors = [self.weight, *state]
        if isinstance(gradient, Product):
            backend = backend_for(*tensors, gradient.upstream, rule=rule)
            backend.update(rule, gradient, self.weight, state)
            return
        rows, tensors = _by_rows(gradient, tensors)
        if self.weight.is_complex():  # As torch's optimizers do, take each part for a weight.
            rows = rows._replace(values=torch.view_as_real(rows.values.resolve_conj()))
            tensors = [torch.view_as_real(tensor) for tensor in tensors]
        backend = backend_for(*tensors, rows.values, rule=rule)
        backend.update(rule, rows, tensors[0], tensors[1:])

    # The average

    def start_average(self, decay: Decay) -> RowAverage:
        self.average = RowAverage(self.weight, decay)
        return self.average

    def average_before_update(self, keeps_to_gradient: bool) -> None:
        """Bring the average up to date for the rows that will change: the gradient's, or all."""
        assert self.average is not None
        if not keeps_to_gradient:
            self.average.catch_up()
            return
        if self.weight.grad is not None:
            self.average.catch_up(rows_of(self.weight.grad).rows)
        for matrix, upstream in self.pending:
            self.average.catch_up(backend_for(upstream).compact(matrix)[0].long())


class EmbeddingTable(Table):
    """The weight of one of torch's embeddings, which reads the rows and writes `.grad` itself."""

    can_defer = False


class ComputedTable(Table):
    """Rows that come out of a computation, such as a parametrization. Their gradient is dense."""

    def multiply(self, matrix: Csr, bias: Tensor | None = None) -> Tensor:
        return product(matrix, self.weight, bias=bias)

    def take_rows(self, rows: Tensor, is_distinct: bool = True) -> Tensor:
        return F.embedding(rows.to(self.weight.device), self.weight).to(rows.device)


def new_state(weight: Tensor, start: Tensor | float) -> Tensor:
    """Make an optimizer's tensor for this weight, filled with a number or with saved values."""
    state = prefer_huge_pages(torch.empty_like(weight))
    if isinstance(start, Tensor):
        return state.copy_(start)
    return state.fill_(complex(start, start) if state.is_complex() else start)


class Deferring:
    """Within this, `backward` leaves the tables' gradients in `pending`, and not in `.grad`.

    `update` can then sum and apply each row in one pass, never writing the gradient out.
    """

    def __init__(self, tables: Collection[Table]) -> None:
        self.tables = [table for table in tables if not hasattr(table.weight, _DEFERRING)]

    def __enter__(self) -> None:
        for table in self.tables:
            setattr(table.weight, _DEFERRING, table)

    def __exit__(self, *_: object) -> None:
        for table in self.tables:
            delattr(table.weight, _DEFERRING)
            if table.arrived:
                table.pending += [table.arrived.pop(key) for key in sorted(table.arrived)]


def deliver(gradient: Product, weight: Tensor, order: Any = None) -> Tensor | None:
    """Leave the gradient with the weight's table if that defers, or else give it to autograd.

    A replica's comes with its `order` among all of theirs, so that the sum is repeatable.
    """
    table = getattr(weight, _DEFERRING, None)
    if table is None or _is_watched(weight):
        return as_sparse(gradient, weight)
    if order is None:
        table.pending.append(gradient)
    else:
        table.arrived[order] = gradient
    return None


def _is_watched(weight: Tensor) -> bool:
    """Whether a hook or `autograd.grad` waits for this gradient. torch has no public way to ask."""
    has_hooks = bool(weight._backward_hooks or weight._post_accumulate_grad_hooks)
    return has_hooks or not torch.autograd._is_checkpoint_valid()


def _by_rows(grad: Tensor, tensors: list[Tensor]) -> tuple[Rows, list[Tensor]]:
    """Turn a sparse gradient into rows, and view the tensors so that those are their rows."""
    depth = grad.sparse_dim()
    if depth == 1:
        rows = rows_of(grad)
        return rows._replace(values=rows.values.contiguous()), tensors
    # It holds single elements, not rows: treat each as a row of one.
    grad = grad.coalesce()
    strides = torch.tensor(tensors[0].stride()[:depth], device=grad.device)
    places = (grad.indices() * (strides // strides[-1])[:, None]).sum(0)
    flat = [tensor.view(-1, *grad.shape[depth:]) for tensor in tensors]
    return Rows(places, grad.values().contiguous()), flat
