"""`data.grow`: a checkpoint's weights in a model that has more features."""

import copy
import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainer.checkpoint.shares import SavedTensor, read_rows
from trainer.errors import CheckpointError
from trainer.loop.state.parts import Weights
from trainer.placement.devices import CPU
from trainer.shares import Share

log = logging.getLogger("trainer")

_PIECE_ELEMENTS = 1 << 22


class Growth(NamedTuple):
    moved: np.ndarray  # Where each of the checkpoint's features now is.
    width: int

    def widen(self, saved: Mapping[str, Any], weights: Weights) -> Mapping[str, Any]:
        """The saved state in the model's shapes. A new feature keeps its starting values."""
        widened: Any = copy.copy(saved)  # It keeps the `_metadata`.
        is_any_wider = False
        for name, own in weights.state_dict().items():
            if name not in saved:
                continue
            if (dim := self._grown_dimension(saved[name], own)) is None:
                widened[name] = self._of_one_size(name, saved[name], own)
                continue
            if isinstance(own, Share) and dim == 0:
                self._fill(saved[name], own.values, own.split.rows)
                widened[name] = own
            else:
                widened[name] = self._whole(name, saved[name], own, dim)
            is_any_wider = True
        if self.width > len(self.moved) and not is_any_wider:
            raise CheckpointError(
                f"data.grow makes {len(self.moved):,} features {self.width:,}, but none of the "
                "model's weights has grown likewise. It must be the checkpoint's model, with one "
                "table for all features, sized by in_features or fields; if the config sets "
                "those, give the new sizes."
            )
        return widened

    def _of_one_size(self, name: str, old: Any, own: Any) -> Any:
        """Whole numbers that a constructor computes, such as fields' offsets, may be outdated."""
        are_alike = isinstance(old, Tensor) and isinstance(own, Tensor) and old.shape == own.shape
        if not are_alike or own.dtype not in (torch.int32, torch.int64) or not own.dim():
            return old
        before, now = old.numpy(force=True), own.numpy(force=True)
        places = np.append(self.moved, self.width)
        are_features = ((before >= 0) & (before < len(places))).all()
        if are_features and np.array_equal(places[before], now):
            return own
        if not np.array_equal(before, now):
            log.warning(
                f"data.grow leaves the buffer {name} as the checkpoint has it. If it is computed "
                "from the fields, the model is now wrong: register it with persistent=False."
            )
        return old

    def _grown_dimension(self, old: Any, new: Any) -> int | None:
        shapes = [getattr(each, "shape", ()) for each in (old, new)]
        pairs = list(zip(*shapes, strict=False))
        changed = [dim for dim, (before, now) in enumerate(pairs) if before != now]
        fits = len(changed) == 1 and pairs[changed[0]] == (len(self.moved), self.width)
        return changed[0] if fits and len(shapes[0]) == len(shapes[1]) else None

    def _whole(self, name: str, old: Any, own: Any, dim: int) -> Tensor:
        if isinstance(own, Share):
            raise CheckpointError(
                f"data.grow cannot widen {name} under shard=all; use shard=tables"
            )
        if dim == 0:
            self._fill(old, own, range(self.width))
            return own
        old = old.read() if isinstance(old, SavedTensor) else old
        return own.index_copy(dim, torch.from_numpy(self.moved).to(own.device), old.to(own))

    def _fill(self, old: Any, target: Tensor, rows: range) -> None:
        """`target` holds those `rows` of the new table. The old one is read a piece at a time."""
        step = max(_PIECE_ELEMENTS // max(old.shape[1:].numel(), 1), 1)
        for start in range(0, len(self.moved), step):
            moved = self.moved[start : start + step]
            piece = torch.empty(len(moved), *old.shape[1:], dtype=target.dtype, device=CPU)
            read_rows(old, piece, range(start, start + len(moved)))
            places, gaps = np.divmod(moved - rows.start, rows.step)
            is_here = torch.from_numpy((gaps == 0) & (places >= 0) & (places < len(rows)))
            here = torch.from_numpy(places)[is_here].to(target.device)
            target.detach()[here] = piece[is_here].to(target.device)
