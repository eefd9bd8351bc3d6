"""The choice of back end: numba on the CPU, the configured one on a GPU, and otherwise torch."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from trainer.backends import check
from trainer.backends.base import Backend, Rule
from trainer.backends.cpu.backend import NumbaBackend
from trainer.backends.reference import TorchBackend
from trainer.errors import ConfigError

NUMBA, TORCH = NumbaBackend(), TorchBackend()
# The newest choice is last. It is not thread-local, as autograd and replicas run in other threads.
_choices: list[tuple[Backend, Sequence[torch.device]]] = []


def backend_for(*tensors: Tensor, rule: Rule | None = None) -> Backend:
    """Return the back end to use for these floating-point tensors and for `rule`."""
    preferred = NUMBA if tensors[0].is_cpu else _chosen_for(tensors[0].device)
    return preferred if preferred.supports(tensors, rule) else TORCH


def _chosen_for(device: torch.device) -> Backend:
    for backend, devices in reversed(_choices):
        if device in devices:
            return backend
    return TORCH


@contextlib.contextmanager
def using(backend: Backend, devices: Sequence[torch.device]) -> Iterator[None]:
    _choices.append((backend, devices))
    try:
        yield
    finally:
        _choices.remove((backend, devices))


def name_of_backend(setting: str, device: torch.device) -> str:
    """Return the name of the back end that a value of `trainer.backend` selects on `device`."""
    if device.type == "cpu":
        return NUMBA.name
    # Triton is not yet known to win, and a process cannot recover from a bad kernel.
    return TORCH.name if setting == "auto" else setting


def backend_named(setting: str, devices: Sequence[torch.device]) -> Backend:
    """Return the back end for a value of `trainer.backend`. Triton is checked on each device."""
    name = name_of_backend(setting, devices[0])
    if name != "triton":
        return NUMBA if name == NUMBA.name else TORCH
    try:
        from trainer.backends.gpu import TritonBackend
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"trainer.backend is 'triton', but {error.name} is not installed. It comes with "
            "torch's CUDA builds for Linux; run pip install triton, or set trainer.backend=torch."
        ) from error
    backend = TritonBackend()
    for device in devices:  # Each other kernel is checked at its first use, for its own sizes.
        backend.require_agreement(check.batches, device)
    return backend
