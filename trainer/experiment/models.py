"""Building the model of a config, sized by the data."""

import contextlib
from collections.abc import Callable

import torch
from torch import nn

from trainer.errors import ConfigError
from trainer.experiment import components
from trainer.experiment.schema import Component
from trainer.experiment.stored import shipped_targets


def wanted_sizes(node: Component, size_of: Callable[[str], int]) -> dict[str, int]:
    """The sizes that the constructor names and the config leaves open."""
    named = components.parameters_of(components.locate(node, "model"))
    names = ("in_features", "out_features")
    return {name: size_of(name) for name in names if name in named and node.get(name) is None}


def build_model(node: Component, sizes: dict[str, int], shard: str | None = None) -> nn.Module:
    """A bundled model that is to be sharded gets no memory until then."""
    is_on_meta = shard is not None and node["_target_"] in shipped_targets()
    with torch.device("meta") if is_on_meta else contextlib.nullcontext():
        model = components.build(node, "model", **sizes)
    if not isinstance(model, nn.Module):
        raise ConfigError(
            f"model._target_={node['_target_']} gave a {type(model).__name__}; name an nn.Module"
        )
    return model
