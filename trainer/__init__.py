"""PyTorch training with managed device placement.

Names load on first use, so `from trainer import DeviceMixin` costs little more than torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trainer.batches import Batch
    from trainer.checkpoint import load_checkpoint, save_checkpoint
    from trainer.errors import PlacementError
    from trainer.events import Callback
    from trainer.experiment import load_model
    from trainer.loop import Trainer
    from trainer.parallel import DataParallel, parallelize
    from trainer.placement import DeviceMixin, Placement, device_guard
    from trainer.readers import read_libsvm
    from trainer.simulation import simulate
    from trainer.sparse import (
        FieldEmbedding,
        Shards,
        SparseDataset,
        SparseLinear,
        SparseLoader,
        sparse_tensor,
    )
    from trainer.tasks import StepOutput, Task

__all__ = [
    "Batch",
    "Callback",
    "DataParallel",
    "DeviceMixin",
    "FieldEmbedding",
    "Placement",
    "PlacementError",
    "Shards",
    "SparseDataset",
    "SparseLinear",
    "SparseLoader",
    "StepOutput",
    "Task",
    "Trainer",
    "device_guard",
    "load_checkpoint",
    "load_model",
    "parallelize",
    "read_libsvm",
    "save_checkpoint",
    "simulate",
    "sparse_tensor",
]

_HOMES = {
    "batches": ["Batch"],
    "checkpoint": ["load_checkpoint", "save_checkpoint"],
    "errors": ["PlacementError"],
    "estimators": [],
    "events": ["Callback"],
    "experiment": ["load_model"],
    "loop": ["Trainer"],
    "models": [],
    "optim": [],
    "parallel": ["DataParallel", "parallelize"],
    "placement": ["DeviceMixin", "Placement", "device_guard"],
    "readers": ["read_libsvm"],
    "reporting": [],
    "simulation": ["simulate"],
    "sparse": [
        "FieldEmbedding",
        "Shards",
        "SparseDataset",
        "SparseLinear",
        "SparseLoader",
        "sparse_tensor",
    ],
    "tasks": ["StepOutput", "Task"],
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name == home or name in names:
            module = importlib.import_module(f"{__name__}.{home}")
            return module if name == home else getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*__all__, *_HOMES])
