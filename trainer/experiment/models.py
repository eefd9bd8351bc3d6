"""Building the model of a config, sized by the data."""

from collections.abc import Callable

from torch import nn

from trainer.errors import ConfigError
from trainer.experiment import components
from trainer.experiment.schema import Component


def wanted_sizes(node: Component, size_of: Callable[[str], int]) -> dict[str, int]:
    """The sizes that the constructor names and the config leaves open."""
    named = components.parameters_of(components.locate(node, "model"))
    names = ("in_features", "out_features")
    return {name: size_of(name) for name in names if name in named and node.get(name) is None}


def build_model(node: Component, sizes: dict[str, int]) -> nn.Module:
    model = components.build(node, "model", **sizes)
    if not isinstance(model, nn.Module):
        raise ConfigError(
            f"model._target_={node['_target_']} gave a {type(model).__name__}; name an nn.Module"
        )
    return model
