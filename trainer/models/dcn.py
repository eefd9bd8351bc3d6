"""The deep and cross network, version 2 (Wang et al., 2021)."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from trainer.errors import require_whole_number
from trainer.models.deep_parts import Head, damping, dense_layers
from trainer.models.mlp import Bundled
from trainer.sparse import FieldEmbedding


class DCN(Bundled):
    """Cross layers beside an MLP, both on the fields' vectors laid end to end."""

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
        self.crosses = nn.ModuleList(nn.Linear(width, width) for _ in range(crosses))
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
