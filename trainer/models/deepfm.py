"""DeepFM (Guo et al., 2017)."""

from collections.abc import Sequence

from torch import Tensor, nn

from trainer.errors import require_whole_number
from trainer.models.deep_parts import Head, damping, dense_layers
from trainer.models.mlp import Bundled, Linear
from trainer.sparse import FieldEmbedding


class DeepFM(Bundled):
    """A linear model, the dot products of all pairs of fields, and an MLP on the same vectors."""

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
        self.mix = nn.Linear(factors, out_features, bias=False) if out_features > 1 else None

    def constant_term(self) -> tuple[str, float]:
        return "linear.bias", 1.0

    def forward(self, x: Tensor) -> Tensor:
        vectors = self.vectors(x)
        # The sum over pairs is half of (the square of the sum, less the sum of the squares).
        pairs = (vectors.sum(1).square() - vectors.square().sum(1)) / 2
        pairs = pairs.sum(1, keepdim=True) if self.mix is None else self.mix(pairs)
        return self.linear(x) + self.damping * pairs + self.head(self.deep(vectors.flatten(1)))
