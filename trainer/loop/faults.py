"""Full devices, single rows, and numbers that are no longer finite."""

import contextlib
import math
import re
from collections.abc import Iterator, Sequence

import torch
from torch import nn

from trainer.errors import DataError, TrainingError
from trainer.shares import local

_REPAIR = "Lower optimizer.lr, set trainer.clip_norm, or scale the data. Checkpoints are untouched."


@contextlib.contextmanager
def explaining_errors(devices: Sequence[torch.device]) -> Iterator[None]:
    """Give the keys to change for those of torch's errors that a setting repairs."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        named = re.search(r"GPU (\d+)", str(error))
        device = f"cuda:{named[1]}" if named else devices[0]
        raise TrainingError(
            f"{device} is out of memory. Lower data.batch_size and raise trainer.accumulate, set "
            "data.resident=false or trainer.precision=bf16, shrink the model or divide it with "
            "strategy=ddp shard=all, or name a freer GPU in device_ids."
        ) from error
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError) and "DefaultCPUAllocator" not in str(error):
            raise
        raise TrainingError(
            "the host is out of memory, or the job is at its limit (see ulimit -a). Lower "
            "data.batch_size, shrink the model, set data.hash_features, or ask for more memory."
        ) from error
    except ValueError as error:
        if not str(error).startswith("Expected more than 1 value per channel"):
            raise
        raise DataError(
            "batch norm got a batch or shard of a single row, which it cannot normalise. If that "
            "is the last batch, set data.drop_last=true (on a loader, drop_last=True). Otherwise "
            "raise data.batch_size to two rows for each device."
        ) from error


def require_finite_loss(loss_sum: float, step: int, kind: str = "training") -> None:
    if not math.isfinite(loss_sum):
        raise TrainingError(f"the {kind} loss became {loss_sum} by step {step}. {_REPAIR}")


def require_finite_weights(module: nn.Module, step: int) -> None:
    for name, parameter in module.named_parameters():
        weight = local(parameter)
        if weight.layout != torch.strided or not weight.numel():
            continue
        values = torch.view_as_real(weight.detach()) if weight.is_complex() else weight.detach()
        if not values.is_floating_point():
            continue
        # The extremes show any NaN or infinity, with no mask the size of a table.
        if not all(end.isfinite() for end in torch.aminmax(values)):
            raise TrainingError(f"{name} is not finite at step {step}. {_REPAIR}")
