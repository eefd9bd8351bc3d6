"""A table of which this rank holds every n-th row, and the two ways of reading it."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.backends import backend_for
from trainer.placement.layouts import Csr
from trainer.placement.shares import Split
from trainer.tables.product import require_matching, with_bias
from trainer.tables.sharded.lookups import Lookups, Request, Route, send_together
from trainer.tables.table import ComputedTable, Table

# From a table and a batch to a row for each of the batch's. It must be a sum over the columns.
Pooling = Callable[[Table, Csr], Tensor]


@dataclasses.dataclass(eq=False)
class _Pooled:
    """Entries go to the owners of their columns, and a partial sum comes back from each."""

    share: Tensor
    pooling: Pooling

    def answer(
        self, asked: tuple[Tensor, ...], entries: Route, rows: Route
    ) -> tuple[Tensor, Route]:
        _, none, no_values, height = Csr.empty(self.share)
        lengths, columns, values = asked or (none, none, no_values)
        lengths, columns, values = send_together(
            (rows, lengths), (entries, columns), (entries, values)
        )
        offsets = F.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
        matrix = Csr(offsets, columns, values, height)
        return self.pooling(Table(self.share), matrix), rows.reversed()


@dataclasses.dataclass(eq=False)
class _Unpooled:
    """Row numbers go to their owners, and the rows come back."""

    share: Tensor
    options: Mapping[str, Any]  # Of `F.embedding`.

    def answer(
        self, asked: tuple[Tensor, ...], entries: Route, rows: Route
    ) -> tuple[Tensor, Route]:
        (numbers,) = asked or (self.share.new_zeros(0, dtype=torch.long),)
        found = F.embedding(entries.send(numbers), self.share, sparse=True, **self.options)
        return found, entries.reversed()


class ShardedTable(Table):
    """A table whose rows are divided among the ranks. Its `weight` is this rank's share."""

    is_sharded = True

    def __init__(
        self,
        share: Tensor,
        split: Split,
        lookups: Lookups,
        poolings: Mapping[str, Pooling],
        options: Mapping[str, Any],
    ) -> None:
        super().__init__(share)
        self.split, self._lookups = split, lookups
        self._unpooled = _Unpooled(share, options)
        self._pooled = {
            name: _Pooled(share, pooling)
            for name, pooling in {"product": _multiply, **poolings}.items()
        }
        lookups.services += [self._unpooled, *self._pooled.values()]

    def multiply(self, matrix: Csr, bias: Tensor | None = None) -> Tensor:
        return with_bias(self.pool("product", matrix), bias)

    def pool(self, name: str, matrix: Csr) -> Tensor:
        share, ranks = self.weight, self.split.ranks
        require_matching(matrix.width, share[:1].expand(self.split.height, -1))
        matrix = matrix._replace(values=matrix.values.to(share.dtype).contiguous())
        if matrix.values.requires_grad:  # Their gradient needs the rows themselves.
            used, rows = self.gather(matrix)
            return self._pooled[name].pooling(ComputedTable(rows), used)
        backend = backend_for(matrix.values)
        backend.check(matrix)
        lengths, columns, values = backend.deal(matrix, ranks)
        counts = lengths.sum(1).tolist()  # The host waits here, since it has to size the exchange.
        request = Request(counts, lengths.shape[1], (lengths.flatten(), columns, values))
        partial_sums = self._lookups.ask(self._pooled[name], request)
        with torch.autocast(share.device.type, enabled=False):
            return partial_sums.unflatten(0, lengths.shape).sum(0)

    def take_rows(self, rows: Tensor, is_distinct: bool = True) -> Tensor:
        ranks = self.split.ranks
        owners = rows % ranks
        order = owners.argsort(stable=True)
        counts = owners.bincount(minlength=ranks).tolist()
        arrived = self._lookups.ask(self._unpooled, Request(counts, 0, (rows[order] // ranks,)))
        return F.embedding(order.argsort(), arrived)


def _multiply(table: Table, matrix: Csr) -> Tensor:
    return table.multiply(matrix)
