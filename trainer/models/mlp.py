"""A sparse first layer, alone or under dense ones."""

import itertools
from collections.abc import Sequence

from torch import Tensor, nn

from trainer.errors import ConfigError
from trainer.placement import DeviceMixin
from trainer.sparse import SparseLinear


class Linear(SparseLinear, DeviceMixin):
    """Logistic or least-squares regression, as the task has it."""

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__(in_features, out_features)

    def reset_parameters(self) -> None:
        # With no symmetry to break, a feature that training never saw should add no noise.
        for parameter in self.parameters():
            nn.init.zeros_(parameter)


class MLP(DeviceMixin):
    """ReLU layers of the `hidden` widths, each followed by dropout."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        hidden: Sequence[int] = (64,),
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        check_layers(hidden, dropout)
        self.dropout = dropout
        self.first = SparseLinear(in_features, hidden[0])
        widths = itertools.pairwise([*hidden, out_features])
        self.rest = nn.ModuleList(itertools.starmap(nn.Linear, widths))

    def forward(self, x: Tensor) -> Tensor:
        x = self.first(x)
        for layer in self.rest:
            x = layer(nn.functional.dropout(x.relu(), self.dropout, self.training))
        return x


def check_layers(hidden: Sequence[int], dropout: float) -> None:
    is_list = isinstance(hidden, Sequence) and len(hidden) > 0
    if not is_list or not all(type(width) is int and width > 0 for width in hidden):
        raise ConfigError(f"model.hidden is {hidden!r}; give a list of widths, as in [256,64]")
    if not isinstance(dropout, int | float) or not 0 <= dropout < 1:
        raise ConfigError(f"model.dropout is {dropout!r}; it must lie in [0, 1)")
