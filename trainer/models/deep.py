"""Deep models on the fields' vectors, scaled so that one learning rate suits all their parts."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from trainer.backends import functions
from trainer.errors import require_whole_number
from trainer.models.layers import Dense, Dropout, LayerNorm, Output
from trainer.models.mlp import Bundled, Linear, check_layers
from trainer.sparse import FieldEmbedding

_UNDAMPED_FIELDS = 10


class DeepFM(Bundled):
    """DeepFM (Guo et al., 2017): a linear model, dot products of all pairs of fields, and an MLP.

    Each field has a vector of length `factors`. The MLP runs on the same vectors, with the `hidden`
    widths, layer norm and `dropout`. The last layer is scaled down, and so are the pairs of more
    than ten fields, so that one learning rate suits all parts.
    """

    def __init__(
        self,
        fields: Sequence[int],
        out_features: int,
        factors: int = 16,
        hidden: Sequence[int] = (256, 256),
        dropout: float = 0.3,
    ) -> None:
        super().__init__()
        require_whole_number("model.factors", factors)
        self.vectors = FieldEmbedding(fields, factors)
        self.linear = Linear(self.vectors.in_features, out_features)
        self.deep = dense_layers(len(fields) * factors, hidden, dropout)
        self.head = Head(hidden[-1], out_features, bias=False)
        self.damping = damping(fields)
        # One sum over the factors would raise all outputs alike, so several have their own mixes.
        self.mix = Dense(factors, out_features, bias=False) if out_features > 1 else None

    def constant_term(self) -> tuple[str, float]:
        return "linear.bias", 1.0

    def forward(self, x: Tensor) -> Tensor:
        pairs, vectors = functions.sum_pairs(self.vectors(x), self.damping, self.mix is None)
        if self.mix is not None:
            pairs = self.mix(pairs)
        return self.linear(x) + pairs + self.head(self.deep(vectors))


class DCN(Bundled):
    """DCN version 2 (Wang et al., 2021): `crosses` full-rank cross layers beside an MLP.

    Both run on the fields' vectors, each of length `factors`, laid end to end. The MLP has the
    `hidden` widths, layer norm and `dropout`. The last layer is scaled down, and so are the
    crosses of more than ten fields, so that one learning rate suits all parts.
    """

    def __init__(
        self,
        fields: Sequence[int],
        out_features: int,
        factors: int = 16,
        crosses: int = 2,
        hidden: Sequence[int] = (256, 256),
        dropout: float = 0.3,
    ) -> None:
        super().__init__()
        require_whole_number("model.factors", factors)
        require_whole_number("model.crosses", crosses)
        self.vectors = FieldEmbedding(fields, factors)
        width = len(fields) * factors
        self.crosses = nn.ModuleList(Dense(width, width) for _ in range(crosses))
        self.damping = damping(fields)
        self.deep = dense_layers(width, hidden, dropout)
        self.head = Head(width + hidden[-1], out_features)

    def constant_term(self) -> tuple[str, float]:
        return "head.bias", math.sqrt(self.head.in_features)

    def forward(self, x: Tensor) -> Tensor:
        first = crossed = self.vectors(x).flatten(1)
        for layer in self.crosses:
            crossed = crossed.addcmul(first, layer(crossed), value=self.damping)
        return self.head(torch.cat([crossed, self.deep(first)], dim=1))


def dense_layers(in_features: int, hidden: Sequence[int], dropout: float) -> nn.Sequential:
    """Build an MLP. Layer norm keeps it alive at high rates; batch norm would mix the rows."""
    check_layers(hidden, dropout)
    layers = nn.Sequential()
    for inputs, outputs in itertools.pairwise([in_features, *hidden]):
        layers.extend([Dense(inputs, outputs), LayerNorm(outputs), nn.ReLU(), Dropout(dropout)])
    return layers


class Head(Output):
    """A last layer that is scaled down, as Adagrad's first step moves each weight by the rate."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input) / math.sqrt(self.in_features)


def damping(fields: Sequence[int]) -> float:
    """Return a factor for the sum over pairs of fields, which with dozens would drown other terms.

    A square would offset their number. The cube did better on held-out clicks with 39 fields.
    """
    return min(1.0, (_UNDAMPED_FIELDS / len(fields)) ** 3)
