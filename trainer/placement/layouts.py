"""Takes torch's sparse tensors apart, and builds them from parts that are known to be valid."""

import functools
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainer.errors import DataError


class Csr(NamedTuple):
    """The parts of a CSR matrix, all on one device. See `SparseRows` for an example."""

    offsets: Tensor
    columns: Tensor
    values: Tensor
    width: int

    @classmethod
    def of(cls, matrix: "Tensor | PaddedCsr") -> "Csr":
        if isinstance(matrix, PaddedCsr):
            return matrix.parts
        if matrix.dim() != 2:
            raise DataError(f"expected a matrix of rows, but found shape {list(matrix.shape)}")
        if matrix.is_sparse and matrix.is_coalesced():
            # Use its own entries: the conversion's alias them, but hide changes from autograd.
            offsets = matrix.to_sparse_csr().crow_indices()
            return cls(offsets, matrix.indices()[1], matrix.values(), matrix.shape[1])
        if matrix.layout != torch.sparse_csr:
            matrix = matrix.to_sparse_csr()
        return cls(matrix.crow_indices(), matrix.col_indices(), matrix.values(), matrix.shape[1])

    @classmethod
    def from_arrays(cls, arrays: Sequence[np.ndarray], width: int) -> "Csr":
        """Build a CPU matrix that shares memory with the arrays of columns and values."""
        offsets, columns, values = arrays
        offsets = offsets.astype(np.int32, copy=False)
        tensor = torch.from_numpy
        return cls(tensor(offsets), tensor(columns), tensor(values), width)

    @classmethod
    def empty(cls, table: Tensor) -> "Csr":
        """Build a matrix with no rows that can be multiplied by `table`."""
        offsets = table.new_zeros(1, dtype=torch.int32)
        return cls(offsets, offsets[:0], table.new_zeros(0), len(table))

    @classmethod
    def stack(cls, matrices: Sequence["Csr"]) -> "Csr":
        """Put the rows of these matrices one below another."""
        offsets, reached = [], 0
        for matrix in matrices:
            offsets.append(matrix.offsets + reached if reached else matrix.offsets)
            reached += len(matrix.columns)
        joined = torch.cat([*(each[:-1] for each in offsets[:-1]), offsets[-1]])
        columns = torch.cat([matrix.columns for matrix in matrices])
        values = torch.cat([matrix.values for matrix in matrices])
        return cls(joined, columns, values, matrices[0].width)

    def to(self, device: torch.device) -> "Csr":
        offsets, columns, values = (part.to(device) for part in self[:3])
        return Csr(offsets, columns, values, self.width)

    def with_columns(self, columns: Tensor, width: int) -> "Csr":
        return Csr(self.offsets, columns.to(self.offsets.dtype), self.values, width)

    def row_numbers(self) -> Tensor:
        """Return the row of each entry. Passing `output_size` avoids a host sync on a GPU."""
        return torch.repeat_interleave(self.offsets.diff(), output_size=len(self.columns))

    def traced_row_numbers(self) -> Tensor:
        """Return the row of each entry, in operators that ONNX has and that suit any size."""
        ends = self.offsets[1:].long()
        marks = ends.new_zeros(self.columns.shape[0] + 1)
        return marks.scatter_add(0, ends, torch.ones_like(ends)).cumsum(0)[:-1]

    def as_layout(self, layout: str) -> Tensor:
        """Convert to "csr", "coo" or "dense". Each row's columns must be sorted and distinct."""
        shape, device = (len(self.offsets) - 1, self.width), self.values.device
        if layout == "csr":
            _silence_beta_warning()
            return torch.sparse_csr_tensor(*self[:3], shape, device=device, check_invariants=False)
        rows, columns = self.row_numbers().long(), self.columns.long()
        if layout == "dense":
            return self.values.new_zeros(shape).index_put_((rows, columns), self.values)
        return coalesced(torch.stack([rows, columns]), self.values, shape)


class PaddedCsr:
    """A sparse batch as its parts. In a CUDA graph, its entries are padded to a fixed number.

    It is no tensor, so only a layer that asks for `Csr.of` can read it. torch's own operators
    would take the padding for data.
    """

    layout, ndim = torch.sparse_csr, 2
    is_sparse_csr, is_sparse = True, False

    def __init__(self, parts: Csr) -> None:
        self.parts, self.device, self.dtype = parts, parts.values.device, parts.values.dtype
        self.shape = torch.Size([parts.offsets.shape[0] - 1, parts.width])

    @property
    def is_cuda(self) -> bool:
        return self.device.type == "cuda"

    def __len__(self) -> int:
        return self.shape[0]

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> torch.Size | int:
        return self.shape if dim is None else self.shape[dim]


def _coo(indices: Tensor, values: Tensor, shape: Sequence[int], is_coalesced: bool) -> Tensor:
    return torch.sparse_coo_tensor(
        indices,
        values,
        list(shape),
        device=values.device,
        check_invariants=False,
        is_coalesced=is_coalesced,
    )


def coalesced(indices: Tensor, values: Tensor, shape: Sequence[int]) -> Tensor:
    """Build a COO tensor from indices that are known to be in range, sorted and distinct."""
    return _coo(indices, values, shape, is_coalesced=True)


def row_sparse(rows: Tensor, values: Tensor, is_distinct: bool, shape: Sequence[int]) -> Tensor:
    """Build a COO tensor that is zero outside `rows`. If `is_distinct`, they must be sorted."""
    if not len(rows):  # Adding to an empty tensor resizes it, which NumPy's memory does not allow.
        rows, values = rows.clone(), values.clone()
    return _coo(rows.unsqueeze(0), values, shape, is_distinct)


@functools.cache
def _silence_beta_warning() -> None:
    """Trigger and hide torch's one-off warning that CSR is in beta, which users cannot act on."""
    with warnings.catch_warnings(action="ignore"):
        torch.zeros(1, 1, device="cpu").to_sparse_csr()
