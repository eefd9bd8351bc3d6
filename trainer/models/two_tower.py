"""A model that scores a row's vector against a table of labels' vectors."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainer.backends import functions
from trainer.errors import ConfigError, require_whole_number
from trainer.models.mlp import Bundled, check_layers
from trainer.placement.layouts import Csr
from trainer.placement.memory import prefer_huge_pages
from trainer.sparse import SparseLinear
from trainer.tables import TableLayer
from trainer.utils.uncompiled import uncompiled

_STARTING_BOUND = 1 / 16  # As `SparseLinear` has for many features.


class LabelTable(TableLayer):
    """A row of `width` numbers for each label, which start within `bound` of zero."""

    def __init__(self, count: int, width: int, bound: float) -> None:
        super().__init__()
        self.count, self.bound = count, bound
        self.weight = nn.Parameter(prefer_huge_pages(torch.empty(count, width)))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.uniform_(self.weight, -self.bound, self.bound)

    def forward(self, labels: Tensor | None = None) -> Tensor:
        """Return the rows of these labels, which may repeat, or else the whole table."""
        return self.weight if labels is None else self._rows(labels)

    @uncompiled  # The compiler cannot trace sparse gradients.
    def _rows(self, labels: Tensor) -> Tensor:
        # Unlike a lookup, a product leaves its gradient for the fused update.
        offsets = torch.arange(len(labels) + 1, dtype=torch.int32, device=labels.device)
        ones = torch.ones(len(labels), device=labels.device)
        return self.table.multiply(Csr(offsets, labels.int(), ones, self.count))

    def extra_repr(self) -> str:
        return f"{self.count}, {self.weight.shape[1]}"


class TwoTower(Bundled):
    """Scores each label by the cosine between its vector and the row's, for `task=retrieval`.

    A row's vector is the sum of its features' vectors, of `width` numbers each, after `dropout`.
    A logit is `scale` times the cosine, plus the label's bias. The default scale suits noisy
    labels, such as a user's next item. Where the features tell the label well, try 10 or 20.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        width: int = 128,
        scale: float = 5.0,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        require_whole_number("model.width", width)
        check_layers([width], dropout)
        if not isinstance(scale, int | float) or not 0 < scale < math.inf:
            raise ConfigError(f"model.scale is {scale!r}; give a number above 0, such as 10")
        self.out_features, self.scale, self.dropout = out_features, scale, dropout
        self.features = SparseLinear(in_features, width, bias=False)
        self.labels = LabelTable(out_features, width, _STARTING_BOUND)
        self.biases = LabelTable(out_features, 1, 0.0)

    def constant_term(self) -> tuple[str, float]:
        return "biases.weight", 1.0

    def encode(self, x: Tensor) -> Tensor:
        """Return each row's vector. A row with no features has zeros, and so gets the biases."""
        vectors = self.scale * _unit(self.features(x))
        return functions.dropout(vectors, self.dropout, self.training)

    def label_vectors(self, labels: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the vectors and the biases of these label numbers, or else of all labels."""
        return _unit(self.labels(labels)), self.biases(labels)[:, 0]

    def forward(self, x: Tensor) -> Tensor:
        """Return the logits of all labels, in a matrix of shape (rows, out_features)."""
        rows = self.encode(x)
        return F.linear(rows, *(each.to(rows.device) for each in self.label_vectors()))


def _unit(vectors: Tensor) -> Tensor:
    """Scale each row to length 1. The small term keeps the gradient at zero in bounds."""
    return vectors * ((vectors * vectors).sum(1, keepdim=True) + 1e-6).rsqrt()
