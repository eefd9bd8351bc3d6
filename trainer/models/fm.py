"""A factorization machine, which reads only the vectors of a batch's features."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from trainer.backends import Pooled, backend_for
from trainer.errors import require_whole_number
from trainer.models.mlp import Bundled, Linear
from trainer.placement.layouts import Csr
from trainer.sparse import SparseLinear
from trainer.tables import Table, product
from trainer.tables.product import refuse_second_derivative, require_matching
from trainer.tables.sharded.table import ShardedTable
from trainer.tables.table import deliver
from trainer.utils.uncompiled import uncompiled

_SUM, _MEAN = 1, 2


class FactorizationMachine(Bundled):
    """A factorization machine (Rendle, 2010): a linear model plus a term for each feature pair.

    The term is `dot(v[i], v[j]) * x[i] * x[j]`, and each output has its own vectors `v` of length
    `factors`. `normalise` takes the mean over a row's pairs, counting its features by its squared
    length: the sum for dozens of features would drown the linear part. Left alone it is true,
    unless weights are loaded that were trained on the sum.
    """

    def __init__(
        self, in_features: int, out_features: int, factors: int = 8, normalise: bool | None = None
    ) -> None:
        super().__init__()
        require_whole_number("model.factors", factors)
        self.normalise, self._is_stated = normalise in (None, True), normalise is not None
        self.linear = Linear(in_features, out_features)
        self.vectors = SparseLinear(in_features, out_features * factors, bias=False)
        self.vectors.redraw = _draw_vectors
        self.vectors.poolings = {"sums": functools.partial(_pool, outputs=out_features)}
        if not self.vectors.weight.is_meta:  # There, normal_ would import torch's compiler.
            _draw_vectors(self.vectors)

    @property
    def _version(self) -> int:  # type: ignore[override]
        """torch keeps this number with a `state_dict`, so the weights say how they were trained."""
        return _MEAN if self.normalise else _SUM

    def _load_from_state_dict(self, state: Any, prefix: str, metadata: Any, *rest: Any) -> None:
        if not self._is_stated and "version" in metadata:
            self.normalise = metadata["version"] == _MEAN
        super()._load_from_state_dict(state, prefix, metadata, *rest)

    def constant_term(self) -> tuple[str, float]:
        return "linear.bias", 1.0

    def forward(self, x: Tensor) -> Tensor:
        linear = self.linear(x)
        return linear + self._pairs(x, outputs=linear.shape[1])

    @uncompiled  # As in SparseLinear.
    def _pairs(self, x: Tensor, outputs: int) -> Tensor:
        if x.layout != torch.strided and _has_kernel(self.vectors.table, Csr.of(x), outputs):
            return _Pairs.apply(self.vectors.weight, Csr.of(x), outputs, self.normalise)
        # The sum over pairs is half of (the square of the sum, less the sum of the squares).
        sums, squares = self._sums(x, outputs)
        pairs = (_squared_norms(sums, outputs) - squares) / 2
        if self.normalise:
            features = _squared_lengths(x)  # Their number, if they are zeros and ones.
            pairs = pairs / (features * (features - 1) / 2).clamp(min=1)
        return pairs

    def _sums(self, x: Tensor, outputs: int) -> tuple[Tensor, Tensor]:
        """Return each row's sum of its scaled vectors, and the sum of their squared norms."""
        if x.layout == torch.strided:
            norms = _squared_norms(self.vectors.weight, outputs).to(x.device)  # It may be placed.
            return self.vectors(x), x.square() @ norms
        table = self.vectors.table
        if isinstance(table, ShardedTable):
            both = table.pool("sums", Csr.of(x))
            return both[:, :-outputs], both[:, -outputs:]
        return _sums_of(*table.gather(Csr.of(x), may_pad=True), outputs)


def _has_kernel(table: Table, matrix: Csr, outputs: int) -> bool:
    if type(table) is not Table or matrix.values.requires_grad:
        return False
    factors = table.weight.shape[1] // outputs
    return backend_for(table.weight, matrix.values).pools_pairs(factors)


class _Pairs(torch.autograd.Function):
    """The term for the pairs in one kernel, whose gradient the table can apply in one pass."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, matrix: Csr, outputs: int, is_mean: bool) -> Tensor:
        require_matching(matrix.width, weight)
        backend = ctx.backend = backend_for(weight, matrix.values)
        backend.check(matrix)
        pooled = backend.pool_pairs(matrix, weight, outputs, is_mean)
        ctx.save_for_backward(weight, *matrix[:3], *pooled)
        ctx.weight = weight  # A checkpoint would give back another object.
        return pooled.pairs

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        weight, offsets, columns, values, *pooled = ctx.saved_tensors
        matrix = Csr(offsets, columns, values, len(weight))
        gradient = ctx.backend.pooled_gradient(matrix, weight, Pooled(*pooled), upstream)
        return deliver(gradient, ctx.weight), None, None, None


def _draw_vectors(layer: SparseLinear) -> None:
    nn.init.normal_(layer.weight, std=0.01)


def _sums_of(used: Csr, rows: Tensor, outputs: int) -> tuple[Tensor, Tensor]:
    squared = used._replace(values=used.values.square())
    return product(used, rows), product(squared, _squared_norms(rows, outputs))


def _pool(table: Table, matrix: Csr, outputs: int) -> Tensor:
    """Return both sums side by side, so that a share's owner computes them and no row is sent."""
    return torch.cat(_sums_of(*table.gather(matrix, may_pad=True), outputs), dim=1)


def _squared_norms(vectors: Tensor, outputs: int) -> Tensor:
    """Reduce (rows, outputs * factors) to each output's squared norm, (rows, outputs)."""
    return vectors.square().unflatten(1, (outputs, -1)).sum(2)


def _squared_lengths(x: Tensor) -> Tensor:
    if x.layout == torch.strided:
        return x.square().sum(1, keepdim=True)
    matrix = Csr.of(x)
    squared = matrix._replace(
        columns=torch.zeros_like(matrix.columns), values=matrix.values.square(), width=1
    )
    return product(squared, matrix.values.new_ones(1, 1))
