"""The kernels that tables and loaders need. To add a back end, list it in `BACKENDS`."""

from torch import Tensor

from trainer.backends.base import Backend, Loss, Plan, RowGradient, Rule, StoredRows
from trainer.backends.cpu import NumbaBackend
from trainer.backends.reference import TorchBackend

__all__ = [
    "BACKENDS",
    "Backend",
    "Loss",
    "Plan",
    "RowGradient",
    "Rule",
    "StoredRows",
    "backend_for",
]

# In order of preference. torch's supports everything, so it comes last.
BACKENDS: tuple[Backend, ...] = (NumbaBackend(), TorchBackend())


def backend_for(*tensors: Tensor, rule: Rule | None = None) -> Backend:
    """The first back end with kernels for these floating-point tensors, and for `rule`."""
    for backend in BACKENDS[:-1]:
        if backend.supports(tensors, rule):
            return backend
    return BACKENDS[-1]
