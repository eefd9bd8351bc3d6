"""This process's shards of each batch, from any loader, with a position that can be saved."""

import contextlib
import itertools
import logging
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from trainer.batches import Collation, Shard, Splitter
from trainer.batches.shards import OwnShards, fewest_rows
from trainer.batches.splitter import read_layout
from trainer.errors import CheckpointError, ConfigError, DataError
from trainer.loop import loaders
from trainer.loop.fingerprints import require_same_batch, require_same_rows
from trainer.parallel.data_parallel import needs_two_rows
from trainer.parallel.strategies import Strategy
from trainer.placement import randomness
from trainer.placement.devices import CPU
from trainer.sparse import SparseLoader
from trainer.sparse.order import OrderedLoader

log = logging.getLogger("trainer")
_NO_BATCHES = (
    "the loader gave no batches. Check that it has rows; to be read more than once, it must be a "
    "list or a loader, not a generator."
)


class DataFetcher:
    """Takes batches from a loader, cuts this process's shards from them, and keeps its position.

    At a resume, a loader with `state_dict` restores itself. Any other starts again from the random
    state in which its epoch began, and the batches already used are read and dropped.
    """

    def __init__(self, loader: Iterable[Any], strategy: Strategy, limit: int | None = None) -> None:
        """`limit` is the most batches in an epoch or a pass."""
        loaders.check_loader(loader)
        self.limit = limit
        self.loader: Any = loaders.without_repeats(loader)
        self.strategy = strategy
        self.is_stateful = hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")
        self.is_ordered = isinstance(loader, OrderedLoader)
        # That is for a GPU that runs out of memory. Another loader's state may be slow to take.
        self._may_go_back = strategy.device != CPU and (self.is_ordered or not self.is_stateful)
        self.is_by_rows = False  # May be set before the first batch, on one device.
        self.taken = 0  # Batches, in this epoch.
        self.rows_given: float = 0  # To all ranks, by this fetcher. NaN if they cannot be counted.
        self.seconds_waited = 0.0
        self.counts_rows = False  # Of other loaders than ours. It would show in a small step.
        self._batches: Iterator[Any] | None = None
        self._epoch_start: dict[str, Any] | None = None
        self._is_alike_on_ranks = strategy.world_size == 1  # True once that has been checked.
        self._state_before_take: dict[str, Any] | None = None  # If the loader can go back to it.
        self._latest_count = 0  # The batches that were asked for then.
        self._rewound_state: dict[str, Any] | None = None

        task = strategy.module.task
        if isinstance(loader, SparseLoader):
            loader.has_sparse_labels = task.has_label_table
        task_splits = task.defines_split and len(strategy.places) > 1
        self.splitter = Splitter(task.split_batch if task_splits else None)
        # Our own loaders build only this process's rows, unless the task wants to choose them.
        self._is_shared_out = self.is_ordered and not task_splits
        self._places = list(strategy.devices) if self._is_shared_out else strategy.places
        self._place_loader()

    def length(self) -> int | None:
        try:
            return min(len(self.loader), self.limit or sys.maxsize)
        except TypeError:
            return None

    def take(self, count: int) -> list[list[Shard]]:
        """Return the next batches. Fewer than `count` means that the epoch has ended."""
        if not self.is_by_rows:
            return self._next(count)
        rows, began = self.take_rows(count), time.perf_counter()
        batches = list(self.loader.build(rows, self.loader.epoch))
        self.seconds_waited += time.perf_counter() - began
        return [[Shard(batch, self.strategy.device)] for batch in batches]

    def take_rows(self, count: int) -> list[np.ndarray]:
        """Return only the next batches' row numbers, for compiled steps. It needs `is_by_rows`."""
        return self._next(count)

    def _next(self, count: int) -> list[Any]:
        began, rewound, self._rewound_state = time.perf_counter(), self._rewound_state, None
        self._state_before_take = None
        if self._batches is None:
            self._batches = self._begin_epoch()
            if self.limit:
                self._batches = self._limited(self._batches, self.limit)
        if self._may_go_back:
            self._state_before_take, self._latest_count = rewound or self.state_dict(), count
        batches = list(itertools.islice(self._batches, count))
        self.seconds_waited += time.perf_counter() - began
        if self.is_ordered and batches:
            self.rows_given += self.loader.rows_in_latest(len(batches))
        self.taken += len(batches)
        if len(batches) < count:
            if not self.taken:
                raise DataError(_NO_BATCHES)
            self.taken, self._batches, self._epoch_start = 0, None, None
        return batches

    def _limited(self, batches: Iterator[Any], limit: int) -> Iterator[Any]:
        if isinstance(self.loader, Iterator) or (self.is_stateful and not self.is_ordered):
            raise ConfigError(
                f"trainer.limit_batches cannot end an epoch of a {type(self.loader).__name__}, "
                "which keeps its own position; set trainer.max_steps instead"
            )
        epoch = self.loader.epoch if self.is_ordered else None
        yield from itertools.islice(batches, max(limit - self.taken, 0))
        if epoch is not None:
            self.loader.begin_epoch(epoch + 1)

    def build_on_host(self) -> bool:
        """Have no whole batch built on a GPU from now on. Returns whether that is a change."""
        return isinstance(self.loader, SparseLoader) and self.loader.build_on_host()

    def move_to_host(self, latest: Sequence[list[Shard]]) -> None:
        """Build the latest batches again on the host, in place, to free their GPUs' memory."""
        if not self.build_on_host():
            return
        for shards in latest:
            shards.clear()
        if self._state_before_take is None:  # It is in a whole pass.
            self._batches = self._in_order(first=self.taken - 1)
            again = [next(self._batches)]
        else:
            self.load_state_dict(self._state_before_take)
            self._batches, rows_given = None, self.rows_given
            again = self._next(self._latest_count)
            self.rows_given = rows_given
        for shards, rebuilt in zip(latest, again, strict=True):
            shards += rebuilt

    def rewind(self) -> bool:
        """Have `state_dict` stand before the latest batches. Returns whether that is possible."""
        self._rewound_state = self._state_before_take
        return self._rewound_state is not None

    def close(self) -> None:
        """Let go of an unfinished epoch, so that its loader's workers end now."""
        self._batches = None

    def peek(self) -> list[Shard]:
        """Return the first batch of a new run, which `take` will still give."""
        state = self.state_dict()
        (first,) = self.take(1)
        self._rewound_state = state
        assert self._batches is not None
        self.taken, self._batches = 0, itertools.chain([first], self._batches)
        return first

    def whole_pass(self) -> Iterator[list[Shard]]:
        """Yield every batch once, for evaluation. Each shard has its rows, if they are known."""
        self.loader = loaders.each_row_once(self.loader)
        self._compare_ranks(is_training=False)
        self._place_loader()
        self.taken, self._epoch_start = 0, None
        self._batches = self._in_order(first=0)
        try:
            while (shards := next(self._batches, None)) is not None:
                self.taken += 1
                yield shards
        finally:
            self.close()
        if not self.taken:
            raise DataError(_NO_BATCHES)

    def _in_order(self, first: int) -> Iterator[list[Shard]]:
        batches = self.loader.in_order(first) if self.is_ordered else self._open()
        numbers = itertools.islice(itertools.count(), first, self.limit)
        for number, batch in zip(numbers, batches, strict=False):
            yield self._split(batch, number, count_rows=True)

    @contextlib.contextmanager
    def order_preserved(self) -> Iterator[None]:
        """Passes made within this leave a loader's own generator where it was."""
        state = self._random_state()
        try:
            yield
        finally:
            self._set_random_state(state)

    def _place_loader(self) -> None:
        """Tell the loader its devices. Each pass does so, as a loader may serve two fetchers."""
        strategy, batch_size = self.strategy, loaders.batch_size_of(self.loader)
        fewest = 2 if needs_two_rows(strategy.module) else 1
        if batch_size and strategy.may_idle_devices:
            fewest = max(fewest, fewest_rows(batch_size, len(strategy.places)))
        self.splitter.fewest_rows = fewest
        if self._is_shared_out:
            self.loader.place(strategy.devices, strategy.rank, strategy.world_size)
            self.loader.fewest_rows = fewest
        elif self.is_ordered:
            self.loader.place(strategy.devices[:1])

    def _split(self, batch: Any, index: int, count_rows: bool = False) -> list[Shard]:
        if not self._is_alike_on_ranks:
            require_same_batch(batch, self.loader, self.strategy)
            self._is_alike_on_ranks = True
        if len(self._places) > 1:
            return self.splitter.split(batch, self.collation(index), self._places)
        shards = []
        if batch is not None or not self._is_shared_out:  # Otherwise this rank has no rows.
            rows = read_layout(batch, self.collation(index)).rows if count_rows else None
            shards = [Shard(batch, self.strategy.device, rows)]
        if self.strategy.world_size > 1:
            return OwnShards(shards, self.loader.latest_leaves_idle)
        return shards

    def collation(self, index: int = 0) -> Collation:
        collation = loaders.collation_of(self.loader, index)
        return collation._replace(is_pair=self.strategy.module.task.takes_pairs)

    def _compare_ranks(self, is_training: bool) -> None:
        if self._is_shared_out and not self._is_alike_on_ranks:
            require_same_rows(self.loader, self.strategy, is_training)
            self._is_alike_on_ranks = True

    def _begin_epoch(self) -> Iterator[Any]:
        self._place_loader()
        self._compare_ranks(is_training=True)
        if self.is_by_rows:
            return self.loader.row_numbers()
        batches = iter(self.loader) if self.is_ordered else self._open()
        if self.counts_rows and not self.is_ordered:
            batches = map(self._counted, batches)
        return map(self._split, batches, itertools.count(self.taken))

    def _counted(self, batch: Any) -> Any:
        self.rows_given += loaders.rows_at_a_glance(batch)
        return batch

    def _open(self) -> Iterator[Any]:
        """Start the loader from rank 0's random state, or in a resumed epoch from the saved one."""
        if self._epoch_start is None:
            self._epoch_start = self.strategy.broadcast_object(self._random_state())
        is_borrowed = self.taken > 0 or self.strategy.rank > 0
        with randomness.preserved() if is_borrowed else contextlib.nullcontext():
            self._set_random_state(self._epoch_start)
            batches = iter(self.loader)
            if not self.taken:  # A DataLoader draws its order only when asked for a batch.
                batches = itertools.chain(list(itertools.islice(batches, 1)), batches)
            elif not self.is_stateful:
                log.warning(
                    f"The loader has no state_dict, so {self.taken} batches are read again and "
                    "skipped. The resume is exact if its order comes from the global generators."
                )
                next(itertools.islice(batches, self.taken - 1, None), None)
            if self.strategy.world_size > 1 and type(self.loader) not in (list, tuple):
                batches = _with_own_generators(batches, randomness.capture())
        return batches

    def _random_state(self) -> dict[str, Any]:
        state = randomness.capture() | {"generator": None}
        generator = getattr(self.loader, "generator", None)
        if isinstance(generator, torch.Generator):
            state["generator"] = randomness.to_bytes(generator.get_state())
        return state

    def _set_random_state(self, state: dict[str, Any]) -> None:
        randomness.restore(state)
        if state["generator"] is not None:
            self.loader.generator.set_state(randomness.from_bytes(state["generator"]))

    def state_dict(self) -> dict[str, Any]:
        if self._rewound_state is not None:
            return self._rewound_state
        epoch_start = None  # Our own loaders need no random state.
        if not self.is_ordered:
            epoch_start = self._epoch_start or self._random_state()
        return {
            "state": self.loader.state_dict() if self.is_stateful else None,
            "taken": self.taken,
            "epoch_start": epoch_start,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        was_stateful = state["state"] is not None
        if self.is_stateful != was_stateful:
            raise CheckpointError(
                f"the run was saved with another kind of loader than {type(self.loader).__name__}; "
                "resume with the same one"
            )
        if self.is_stateful:
            self.loader.load_state_dict(state["state"])
        self.taken, self._epoch_start = state["taken"], state["epoch_start"]


def _with_own_generators(batches: Iterator[Any], state: dict[str, Any]) -> Iterator[Any]:
    """Draw batches under generators of their own, so that ranks shuffle alike despite dropout."""
    while True:
        with randomness.preserved():
            randomness.restore(state)
            taken = list(itertools.islice(batches, 1))
            state = randomness.capture()
        if not taken:
            return
        yield taken[0]
