"""The linear model and the MLP, and what all bundled models share."""

import itertools
from collections.abc import Sequence

from torch import Tensor, nn

from trainer.backends import functions
from trainer.errors import ConfigError
from trainer.models.layers import Dense, Output
from trainer.placement import DeviceMixin
from trainer.sparse import SparseLinear


class Bundled(DeviceMixin):
    """The base class of the bundled models, which tells the trainer how to start them."""

    suits_adagrad = True  # Their dense layers are scaled for the tables' rate.

    def constant_term(self) -> tuple[str, float]:
        """Return the name of the outputs' bias, and the number that the model divides it by."""
        raise NotImplementedError


class Linear(SparseLinear, Bundled):
    """A linear model, such as logistic or least-squares regression. Its weights start from zero."""

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__(in_features, out_features)

    def reset_parameters(self) -> None:
        # With no symmetry to break, a feature that training never saw should add no noise.
        for parameter in self.parameters():
            nn.init.zeros_(parameter)

    def constant_term(self) -> tuple[str, float]:
        return "bias", 1.0


class MLP(Bundled):
    """ReLU layers of the `hidden` widths, each followed by `dropout`. The first is sparse."""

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
        self.rest = nn.ModuleList(itertools.starmap(Dense, itertools.pairwise(hidden)))
        self.rest.append(Output(hidden[-1], out_features))

    def constant_term(self) -> tuple[str, float]:
        return f"rest.{len(self.rest) - 1}.bias", 1.0

    def forward(self, x: Tensor) -> Tensor:
        x = self.first(x)
        for layer in self.rest:
            x = layer(functions.dropout(x.relu(), self.dropout, self.training))
        return x


def check_layers(hidden: Sequence[int], dropout: float) -> None:
    is_list = isinstance(hidden, Sequence) and len(hidden) > 0
    if not is_list or not all(type(width) is int and width > 0 for width in hidden):
        raise ConfigError(f"model.hidden is {hidden!r}; give a list of widths, as in [256,64]")
    if not isinstance(dropout, int | float) or not 0 <= dropout < 1:
        raise ConfigError(f"model.dropout is {dropout!r}; it must lie in [0, 1)")
