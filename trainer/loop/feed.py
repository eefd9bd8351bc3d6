"""This process's batches from any loader, with a position that can be saved."""

import contextlib
import itertools
import logging
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import Dataset, DistributedSampler, IterableDataset

from trainer.errors import CheckpointError, ConfigError, DataError
from trainer.parallel.strategies import OneDevice
from trainer.placement import randomness
from trainer.sparse.order import OrderedLoader

log = logging.getLogger("trainer")
_NO_BATCHES = (
    "the loader gave no batches. Check that it has rows; to be read more than once, it must be a "
    "list or a loader, not a generator."
)


class Feed:
    """A loader with `state_dict` resumes itself. Any other is started again from the random state
    in which its epoch began, and the batches already used are read and dropped.
    """

    def __init__(self, loader: Iterable[Any], strategy: OneDevice) -> None:
        is_dataset = isinstance(loader, Dataset) and not isinstance(loader, IterableDataset)
        if is_dataset or hasattr(loader, "shape"):
            raise DataError(
                f"expected an iterable of batches, but a {type(loader).__name__} gives single "
                "rows; wrap it in a SparseLoader or a DataLoader, or pass [batch]"
            )
        self.loader: Any = loader
        self.strategy = strategy
        self.is_stateful = hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")
        self.shares_itself = isinstance(loader, OrderedLoader)
        if isinstance(loader, OrderedLoader):
            loader.place(strategy.devices, strategy.rank, strategy.ranks)
        sampler = getattr(loader, "sampler", None)
        if isinstance(sampler, DistributedSampler) and sampler.num_replicas > 1:
            raise ConfigError(
                "the loader has a DistributedSampler, which repeats rows. Remove it: every rank "
                "must yield the same whole batches, and the trainer takes each rank's rows."
            )
        self.taken = 0  # Batches, in this epoch.
        self._batches: Iterator[Any] | None = None
        self._epoch_start: dict[str, Any] | None = None

    def length(self) -> int | None:
        try:
            return len(self.loader)
        except TypeError:
            return None

    def take(self, count: int) -> list[Any]:
        """The next batches. Fewer than `count` means that the epoch has ended."""
        if self._batches is None:
            self._batches = self._begin()
        batches = list(itertools.islice(self._batches, count))
        self.taken += len(batches)
        if len(batches) < count:
            if not self.taken:
                raise DataError(_NO_BATCHES)
            self.taken, self._batches, self._epoch_start = 0, None, None
        return batches

    def whole_pass(self) -> Iterator[Any]:
        """Every batch once, for evaluation."""
        is_empty = True
        for batch in self.loader.in_order() if self.shares_itself else self._begin():
            is_empty = False
            yield batch
        if is_empty:
            raise DataError(_NO_BATCHES)

    def _begin(self) -> Iterator[Any]:
        if self.shares_itself:
            return iter(self.loader)
        # Every rank shuffles from rank 0's random state, and a resumed epoch from the saved one.
        start = self._epoch_start = self._epoch_start or self.strategy.broadcast(self._now())
        is_borrowed = self.taken > 0 or self.strategy.rank > 0
        with randomness.preserved() if is_borrowed else contextlib.nullcontext():
            randomness.restore(start)
            self._set_generator(start)
            batches = iter(self.loader)
            if not self.taken:  # A DataLoader draws its order only when asked for a batch.
                batches = itertools.chain(list(itertools.islice(batches, 1)), batches)
            elif not self.is_stateful:
                log.warning(
                    f"The loader has no state_dict, so {self.taken} batches are read again and "
                    "skipped. The resume is exact if its order comes from the global generators."
                )
                next(itertools.islice(batches, self.taken - 1, None), None)
            if self.strategy.ranks > 1:
                batches = _with_own_generators(batches, randomness.capture())
        return map(self.strategy.own_share, batches)

    def _now(self) -> dict[str, Any]:
        generator = getattr(self.loader, "generator", None)
        own = (
            randomness.to_bytes(generator.get_state())
            if isinstance(generator, torch.Generator)
            else None
        )
        return {**randomness.capture(), "generator": own}

    def _set_generator(self, state: dict[str, Any]) -> None:
        if state["generator"] is not None:
            self.loader.generator.set_state(randomness.from_bytes(state["generator"]))

    def state_dict(self) -> dict[str, Any]:
        return {
            "state": self.loader.state_dict() if self.is_stateful else None,
            "taken": self.taken,
            "epoch_start": None if self.shares_itself else self._epoch_start or self._now(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.is_stateful == (state["state"] is None):
            raise CheckpointError(
                f"the run was saved with another kind of loader than {type(self.loader).__name__}; "
                "resume with the same one"
            )
        if self.is_stateful:
            self.loader.load_state_dict(state["state"])
        self.taken, self._epoch_start = state["taken"], state["epoch_start"]


def _with_own_generators(batches: Iterator[Any], state: dict[str, Any]) -> Iterator[Any]:
    """Ranks draw different dropout, yet a loader that shuffles as it goes must agree on all."""
    while True:
        with randomness.preserved():
            randomness.restore(state)
            taken = list(itertools.islice(batches, 1))
            state = randomness.capture()
        if not taken:
            return
        yield taken[0]
