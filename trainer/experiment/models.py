"""Building the model of a config: sized by the data, and refused if it cannot fit."""

from collections.abc import Callable
from typing import Any

import psutil
import torch
from torch import nn

from trainer.errors import ConfigError
from trainer.experiment import components
from trainer.experiment.schema import Component
from trainer.experiment.stored import shipped_targets
from trainer.reporting.tables import size

_COPIES = {"trainer.optim.SGD": 1, "trainer.optim.Adagrad": 2, "trainer.optim.Adam": 3}
_DENSE_COPIES = 4  # Weights, a dense gradient and two moments.


def wanted_sizes(node: Component, size_of: Callable[[str], int]) -> dict[str, int]:
    """The sizes that the constructor names and the config leaves open."""
    named = components.parameters_of(components.locate(node, "model"))
    names = ("in_features", "out_features")
    return {name: size_of(name) for name in names if name in named and node.get(name) is None}


def require_room(
    node: Component, sizes: dict[str, int], optimizer: Any, device: torch.device
) -> None:
    """Weigh the model on `meta`. A user's own might not build there, so only its input is known."""
    if node["_target_"] in shipped_targets():
        with torch.device("meta"):
            weights = sum(p.nbytes for p in components.build(node, "model", **sizes).parameters())
    else:
        weights = 4 * sizes.get("in_features", 0)
    copies = _COPIES.get(optimizer["_target_"], _DENSE_COPIES) + bool(optimizer.get("momentum"))
    needs = {torch.device("cpu"): weights} | {device: weights * copies}  # It is built on the host.
    for where, needed in needs.items():
        is_gpu = where.type == "cuda"
        free = torch.cuda.mem_get_info(where)[0] if is_gpu else psutil.virtual_memory().available
        if needed > free:
            raise ConfigError(
                f"the model for {sizes.get('in_features', 0):,} features needs {size(needed)} to "
                f"train, but {where} has {size(free)} free. Hash the features to a fixed width, as "
                "with data.hash_features=1048576, or choose a smaller model."
            )


def build_model(node: Component, sizes: dict[str, int]) -> nn.Module:
    model = components.build(node, "model", **sizes)
    if not isinstance(model, nn.Module):
        raise ConfigError(
            f"model._target_={node['_target_']} gave a {type(model).__name__}; name an nn.Module"
        )
    return model
