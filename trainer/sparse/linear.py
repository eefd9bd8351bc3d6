"""A linear layer whose cost follows the non-zeros of its input."""

import torch
from torch import Tensor, nn

from trainer.backends.functions import linear, runs_in_blocks
from trainer.errors import DataError
from trainer.placement import DeviceLike
from trainer.placement.memory import prefer_huge_pages
from trainer.tables import TableLayer
from trainer.tables.product import with_bias

_TYPICAL_NONZEROS = 256


class SparseLinear(TableLayer):
    """A linear layer, `x @ weight + bias`, for a sparse or dense `x` of shape (rows, in_features).

    `weight` is (in_features, out_features), so a feature's weights lie together. A sparse `x`
    gives it a row-sparse gradient.
    """

    bias: Tensor | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: DeviceLike | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        table = torch.empty(in_features, out_features, device=device, dtype=dtype)
        self.weight = nn.Parameter(prefer_huge_pages(table))
        bias_parameter = nn.Parameter(table.new_empty(out_features)) if bias else None
        self.register_parameter("bias", bias_parameter)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        # The fan-in that matters is a row's non-zeros, however wide the input is.
        bound = min(max(self.in_features, 1), _TYPICAL_NONZEROS) ** -0.5
        nn.init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        self.require_width(x.shape[-1])
        if x.layout != torch.strided:
            return self._multiply(x, self.bias)
        if runs_in_blocks(x, self.weight, self.bias):
            return linear(x, self.weight.T, self.bias)
        return with_bias(x @ self.weight, self.bias)

    def require_width(self, columns: int) -> None:
        if columns != self.in_features:
            raise DataError(
                f"the batch has {columns:,} columns but the layer was built for "
                f"in_features={self.in_features:,}; give both the same width"
            )

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, bias={self.bias is not None}"
