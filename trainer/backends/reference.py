"""The reference back end, written in torch's operators. It supports every device and dtype."""

from collections.abc import Sequence
from typing import final

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.backends.base import Backend, Product, RowGradient, Rows, Rule, StoredRows
from trainer.placement.devices import upload
from trainer.placement.layouts import Csr, row_sparse

_LONGEST_PIECE = 256


@final
class TorchBackend(Backend):
    name = "torch"

    def supports(self, tensors: Sequence[Tensor], rule: Rule | None) -> bool:
        return True

    def gather_rows(self, stored: StoredRows, rows: np.ndarray) -> Csr:
        device = stored.values.device
        starts = stored.offsets[rows]
        lengths = stored.offsets[rows + 1] - starts
        offsets = np.concatenate([[0], lengths.cumsum()])
        # One copy carries all three to the device.
        plan = torch.from_numpy(np.concatenate([starts - offsets[:-1], lengths, offsets]))
        sizes = [len(rows), len(rows), len(offsets)]
        shifts, repeats, new_offsets = upload(plan, device).split(sizes)
        entries = torch.arange(int(offsets[-1]), device=device)
        entries += shifts.repeat_interleave(repeats, output_size=len(entries))
        columns = stored.columns.index_select(0, entries)
        values = stored.values.index_select(0, entries)
        return Csr(new_offsets.int(), columns, values, stored.width)

    def check(self, matrix: Csr) -> None:
        """Do nothing, since torch's operators check their own indices."""

    def multiply(self, matrix: Csr, dense: Tensor, bias: Tensor | None = None) -> Tensor:
        out = F.embedding_bag(
            matrix.columns,
            dense,
            matrix.offsets,
            mode="sum",
            per_sample_weights=matrix.values,
            include_last_offset=True,
        )
        return out if bias is None else out.add_(bias)

    def compact(self, matrix: Csr) -> tuple[Tensor, Csr]:
        distinct, positions = matrix.columns.unique(return_inverse=True)
        return distinct.long(), matrix.with_columns(positions, len(distinct))

    def multiply_out(self, gradient: Product) -> Rows:
        matrix, upstream = gradient
        ordered, order = matrix.columns.sort(stable=True)
        # The one wait for the host: it has to learn how many rows there are.
        distinct, counts = ordered.unique_consecutive(return_counts=True)
        offsets = F.pad(counts.cumsum(0), (1, 0))
        sources = matrix.row_numbers()[order].long()
        transposed = Csr(offsets, sources, matrix.values[order], len(upstream))
        return Rows(distinct.long(), self._multiply_in_pieces(transposed, upstream))

    def _multiply_in_pieces(self, matrix: Csr, dense: Tensor) -> Tensor:
        """Multiply a matrix whose rows may be long. On a GPU, one thread would sum each of them."""
        offsets, entries = matrix.offsets, len(matrix.columns)
        if matrix.width <= _LONGEST_PIECE:
            return self.multiply(matrix, dense)
        cuts = torch.arange(0, entries, _LONGEST_PIECE, device=offsets.device)
        bounds = torch.cat([offsets, cuts]).sort().values
        pieces = self.multiply(matrix._replace(offsets=bounds), dense)
        numbers = torch.arange(len(pieces), device=offsets.device)
        firsts = torch.searchsorted(bounds, offsets)
        return F.embedding_bag(numbers, pieces, firsts, mode="sum", include_last_offset=True)

    def sum_repeats(self, gradient: Rows, height: int) -> Rows:
        shape = height, *gradient.values.shape[1:]
        summed = row_sparse(*gradient, shape).coalesce()
        return Rows(summed.indices()[0], summed.values())

    def update(
        self, rule: Rule, gradient: RowGradient, weight: Tensor, state: Sequence[Tensor]
    ) -> None:
        if isinstance(gradient, Product):
            gradient = self.multiply_out(gradient)
        rows, values, _ = self.without_repeats(gradient, len(weight))
        weight_rows = weight.index_select(0, rows)
        state_rows = [tensor.index_select(0, rows) for tensor in state]
        rule.apply([weight_rows], [values], [[each] for each in state_rows])
        for tensor, updated in zip([weight, *state], [weight_rows, *state_rows], strict=True):
            tensor.index_copy_(0, rows, updated)
