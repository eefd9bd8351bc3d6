"""A table while `torch.export` traces its layer."""

import torch
from torch import Tensor

from trainer.placement.layouts import Csr
from trainer.tables.table import Table


class TracedTable(Table):
    """Reads rows with plain operators, so that no size depends on the values in the batch."""

    def take_rows(self, rows: Tensor, is_distinct: bool = True) -> Tensor:
        return self.weight.index_select(0, rows)

    def gather(self, matrix: Csr, may_pad: bool = False) -> tuple[Csr, Tensor]:
        """Give each entry a column of its own, as the number of distinct ones is not known."""
        entries = matrix.columns.shape[0]
        own = torch.arange(entries, device=matrix.columns.device)
        return matrix.with_columns(own, entries), self.take_rows(matrix.columns)
