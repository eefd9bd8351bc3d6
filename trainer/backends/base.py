"""The interface of a back end, and the types that its methods take and return."""

import abc
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainer.placement.devices import upload
from trainer.placement.layouts import Csr


class StoredRows(NamedTuple):
    """A dataset's CSR matrix. Its offsets stay on the host, so reading a size never syncs a GPU."""

    offsets: np.ndarray
    columns: Tensor
    values: Tensor
    width: int


class Product(NamedTuple):
    """A table's gradient as the two factors of `matrix.T @ upstream`, not yet multiplied."""

    matrix: Csr
    upstream: Tensor

    @classmethod
    def sum_of(cls, parts: Sequence["Product"]) -> "Product":
        """Add up gradients of one table, by stacking the rows of their factors."""
        if len(parts) == 1:
            return parts[0]
        matrix = Csr.stack([part.matrix for part in parts])
        return cls(matrix, torch.cat([part.upstream for part in parts]))


class Rows(NamedTuple):
    """A table's gradient as `values` for some `rows`. All other rows are zero."""

    rows: Tensor
    values: Tensor
    is_distinct: bool = True  # True also means sorted. If False, a repeated row's values add up.

    def as_product(self, height: int) -> Product:
        count = len(self.rows)
        offsets = torch.arange(count + 1, device=self.rows.device)
        picks = Csr(offsets, self.rows, self.values.new_ones(count), height)
        return Product(picks, self.values.reshape(count, self.values.shape[1:].numel()))


RowGradient = Product | Rows


class Dealt(NamedTuple):
    """One matrix for each rank, concatenated, with columns numbered within that rank's share."""

    lengths: Tensor  # (ranks, rows)
    columns: Tensor
    values: Tensor


class Pooled(NamedTuple):
    """A factorization machine's term for each row and output, and what its gradient needs."""

    pairs: Tensor
    sums: Tensor  # Of each row's vectors, times their values.
    scales: Tensor  # What each row's sum over pairs was multiplied by.


@dataclass(frozen=True)
class Rule(abc.ABC):
    """One optimizer step's arithmetic, with any bias correction already folded in."""

    lr: float
    weight_decay: float
    eps: float = 0.0
    beta: float = 0.0
    beta2: float = 0.0
    on_device: Tensor | None = None  # Where a CUDA graph reads `numbers()` anew at each replay.

    state: ClassVar[tuple[str, ...]] = ()  # The names of the tensors kept for each weight.
    kernel: ClassVar[str | None] = None  # The name of other back ends' kernel for it, if any.

    def __init_subclass__(cls) -> None:
        if "apply" in vars(cls) and "kernel" not in vars(cls):
            cls.kernel = None  # Its parent's kernel would do other arithmetic.

    def numbers(self) -> tuple[float, ...]:
        """Return the kernels' arguments. They include 1 - beta, which is imprecise in float32."""
        betas = self.beta, self.beta2, 1 - self.beta, 1 - self.beta2
        return self.lr, self.weight_decay, self.eps, *betas

    @abc.abstractmethod
    def apply(self, weights: list[Tensor], grads: list[Tensor], state: list[list[Tensor]]) -> None:
        """Update in place with torch's operators. `state` has a list for each state name."""


class Loss(NamedTuple):
    """A task's loss over some rows, in a form that a kernel can compute."""

    kind: str  # "logistic", "softmax" or "squared".
    targets: Tensor  # (rows, outputs); for "softmax", one column of class numbers.
    row_weights: Tensor | None = None
    positive_weights: Tensor | None = None  # For "logistic": each output's positive weight.


class Plan(NamedTuple):
    """The update rules for a parameter's next steps, and the tensors that they update."""

    rules: list[Rule]  # One for each step.
    tensors: list[Tensor]  # The parameter, then its state.


