"""What the models on fields share. These parts let one learning rate suit tables and layers."""

import itertools
import math
from collections.abc import Sequence

from torch import Tensor, nn

from trainer.models.mlp import Output, check_layers

_UNDAMPED_FIELDS = 10


def dense_layers(in_features: int, hidden: Sequence[int], dropout: float) -> nn.Sequential:
    """Layer norm keeps them alive at high rates and, unlike batch norm, rows independent."""
    check_layers(hidden, dropout)
    layers = nn.Sequential()
    for inputs, outputs in itertools.pairwise([in_features, *hidden]):
        layers.extend(
            [nn.Linear(inputs, outputs), nn.LayerNorm(outputs), nn.ReLU(), nn.Dropout(dropout)]
        )
    return layers


class Head(Output):
    """Scaled down, since Adagrad's first step moves every weight by the whole learning rate."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input) / math.sqrt(self.in_features)


def damping(fields: Sequence[int]) -> float:
    """A factor for a sum over pairs of fields, which with dozens would drown the other terms.

    A square would offset their number. The cube did better on held-out clicks with 39 fields.
    """
    return min(1.0, (_UNDAMPED_FIELDS / len(fields)) ** 3)
