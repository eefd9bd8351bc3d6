"""A linear layer whose cost follows the non-zeros of its input."""

import ctypes
import mmap
from collections.abc import Callable

import torch
from torch import Tensor, nn

from trainer.errors import DataError
from trainer.placement import DeviceLike
from trainer.sparse.product import compact, product, take_rows
from trainer.sparse.tensors import Csr

_HUGE_PAGE = 2 << 20
_TYPICAL_NONZEROS = 256


class SparseLinear(nn.Module):
    """`x @ weight + bias` for a sparse or dense `x` of shape (rows, in_features).

    `weight` is (in_features, out_features), so a feature's weights lie together. A sparse `x`
    gives it a row-sparse gradient.
    """

    bias: Tensor | None
    # In a replica that fetches only the rows it needs: the original's weight.
    remote_weight: Callable[[], Tensor] | None = None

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
        self.register_parameter(
            "bias", nn.Parameter(table.new_empty(out_features)) if bias else None
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        # The fan-in that matters is a row's non-zeros, however wide the input is.
        bound = min(max(self.in_features, 1), _TYPICAL_NONZEROS) ** -0.5
        nn.init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[-1] != self.in_features:
            raise DataError(
                f"the batch has {x.shape[-1]:,} columns but the layer was built for "
                f"in_features={self.in_features:,}; give both the same width"
            )
        out = x @ self.weight if x.layout == torch.strided else self._product(x)
        return out if self.bias is None else out + self.bias

    # The compiler cannot trace sparse tensors. The public `disable` would import it at once.
    @torch._disable_dynamo
    def _product(self, x: Tensor) -> Tensor:
        if self.remote_weight is not None:
            return product(*self.gather(x))
        weight = self.weight
        # A computed weight, as from a parametrization, needs a dense gradient to pass back.
        own = vars(self).get("_former_parameters", self._parameters)  # In torch's own replicas.
        is_copy = "_is_replica" in vars(self) and "weight" in own
        return product(Csr.of(x), weight, sparse_grad=weight.is_leaf or is_copy)

    def gather(self, x: Tensor) -> tuple[Csr, Tensor]:
        """`x` narrowed to the columns that it uses, and their rows of `weight`."""
        rows, narrow = compact(Csr.of(x))
        table = self.weight if self.remote_weight is None else self.remote_weight()
        return narrow, take_rows(table, rows)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, bias={self.bias is not None}"


def prefer_huge_pages(untouched: Tensor) -> Tensor:
    """Ask Linux for 2 MB pages. With small ones, each scattered row costs a page-table walk."""
    if untouched.is_cpu and untouched.nbytes >= _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -untouched.data_ptr() % mmap.PAGESIZE
        start = ctypes.c_void_p(untouched.data_ptr() + skipped)
        length = ctypes.c_size_t(untouched.nbytes - skipped)
        ctypes.CDLL(None).madvise(start, length, mmap.MADV_HUGEPAGE)
    return untouched
