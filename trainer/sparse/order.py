"""Which rows come next: the part of a loader that shuffles, shares out and resumes."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from trainer.errors import CheckpointError, ConfigError
from trainer.sparse.shards import even_sizes, spans


class OrderedLoader:
    """A loader whose batches depend only on the seed, the epoch and the position.

    Each `iter` starts the current epoch from its first row, or from a position just loaded.
    The epoch advances when a pass is finished, so peeking at a batch changes nothing.
    """

    def __init__(self, rows: int, batch_size: int, shuffle: bool, seed: int) -> None:
        if isinstance(batch_size, bool) or not isinstance(batch_size, int) or batch_size < 1:
            raise ConfigError(f"batch_size is {batch_size!r}; give a whole number from 1")
        self.rows, self.batch_size, self.shuffle, self.seed = rows, batch_size, shuffle, seed
        self.epoch = 0
        self.position = 0  # Rows handed out in this epoch, over all ranks.
        self.rank, self.ranks = 0, 1
        self._resuming = False

    def __len__(self) -> int:
        return -(-self.rows // self.batch_size)

    def place(self, devices: Sequence[torch.device], rank: int = 0, ranks: int = 1) -> None:
        """Called by the trainer: build only this rank's share of each batch, for these devices."""
        self.rank, self.ranks = rank, ranks

    def build(self, plan: list[np.ndarray], epoch: int) -> Iterator[Any]:
        """One batch for each array of row numbers. It may work ahead of its consumer."""
        raise NotImplementedError

    def __iter__(self) -> Iterator[Any]:
        if not self._resuming:
            self.position = 0
        self._resuming = False
        return self._pass()

    def _pass(self) -> Iterator[Any]:
        order = np.arange(self.rows)
        if self.shuffle:
            np.random.default_rng([self.seed, self.epoch]).shuffle(order)
        reached = self.position  # Kept apart, so that a peek from elsewhere cannot disturb it.
        for batch in self._batches(order[reached:], self.epoch):
            self.position = reached = min(reached + self.batch_size, self.rows)
            yield batch
        self.epoch, self.position = self.epoch + 1, 0

    def in_order(self) -> Iterator[Any]:
        """A pass for evaluation: unshuffled, the same each time, and leaving the state alone."""
        return self._batches(np.arange(self.rows), epoch=0)

    def _batches(self, order: np.ndarray, epoch: int) -> Iterator[Any]:
        """None stands for a batch in which this rank has no rows."""
        starts = range(0, len(order), self.batch_size)
        plan = [self._share(order[start : start + self.batch_size]) for start in starts]
        for rows, batch in zip(plan, self.build(plan, epoch), strict=True):
            yield batch if len(rows) else None

    def _share(self, rows: np.ndarray) -> np.ndarray:
        return rows[spans(even_sizes(len(rows), self.ranks))[self.rank]] if self.ranks > 1 else rows

    def state_dict(self) -> dict[str, Any]:
        names = ("rows", "shuffle", "seed", "epoch", "position")
        return {name: getattr(self, name) for name in names}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name in ("rows", "shuffle", "seed"):
            if state[name] != getattr(self, name):
                raise CheckpointError(
                    f"the loader was saved with {name}={state[name]} but now has "
                    f"{name}={getattr(self, name)}; resume with the same data and order"
                )
        self.epoch, self.position, self._resuming = state["epoch"], state["position"], True
