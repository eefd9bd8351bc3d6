"""A vector for each field of a sparse row."""

from collections.abc import Sequence
from numbers import Integral

import numpy as np
import torch
from torch import Tensor, nn

from trainer.backends import backend_for
from trainer.errors import ConfigError, DataError, require_whole_number
from trainer.placement import DeviceLike
from trainer.placement.layouts import Csr
from trainer.placement.memory import prefer_huge_pages
from trainer.tables import TableLayer, product
from trainer.tables.product import traced_sums
from trainer.utils.uncompiled import uncompiled


class FieldEmbedding(TableLayer):
    """Embeds each field of a sparse row: from (rows, sum(fields)) to (rows, len(fields), width).

    `fields` gives the number of features in each, and they lie in that order. A field's vector is
    the sum of its features' rows of `weight`, each times its value. With `fields=[2, 3]`:

        x = [0, 1,   0, 2, 1]   gives   [weight[1],   2 * weight[3] + weight[4]]
    """

    def __init__(
        self,
        fields: Sequence[int],
        width: int,
        device: DeviceLike | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.fields, self.width = checked_fields(fields), width
        require_whole_number("width", width)
        self.in_features = sum(self.fields)
        table = torch.empty(self.in_features, width, device=device, dtype=dtype)
        self.weight = nn.Parameter(prefer_huge_pages(table))
        # Not a buffer, which `to_empty` would lose and a checkpoint would bring back out of date.
        self._starts = np.cumsum(self.fields[:-1], dtype=np.int64)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if not self.weight.is_meta:  # There, normal_ would import torch's compiler.
            nn.init.normal_(self.weight, std=0.01)

    @uncompiled  # The compiler cannot trace sparse tensors.
    def forward(self, x: Tensor) -> Tensor:
        if x.shape[-1] != self.in_features:
            raise DataError(
                f"the batch has {x.shape[-1]:,} columns but the fields have {self.in_features:,} "
                "features; give both the same width"
            )
        table, matrix = self.table, Csr.of(x)
        if torch.compiler.is_exporting():
            return self._traced(matrix)
        matrix = backend_for(matrix.values).split_fields(matrix, self._starts)
        # A sum for every field from every rank would be far more than the rows in use.
        vectors = product(*table.gather(matrix)) if table.is_sharded else table.multiply(matrix)
        return vectors.view(len(x), len(self.fields), self.width)

    def _traced(self, matrix: Csr) -> Tensor:
        """Compute the same without sorting the entries by field, for `torch.export`."""
        rows, fields = matrix.offsets.shape[0] - 1, len(self.fields)
        field_of = torch.from_numpy(np.arange(fields, dtype=np.int32).repeat(self.fields))
        places = matrix.traced_row_numbers() * fields + field_of.index_select(0, matrix.columns)
        sums = traced_sums(matrix, self.weight, places, rows * fields)
        return sums.view(rows, fields, self.width)

    def extra_repr(self) -> str:
        return f"{len(self.fields)} fields, {self.in_features} features, width={self.width}"


def checked_fields(fields: Sequence[int]) -> list[int]:
    sizes = list(fields) if hasattr(fields, "__iter__") else []
    if not sizes or not all(isinstance(size, Integral) and size >= 0 for size in sizes):
        raise ConfigError(
            f"model.fields is {fields!r}; give the number of features in each, as in [943,1682]"
        )
    return list(map(int, sizes))
