"""Building sparse tensors on a chosen device, and taking them apart."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainer.errors import DataError, PlacementError
from trainer.placement import DeviceLike, concrete, device_guard


def sparse_tensor(
    indices: Any, values: Any, shape: Sequence[int], device: DeviceLike | None = None
) -> Tensor:
    """A COO tensor on `device`, or else on the device of its inputs, whichever GPU is current."""
    if device is None:
        devices = [part.device for part in (indices, values) if isinstance(part, Tensor)]
        if len(set(devices)) > 1:
            raise PlacementError(
                f"indices are on {devices[0]} but values are on {devices[1]}; "
                "pass device= to say where the sparse tensor belongs"
            )
        device = devices[0] if devices else "cpu"
    device = concrete(device)
    with device_guard(device):
        indices = torch.as_tensor(indices, device=device)
        values = torch.as_tensor(values, device=device)
        if indices.is_floating_point() and indices.numel():
            raise DataError(f"indices must be integers, but their dtype is {indices.dtype}")
        try:
            return torch.sparse_coo_tensor(
                indices.long(),
                values,
                list(shape),
                device=device,
                check_invariants=device.type != "meta",
            )
        except (torch.OutOfMemoryError, PlacementError):
            raise
        except RuntimeError as error:
            raise DataError(f"cannot build a sparse tensor of shape {shape}: {error}") from None


class Csr(NamedTuple):
    """The parts of a CSR matrix, all on one device. See `SparseRows` for an example."""

    offsets: Tensor
    columns: Tensor
    values: Tensor
    width: int

    @classmethod
    def of(cls, matrix: Tensor) -> "Csr":
        if matrix.dim() != 2:
            raise DataError(f"expected a matrix of rows, but found shape {list(matrix.shape)}")
        if matrix.layout != torch.sparse_csr:
            matrix = matrix.to_sparse_csr()
        return cls(matrix.crow_indices(), matrix.col_indices(), matrix.values(), matrix.shape[1])

    def row_numbers(self) -> Tensor:
        """The row of each entry. Giving the size spares a GPU a wait for the host."""
        return torch.repeat_interleave(self.offsets.diff(), output_size=len(self.columns))

    def as_layout(self, layout: str) -> Tensor:
        """A "csr", "coo" or "dense" tensor. Each row's columns must be sorted and distinct."""
        shape, device = (len(self.offsets) - 1, self.width), self.values.device
        if layout == "csr":
            _spend_beta_warning()
            return torch.sparse_csr_tensor(*self[:3], shape, device=device, check_invariants=False)
        rows, columns = self.row_numbers().long(), self.columns.long()
        if layout == "dense":
            return self.values.new_zeros(shape).index_put_((rows, columns), self.values)
        return coalesced(torch.stack([rows, columns]), self.values, shape)


def coalesced(indices: Tensor, values: Tensor, shape: Sequence[int]) -> Tensor:
    """A COO tensor from indices known to be in range, sorted and distinct."""
    return torch.sparse_coo_tensor(
        indices,
        values,
        list(shape),
        device=values.device,
        check_invariants=False,
        is_coalesced=True,
    )


def row_sparse(rows: Tensor, values: Tensor, shape: Sequence[int]) -> Tensor:
    """A tensor that is zero but for `rows`, which are sorted and distinct."""
    if not len(rows):  # Adding to an empty tensor resizes it, which NumPy's memory does not allow.
        rows, values = rows.clone(), values.clone()
    return coalesced(rows.unsqueeze(0), values, shape)


@functools.cache
def _spend_beta_warning() -> None:
    """torch warns once that CSR is in beta, which our users can do nothing about."""
    with warnings.catch_warnings(action="ignore"):
        torch.zeros(1, 1, device="cpu").to_sparse_csr()
