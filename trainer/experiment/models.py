"""Building the model of a config, sized by the data."""

import contextlib
import inspect
from typing import Any

import torch
from torch import nn

from trainer.errors import ConfigError
from trainer.experiment import components
from trainer.experiment.defaults import shipped_targets
from trainer.experiment.schema import Component

Sizes = dict[str, Any]  # Of `in_features`, `out_features` and `fields`.


def wanted_sizes(node: Component) -> list[str]:
    """Those that the constructor names and the config leaves open."""
    named = components.parameters_of(components.locate(node, "model"))
    names = [name for name in ("in_features", "out_features") if name in named]
    # One that has a default may mean something else by the word.
    if "fields" in named and named["fields"].default is inspect.Parameter.empty:
        names.append("fields")
    return [name for name in names if node.get(name) is None]


def build_model(node: Component, sizes: Sizes, shard: str | None = None) -> nn.Module:
    """A bundled model that is to be sharded gets no memory until then."""
    is_on_meta = shard is not None and node["_target_"] in shipped_targets()
    with torch.device("meta") if is_on_meta else contextlib.nullcontext():
        model = components.build(node, "model", **sizes)
    if not isinstance(model, nn.Module):
        raise ConfigError(
            f"model._target_={node['_target_']} gave a {type(model).__name__}; name an nn.Module"
        )
    return model
