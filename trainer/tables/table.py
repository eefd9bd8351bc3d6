"""A table's whole life: lookup, pending gradients, their exchange, the update and its state."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from trainer.backends import RowGradient, Rule, backend_for
from trainer.layouts import Csr
from trainer.placement.memory import prefer_huge_pages
from trainer.tables.gradients import as_sparse, sum_repeats
from trainer.tables.product import TakeRows, product

# While a table defers, its weight has it under this name. Tied layers thus all find the same one.
_DEFERRING = "_deferring_table"


class Table:
    """A weight that is read by rows. Each thing done to it costs what the batch holds."""

    def __init__(self, weight: Tensor) -> None:
        self.weight = weight
        self.stored = weight  # Where its rows are read from.
        self.pending: list[RowGradient] = []

    # Lookup

    def multiply(self, matrix: Csr) -> Tensor:
        """`matrix @ weight`, which gives the weight a row-sparse gradient."""
        return product(matrix, self.weight, _deliver)

    def take_rows(self, rows: Tensor) -> Tensor:
        """Sorted, distinct rows."""
        return TakeRows.apply(self.weight, self.stored.detach(), rows)

    def gather(self, matrix: Csr) -> tuple[Csr, Tensor]:
        """`matrix` narrowed to the columns that it uses, and their rows of the weight."""
        backend = backend_for(matrix.values)
        backend.check(matrix)
        rows, narrow = backend.compact(matrix)
        return narrow, self.take_rows(rows)

    # Pending gradients

    @contextlib.contextmanager
    def deferring(self) -> Iterator[None]:
        """Within this, `backward` leaves the gradient in `pending`, and not in `weight.grad`.

        `update` can then sum and apply each row in one pass, never writing the gradient out.
        """
        setattr(self.weight, _DEFERRING, self)
        try:
            yield
        finally:
            delattr(self.weight, _DEFERRING)

    def take_gradient(self) -> Tensor | RowGradient | None:
        """`weight.grad` plus all that is pending, which then is pending no more."""
        pending, self.pending = self.pending, []
        grad = self.weight.grad
        if len(pending) == 1 and grad is None:
            return pending[0]
        for part in pending:  # The table was used more than once.
            sparse = as_sparse(part, self.weight)
            grad = sparse if grad is None else grad + sparse
        return grad

    # Exchange

    def count_gradient_rows(self) -> int:
        """The distinct rows in `weight.grad`, which must be row-sparse. Repeats are summed."""
        assert self.weight.grad is not None
        self.weight.grad = sum_repeats(self.weight.grad)
        return self.weight.grad.indices().shape[1]

    def all_reduce_gradient(
        self, counts: Sequence[int], all_gather: Callable[[Tensor], list[Tensor]]
    ) -> None:
        """Leave the sum over ranks in `weight.grad`, given each one's `count_gradient_rows`."""
        weight, most = self.weight, max(counts)

        def from_all_ranks(padded: Tensor) -> Tensor:
            parts = zip(all_gather(padded), counts, strict=True)
            return torch.cat([part[:count] for part, count in parts])

        # Padded to one length, because all_gather is the collective that gloo and NCCL both have.
        rows = torch.zeros(most, dtype=torch.long, device=weight.device)
        values = weight.new_zeros(most, *weight.shape[1:])
        if weight.grad is not None:
            own = weight.grad.indices().shape[1]
            rows[:own], values[:own] = weight.grad.indices()[0], weight.grad.values()
        if most:
            rows, values = from_all_ranks(rows), from_all_ranks(values)
        joined = torch.sparse_coo_tensor(
            rows[None], values, weight.shape, device=weight.device, check_invariants=False
        )
        weight.grad = sum_repeats(joined)

    # The update, and the state that it keeps

    def update(self, rule: Rule, gradient: Tensor | RowGradient, state: Sequence[Tensor]) -> None:
        """Apply `rule` to the rows that a sparse gradient holds, and to no other."""
        tensors = [self.weight, *state]
        if isinstance(gradient, Tensor):
            gradient, tensors = _by_rows(sum_repeats(gradient), tensors)
        if self.weight.is_complex():  # As torch's optimizers do, take each part for a weight.
            gradient = gradient._replace(upstream=torch.view_as_real(gradient.upstream))
            tensors = [torch.view_as_real(tensor) for tensor in tensors]
        backend = backend_for(*tensors, gradient.upstream, rule=rule)
        backend.update(rule, gradient, tensors[0], tensors[1:])

    def new_state(self, start: Tensor | float) -> Tensor:
        """An optimizer's tensor for this weight, filled with a number or with saved values."""
        state = prefer_huge_pages(torch.empty_like(self.weight))
        if isinstance(start, Tensor):
            return state.copy_(start)
        return state.fill_(complex(start, start) if state.is_complex() else start)


def _deliver(gradient: RowGradient, weight: Tensor) -> Tensor | None:
    """Leave the gradient with the weight's table if that defers, or else give it to autograd."""
    table = getattr(weight, _DEFERRING, None)
    if table is None or _is_watched(weight):
        return as_sparse(gradient, weight)
    table.pending.append(gradient)
    return None


def _is_watched(weight: Tensor) -> bool:
    """Whether a hook or `autograd.grad` waits for this gradient. torch has no public way to ask."""
    has_hooks = bool(weight._backward_hooks or weight._post_accumulate_grad_hooks)
    return has_hooks or not torch.autograd._is_checkpoint_valid()


def _by_rows(grad: Tensor, tensors: list[Tensor]) -> tuple[RowGradient, list[Tensor]]:
    """A coalesced gradient as rows, with the tensors viewed so that those are their rows."""
    indices, values = grad.indices(), grad.values().contiguous()
    depth = grad.sparse_dim()
    if depth == 1:
        return RowGradient(indices[0], None, values), tensors
    # It holds single elements, not rows: treat each as a row of one.
    strides = torch.tensor(tensors[0].stride()[:depth], device=indices.device)
    rows = (indices * (strides // strides[-1])[:, None]).sum(0)
    flat = [tensor.view(-1, *grad.shape[depth:]) for tensor in tensors]
    return RowGradient(rows, None, values), flat
