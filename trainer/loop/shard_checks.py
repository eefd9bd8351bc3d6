"""Checks, before the first step, that several devices or ranks will give one device's result."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd

from trainer.batches import Collation, Shard, Splitter
from trainer.batches.layout import read_layout
from trainer.batches.shards import OwnShards
from trainer.errors import ConfigError, DataError
from trainer.loop.fingerprints import Sketch, are_alike, difference, fingerprint_of, sketch_of
from trainer.notices import Notices
from trainer.parallel.strategies import Strategy
from trainer.placement import randomness

_DRAWS = 8  # Of a loss that is random, to learn how much it varies.
_ROUNDING, _ROUNDING_IN_HALF_PRECISION = 2e-3, 3e-2
_NOISY = _BatchNorm, _DropoutNd, nn.MultiheadAttention, nn.RNNBase
_SAME_DATA = (
    "Give every rank the whole of the data in one order, and the trainer takes each rank's rows. "
    "Where the data is random, seed it alike on all ranks."
)


def require_same_batch(batch: Any, loader: Any, strategy: Strategy) -> None:
    """For a loader from whose whole batches each rank takes its own rows."""
    first, *others = strategy.all_gather_object(sketch_of(batch))
    for rank, sketch in enumerate(others, start=1):
        if not are_alike(first, sketch) and not _only_augmented(first, sketch, loader, strategy):
            raise ConfigError(f"ranks 0 and {rank} got different first batches. {_SAME_DATA}")


def _only_augmented(one: Sketch, other: Sketch, loader: Any, strategy: Strategy) -> bool:
    """A dataset with its own generator gives no row twice alike, but its labels still agree."""
    fingerprints = strategy.all_gather_object(fingerprint_of(loader))
    if not all(
        each and each == fingerprints[0] and each.get("sample", []) is None for each in fingerprints
    ):
        return False
    return any(are_alike([a], [b]) for a, b in zip(one, other, strict=False))


def require_same_rows(loader: Any, strategy: Strategy, is_training: bool) -> None:
    """For one of our loaders, which builds only this rank's rows."""
    order = {"batch_size": loader.batch_size}
    if is_training:
        order |= {"shuffle": loader.shuffle, "drop_last": loader.drop_last}
        order |= {"seed": loader.seed} if loader.shuffle else {}
    (first, data), *others = strategy.all_gather_object((order, fingerprint_of(loader)))
    for rank, (own, own_data) in enumerate(others, start=1):
        if own != first:
            raise ConfigError(
                f"the loader has {first} on rank 0, but {own} on rank {rank}. {_SAME_DATA}"
            )
        if data and own_data and difference(data, own_data):
            raise ConfigError(f"ranks 0 and {rank} have different datasets. {_SAME_DATA}")


def require_additive_loss(
    shards: Sequence[Shard], strategy: Strategy, collation: Collation
) -> None:
    """The first shard's loss must stay the same when its rows are shared out in turn.

    That shard stands for the whole batch, which might not fit one device.
    """
    module, task = strategy.module, strategy.module.task
    if len(strategy.places) == 1 or module.is_bundled:
        return
    own = (shards[0].batch, shards[0].rows) if strategy.rank == 0 else None
    batch, rows = strategy.broadcast_object(own)
    collation = collation._replace(rows=rows, batch_size=None)
    # Not every model takes a single row, so a part gets two where there are enough.
    fewest = 2 if (read_layout(batch, collation).rows or 0) >= 4 else 1
    own_way = task.split_batch if task.defines_split else None
    try:
        parts = Splitter(own_way, fewest, Notices(is_mute=True)).split(
            batch, collation, strategy.places
        )
    except DataError:  # Each rank has collated its own rows, in a form that cannot be cut.
        return
    if sum(strategy.all_gather_object(len(parts))) < 2:
        return
    whole = OwnShards([Shard(batch, strategy.device, rows)] * (strategy.rank == 0), True)

    with module.trial(strategy.devices):
        _make_rows_independent(module)
        if strategy.calls_own_collectives(batch):  # The task joins the ranks' rows in its own way.
            return
        together, apart = [], []
        for draw in range(_DRAWS):
            together.append(_mean_loss(whole, strategy, seed=2 * draw))
            apart.append(_mean_loss(parts, strategy, seed=2 * draw + 1))
            if not _differ(together, apart, _rounding_of(module)):
                return
    raise ConfigError(
        f"{type(task).__name__}.{module.step_name} gives a mean loss of {together[0]:.4g} on one "
        f"device, but {apart[0]:.4g} for the same rows on several, so the devices would change the "
        "result. Return the loss's sum and not its mean. If rows are compared with each other, "
        "take them from all devices with self.all_gather. If you mean each shard to stand alone, "
        "set trainer.check_shards=false."
    )


def _make_rows_independent(module: nn.Module) -> None:
    """Dropout and batch norm differ from shard to shard by design."""
    for part in module.modules():
        if isinstance(part, _NOISY):
            part.training = False
        if isinstance(part, _BatchNorm) and part.running_mean is None:
            device = next(module.parameters()).device
            part.running_mean = torch.zeros(part.num_features, device=device)
            part.running_var = torch.ones(part.num_features, device=device)


def _mean_loss(shards: Sequence[Shard], strategy: Strategy, seed: int) -> float:
    with strategy.module.trial(strategy.devices):
        randomness.seed_all(seed * strategy.world_size + strategy.rank, strategy.devices)
        try:
            output = strategy.step(shards)
        except Exception as error:
            error.add_note(
                "This was in a trial on part of a shard; trainer.check_shards=false skips it."
            )
            raise
    own = (0, 0) if output is None else (output.loss_sum.detach(), output.count)
    loss_sum, count = strategy.all_reduce_loss(*own)
    return strategy.broadcast_object(float(loss_sum) / (float(count) or 1))


def _differ(together: list[float], apart: list[float], rounding: float) -> bool:
    """Whether the two are further apart than rounding, and than their own draws are."""
    if not all(map(math.isfinite, together + apart)):
        return False  # The first step will report that.
    gap = max(min(together) - max(apart), min(apart) - max(together))
    noise = max(max(each) - min(each) for each in (together, apart))
    return gap > 2 * noise + rounding * max(map(abs, together + apart)) + 1e-6


def _rounding_of(module: Any) -> float:
    is_half = any(each.element_size() < 4 for each in module.parameters())
    return _ROUNDING_IN_HALF_PRECISION if is_half or module.autocast_dtype else _ROUNDING
