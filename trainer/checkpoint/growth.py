"""Fits a checkpoint's tensors into a model that has more features or labels, for `data.grow`."""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from trainer.checkpoint.shares import SavedTensor, read_rows
from trainer.errors import CheckpointError
from trainer.placement.devices import CPU
from trainer.placement.shares import Share

_PIECE_ELEMENTS = 1 << 22


class Axis(NamedTuple):
    """How the features, or the labels, have changed."""

    moved: np.ndarray  # Where each of the checkpoint's now is.
    width: int


class Growth(NamedTuple):
    """How the data has grown. In its methods, `wider` is the new model's `state_dict`."""

    moved: np.ndarray  # Where each of the checkpoint's features now is.
    width: int
    labels: Axis | None = None

    @classmethod
    def of(cls, reader: Any) -> Self | None:
        """Return what a reader has added to the checkpoint's encoding, or None if nothing."""
        moved, moved_labels = (getattr(reader, name, None) for name in ("moved", "moved_labels"))
        if moved is None and moved_labels is None:
            return None
        labels = None if moved_labels is None else Axis(moved_labels, len(reader.classes))
        growth = cls(np.arange(reader.width) if moved is None else moved, reader.width, labels)
        return growth if growth._axes else None

    @property
    def _axes(self) -> dict[str, Axis]:
        """The axes that have grown, by name."""
        axes = {"features": Axis(self.moved, self.width), "labels": self.labels}
        return {name: axis for name, axis in axes.items() if axis and axis.width > len(axis.moved)}

    @property
    def news(self) -> str:
        added = (f"{axis.width - len(axis.moved):,} new {k}" for k, axis in self._axes.items())
        return " and ".join(added)

    def obstacle(self, saved: Mapping[str, Any], wider: Mapping[str, Any]) -> str | None:
        """Return why the model cannot take the saved state at the new width, or None if it can."""
        pairs = {k: (saved[k], own) for k, own in wider.items() if k in saved}
        grown = {name: how for name, pair in pairs.items() if (how := self._grown(*pair))}
        others = {name: pair for name, pair in pairs.items() if name not in grown}
        widths = {axis.width for _, axis in grown.values()}
        is_lacking = any(axis.width not in widths for axis in self._axes.values())
        if is_lacking or any(_shape(old) != _shape(own) for old, own in others.values()):
            return (
                "its weights do not grow likewise. It must be the checkpoint's model, with one "
                "table for all features, sized by in_features or fields"
            )
        for name, (old, own) in pairs.items():
            if self._is_outdated(old, own):
                return (
                    f"its buffer {name} is not the checkpoint's. If it is computed from the "
                    "fields, register it with persistent=False"
                )
        return None

    def widen(self, saved: Mapping[str, Any], wider: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return the saved state in the model's shapes. A new feature keeps its starting values."""
        widened: Any = copy.copy(saved)  # It keeps the `_metadata`.
        for name, own in wider.items():
            old: Any = saved.get(name)
            if self.fill(old, own) or (_are_indices(old, own) and self._have_moved(old, own)):
                widened[name] = own
        return widened

    def fill(self, old: Any, own: Tensor | Share) -> bool:
        """Put the old values in their new places in `own`. Return False if that has not grown."""
        if (how := self._grown(old, own)) is None:
            return False
        dim, axis = how
        if isinstance(own, Share) and dim:
            raise CheckpointError(
                "shard=all cannot widen a dense weight; use shard=tables, or set data.grow=false"
            )
        if isinstance(own, Share):
            _fill_rows(old, own.values, own.split.rows, axis.moved)
        elif dim == 0:
            _fill_rows(old, own, range(axis.width), axis.moved)
        else:
            old = old.read() if isinstance(old, SavedTensor) else old
            own.detach().index_copy_(dim, torch.from_numpy(axis.moved).to(own.device), old.to(own))
        return True

    def _is_outdated(self, old: Any, own: Any) -> bool:
        """Return whether saved integers would point at other features in the wider model."""
        if _are_indices(old, own):
            return not (self._have_moved(old, own) or torch.equal(old.cpu(), own.cpu()))
        has_grown = _shape(old) == (len(self.moved),) and _shape(own) == (self.width,)
        if not (has_grown and _holds_whole_numbers(old) and _holds_whole_numbers(own)):
            return False
        before = old.numpy(force=True)
        is_an_order = np.array_equal(np.sort(before), np.arange(len(before)))
        return is_an_order and not np.array_equal(before, own.numpy(force=True)[self.moved])

    def _have_moved(self, old: Tensor, own: Tensor) -> bool:
        """Return whether both index the same features, old and new, as fields' offsets do."""
        before, places = old.numpy(force=True), np.append(self.moved, self.width)
        are_features = ((before >= 0) & (before < len(places))).all()
        return bool(are_features) and np.array_equal(places[before], own.numpy(force=True))

    def _grown(self, old: Any, new: Any) -> tuple[int, Axis] | None:
        """Return the one dimension in which a tensor has grown, and the axis that it follows."""
        pairs = list(zip(_shape(old), _shape(new), strict=False))
        changed = [dim for dim, (before, now) in enumerate(pairs) if before != now]
        if len(changed) == 1 and len(_shape(old)) == len(_shape(new)):
            for axis in self._axes.values():
                if pairs[changed[0]] == (len(axis.moved), axis.width):
                    return changed[0], axis
        return None


def _fill_rows(old: Any, target: Tensor, rows: range, all_moved: np.ndarray) -> None:
    """Fill `target`, which holds those `rows` of the new table, reading `old` in pieces."""
    step = max(_PIECE_ELEMENTS // max(old.shape[1:].numel(), 1), 1)
    for start in range(0, len(all_moved), step):
        moved = all_moved[start : start + step]
        piece = torch.empty(len(moved), *old.shape[1:], dtype=target.dtype, device=CPU)
        read_rows(old, piece, range(start, start + len(moved)))
        places, gaps = np.divmod(moved - rows.start, rows.step)
        is_here = torch.from_numpy((gaps == 0) & (places >= 0) & (places < len(rows)))
        here = torch.from_numpy(places)[is_here].to(target.device)
        target.detach()[here] = piece[is_here].to(target.device)


def _shape(value: Any) -> tuple[int, ...]:
    return () if torch.nn.parameter.is_lazy(value) else tuple(getattr(value, "shape", ()))


def _holds_whole_numbers(value: Any) -> bool:
    is_real = isinstance(value, Tensor) and not value.is_meta
    return is_real and value.dtype in (torch.int32, torch.int64) and value.dim() > 0


def _are_indices(old: Any, own: Any) -> bool:
    """Return whether both are integers of one shape, which may have been computed from sizes."""
    return _holds_whole_numbers(old) and _holds_whole_numbers(own) and old.shape == own.shape
