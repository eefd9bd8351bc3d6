"""The kernels that tables and loaders need, and the choice among them."""

from trainer.backends.base import (
    Backend,
    Loss,
    Plan,
    Pooled,
    Product,
    RowGradient,
    Rows,
    Rule,
    StoredRows,
)
from trainer.backends.choice import NUMBA, TORCH, backend_for, backend_named, name_of_backend, using

__all__ = [
    "NUMBA",
    "TORCH",
    "Backend",
    "Loss",
    "Plan",
    "Pooled",
    "Product",
    "RowGradient",
    "Rows",
    "Rule",
    "StoredRows",
    "backend_for",
    "backend_named",
    "name_of_backend",
    "using",
]