class Backend(abc.ABC):
    """The kernels that tables and loaders call. Tests compare each back end with `TorchBackend`."""

    name: ClassVar[str]
    # To count distinct rows, the host must wait for a GPU. A back end that pads makes room for as
    # many as there could be, and fills it with repeats of the last row, whose values are zero.
    pads: ClassVar[bool] = False
    # Whether a CUDA graph can hold its work. It then ignores any entries after a matrix's last row,
    # whose column is the matrix's width, and reads a rule's numbers `on_device`.
    is_capturable: ClassVar[bool] = False

    @abc.abstractmethod
    def supports(self, tensors: Sequence[Tensor], rule: Rule | None) -> bool:
        """Return whether the kernels support these tensors, and `rule` if one is given."""

    @abc.abstractmethod
    def gather_rows(self, stored: StoredRows, rows: np.ndarray) -> Csr:
        """Build a batch of the given rows, on the device of the stored entries."""

    @abc.abstractmethod
    def check(self, matrix: Csr) -> None:
        """Raise if a kernel would go out of bounds on `matrix`. No other method checks this."""

    @abc.abstractmethod
    def multiply(self, matrix: Csr, dense: Tensor, bias: Tensor | None = None) -> Tensor:
        """Return `matrix @ dense + bias`."""

    @abc.abstractmethod
    def compact(self, matrix: Csr) -> tuple[Tensor, Csr]:
        """Return the sorted distinct columns, and the matrix renumbered to just those."""

    @abc.abstractmethod
    def multiply_out(self, gradient: Product) -> Rows:
        """Compute the gradient's rows, sorted and distinct. Sums are bitwise reproducible."""

    @abc.abstractmethod
    def update(
        self, rule: Rule, gradient: RowGradient, weight: Tensor, state: Sequence[Tensor]
    ) -> None:
        """Apply `rule` to the gradient's rows of `weight` and of each tensor in `state`."""

    def multiply_out_whole(self, gradient: Product) -> Tensor:
        """Compute the gradient as a dense tensor of the table's shape."""
        rows, values, _ = self.multiply_out(gradient)
        height = gradient.matrix.width
        if len(rows) == height:
            return values
        return values.new_zeros(height, values.shape[1]).index_copy_(0, rows, values)

    def sum_repeats(self, gradient: Rows, height: int) -> Rows:
        """Sum the values of repeated rows, and sort the rows. The table has `height` rows."""
        product = gradient.as_product(height)
        self.check(product.matrix)
        summed = self.multiply_out(product)
        shape = len(summed.rows), *gradient.values.shape[1:]
        return summed._replace(values=summed.values.view(shape))

    def without_repeats(self, gradient: Rows, height: int) -> Rows:
        """Call `sum_repeats`, unless the rows are already sorted and distinct."""
        rows = gradient.rows
        if gradient.is_distinct or (not self.pads and (rows[1:] > rows[:-1]).all()):
            return gradient._replace(is_distinct=True)
        return self.sum_repeats(gradient, height)

    def deal(self, matrix: Csr, ranks: int) -> Dealt:
        """Sort the entries by the rank that owns their column, which is `column % ranks`."""
        owners, rows = matrix.columns % ranks, len(matrix.offsets) - 1
        order = owners.argsort(stable=True)
        cells = owners.long() * rows + matrix.row_numbers()
        lengths = cells.new_zeros(ranks * rows).index_add_(0, cells, torch.ones_like(cells))
        columns = matrix.columns[order] // ranks
        return Dealt(lengths.view(ranks, rows).int(), columns.int(), matrix.values[order])

    def sum_rows(self, matrix: Tensor) -> Tensor:
        return matrix.sum(0)

    def split_fields(self, matrix: Csr, starts: np.ndarray) -> Csr:
        """Give each field of each row a row of its own. `starts` omits the first field's."""
        offsets, columns, values, width = matrix
        boundaries = upload(torch.from_numpy(starts), columns.device)
        fields = torch.bucketize(columns.contiguous(), boundaries, right=True)
        cells = matrix.row_numbers().long() * (len(starts) + 1) + fields
        cells, order = cells.sort(stable=True)  # A row's columns may be out of order.
        count = (len(offsets) - 1) * (len(starts) + 1)
        bounds = torch.arange(count + 1, device=cells.device)
        new_offsets = torch.searchsorted(cells, bounds, out_int32=offsets.dtype == torch.int32)
        return Csr(new_offsets, columns[order], values[order], width)

    def sum_pairs(self, vectors: Tensor, scale: float, is_total: bool) -> Tensor:
        """Sum the products of all pairs of a row's vectors, times `scale`.

        `vectors` is (rows, fields, width). The result is (rows, width), or its total, (rows, 1).
        """
        # It is half of (the square of the sum, less the sum of the squares).
        pairs = (vectors.sum(1).square() - vectors.square().sum(1)) * (scale / 2)
        return pairs.sum(1, keepdim=True) if is_total else pairs

    def add_pair_gradient(
        self, vectors: Tensor, scale: float, upstream: Tensor, other: Tensor
    ) -> Tensor:
        """Return the gradient of `sum_pairs`, plus the vectors' `other` one."""
        others = vectors.sum(1, keepdim=True) - vectors
        return other.addcmul(others, upstream[:, None], value=scale)

    def pools_pairs(self, factors: int) -> bool:
        """Return whether `pool_pairs` and `pooled_gradient` exist for vectors of that length."""
        return False

    def pool_pairs(self, matrix: Csr, table: Tensor, outputs: int, is_mean: bool) -> Pooled:
        """Compute a factorization machine's term for the pairs of each row's features."""
        raise NotImplementedError

    def pooled_gradient(
        self, matrix: Csr, table: Tensor, pooled: Pooled, upstream: Tensor
    ) -> Product:
        raise NotImplementedError

    def has_logistic_loss(
        self, logits: Tensor, positive_weights: Tensor | None, reduction: str
    ) -> bool:
        return False

    def logistic_loss(
        self, logits: Tensor, targets: Tensor, positive_weights: Tensor | None, reduction: str
    ) -> tuple[Tensor, Tensor]:
        """Return the binary cross-entropy of a matrix, and each logit's derivative."""
        raise NotImplementedError

    def update_dense(
        self, rule: Rule, weights: list[Tensor], grads: list[Tensor], state: list[list[Tensor]]
    ) -> None:
        """Apply `rule` to whole tensors of any kind, as `rule.apply` does."""
        rule.apply(weights, grads, state)

    def compiles_steps(self, rows: int, entries: float, outputs: int) -> bool:
        """Return whether `train_linear` exists and is faster for batches of this size."""
        return False

    def train_linear(
        self,
        stored: StoredRows,
        rows: np.ndarray,
        batch_size: int,
        loss: Loss,
        weight: Plan,
        bias: Plan | None,
    ) -> list[float]:
        """Train a linear model on `rows` in one call, and return each step's summed loss."""
        raise NotImplementedError
