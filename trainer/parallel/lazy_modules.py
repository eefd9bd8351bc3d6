"""Giving modules such as `nn.LazyLinear` their shapes, before anything copies or updates them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parameter import is_lazy

from trainer.errors import ConfigError
from trainer.placement import named_tensors, randomness, to_device
from trainer.placement.devices import CPU


def uninitialized(module: nn.Module) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in named_tensors(module) if is_lazy(tensor)}


def has_lazy_modules(module: nn.Module) -> bool:
    """Also true once their weights are loaded: torch finishes them at their first call."""
    return any(isinstance(part, LazyModuleMixin) for part in module.modules())


def require_initialized(module: nn.Module) -> None:
    if names := list(uninitialized(module)):
        raise ConfigError(
            f"{names[0]} has no shape, as its lazy module has not been called. Remove the module, "
            "or give it its sizes."
        )


def dry_run(module: nn.Module, device: torch.device, forward: Callable[[], Any]) -> None:
    """Call `forward` for its effect on lazy modules, and undo its others.

    Their weights are drawn on the host, so that they are the same whatever the device.
    """
    buffers = {buffer: buffer.clone() for buffer in module.buffers() if not is_lazy(buffer)}
    drawn = randomness.capture([device])  # Only drawing weights moves this on; dropout does not.

    def initialize(part: Any, args: Any, kwargs: Any) -> None:
        nonlocal drawn
        if not part.has_uninitialized_params():
            return
        randomness.restore(drawn, [device])
        part.to(CPU)
        part.initialize_parameters(*to_device(args, CPU), **to_device(kwargs, CPU))
        part.to(device)
        drawn = randomness.capture([device])
        late.append((part, {name: buffer.clone() for name, buffer in part.named_buffers()}))

    late: list[tuple[nn.Module, dict[str, Tensor]]] = []
    hooks = [
        part.register_forward_pre_hook(initialize, prepend=True, with_kwargs=True)
        for part in module.modules()
        if isinstance(part, LazyModuleMixin)
    ]
    # Tensors made in inference mode could never be trained.
    with torch.inference_mode(False), torch.no_grad():
        try:
            forward()
        finally:
            for hook in hooks:
                hook.remove()
            randomness.restore(drawn, [device])
        for part, values in late:
            buffers |= {part.get_buffer(name): value for name, value in values.items()}
        for buffer, value in buffers.items():
            if buffer.layout == torch.strided:
                buffer.copy_(value)
