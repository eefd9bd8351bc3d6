"""Batches of sparse rows, assembled on the devices that use them."""

import copy
import functools
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.batches import GROUP, Batch, Shards
from trainer.errors import ConfigError, DataError, PlacementError, suggest
from trainer.placement import DeviceLike, concrete
from trainer.placement.devices import CPU
from trainer.placement.layouts import Csr
from trainer.placement.memory import free_bytes
from trainer.sparse.dataset import SparseDataset
from trainer.sparse.order import Groups, OrderedLoader
from trainer.sparse.sources import RESIDENT_SHARE, Source, open_source, size_in_bytes

log = logging.getLogger("trainer")
LAYOUTS = ("csr", "coo", "dense")


class SparseLoader(OrderedLoader):
    """Yields batches of a `SparseDataset`: `(x, y)`, `x` with no targets, or a `Batch` with extras.

    Args:
        batch_size: Rows in a batch, over all devices. With the extra `group`, whole groups are
            shuffled, batched and shared out, as many as have this many rows on average.
        device: Where batches are built: by default where the trainer runs, or else on the CPU.
            With a list, `x` is `Shards`, and `y` is on the first device.
        layout: The layout of `x`: `csr`, `coo` or `dense`.
        resident: True keeps the whole dataset on each GPU, False streams it from the host, and
            None decides by the GPU's free memory.
    """

    def __init__(
        self,
        dataset: SparseDataset,
        batch_size: int = 256,
        device: DeviceLike | Sequence[DeviceLike] | None = None,
        shuffle: bool = False,
        seed: int = 0,
        layout: str = "csr",
        resident: bool | None = None,
        drop_last: bool = False,
    ) -> None:
        if not isinstance(dataset, SparseDataset):
            raise DataError(
                f"SparseLoader takes a SparseDataset, not a {type(dataset).__name__}; "
                "wrap your data as SparseDataset(matrix, targets)"
            )
        if layout not in LAYOUTS:
            raise ConfigError(f"layout={layout!r} is not known. {suggest(str(layout), LAYOUTS)}")
        super().__init__(len(dataset), batch_size, shuffle, seed, drop_last)
        self.groups: Groups | None = None
        if GROUP in dataset.stored_extras and len(dataset):
            self.groups = Groups(dataset.stored_extras[GROUP][dataset.stored_rows()])
            self.batch_size = max(batch_size * len(self.groups) // len(dataset), 1)
            self.rows = len(self.groups)
        self.dataset, self.layout, self.resident = dataset, layout, resident
        self._follows_trainer = device is None
        self.is_sharded = isinstance(device, Sequence) and not isinstance(device, str)
        wanted: Any = device if self.is_sharded else ["cpu" if device is None else device]
        self.devices = [concrete(each) for each in wanted]
        if not self.devices or len(set(self.devices)) < len(self.devices):
            raise PlacementError(f"device={device} must name at least one device, each once")
        self.resident_bytes: dict[torch.device, int] = {}
        self.has_sparse_labels = False  # Whether label sets come as CSR. The trainer sets it.
        self._is_on_host = False

    def place(self, devices: Sequence[torch.device], rank: int = 0, ranks: int = 1) -> None:
        super().place(devices, rank, ranks)
        if list(devices) == self.devices:
            return
        if self._follows_trainer:
            self.devices, self.is_sharded = list(devices), len(devices) > 1
            self._is_on_host = False
            self.__dict__.pop("_sources", None)
        elif any(device.type != "cpu" for device in self.devices) and self.devices != devices[:1]:
            raise PlacementError(
                f"the loader builds batches on {', '.join(map(str, self.devices))} but the trainer "
                f"runs on {', '.join(map(str, devices))}; leave out the loader's device="
            )

    def build_on_host(self) -> bool:
        """Leave it to the trainer to move batches, in pieces. Returns whether that is a change."""
        has_choice = self._follows_trainer and not self.resident and self.devices != [CPU]
        if is_change := has_choice and not self._is_on_host:
            self._is_on_host = True
            self.__dict__.pop("_sources", None)
        return is_change

    def ungrouped(self) -> "SparseLoader":
        """Return a loader that ignores groups, as predictions must keep the dataset's order."""
        if self.groups is None:
            return self
        loader = copy.copy(self)
        loader.groups, loader.rows = None, len(self.dataset)
        loader.batch_size = -(-self.batch_size * loader.rows // self.rows)
        return loader

    def _count(self, rows: np.ndarray) -> int:
        return len(rows) if self.groups is None else int(self.groups.sizes[rows].sum())

    def rows_in_latest(self, batches: int) -> float:
        """Count the rows in the latest batches. For groups, estimate it from their mean size."""
        return super().rows_in_latest(batches) * (len(self.dataset) / self.rows)

    @functools.cached_property
    def _sources(self) -> list[Source]:
        """The sources: of the features on each device, then of targets and extras on the first."""
        data = self.dataset
        wanted: list[tuple[Any, torch.device]] = [(data.features, each) for each in self.devices]
        if data.stored_targets is not None:
            wanted.append((data.stored_targets, self.devices[0]))
        wanted += [(stored, self.devices[0]) for stored in data.stored_extras.values()]
        self.resident_bytes = {}
        if self._is_on_host:
            return [open_source(stored, data, CPU, resident=False) for stored, _ in wanted]
        for gpu in (device for device in self.devices if device.type == "cuda"):
            size = sum(size_in_bytes(stored, data) for stored, device in wanted if device == gpu)
            if self._is_resident(size, gpu):
                self.resident_bytes[gpu] = size
        return [open_source(stored, data, at, at in self.resident_bytes) for stored, at in wanted]

    def _is_resident(self, size: int, gpu: torch.device) -> bool:
        if self.resident is not None:
            return self.resident
        if not (fits := size <= RESIDENT_SHARE * free_bytes(gpu)):
            log.info(f"Streaming {size:,} bytes of data to {gpu}: too many to keep there.")
        return fits

    def build(self, plan: list[np.ndarray], epoch: int) -> Iterator[Any]:
        built = 0
        try:
            for batch in self._assemble(plan):
                yield batch
                built += 1
        except torch.OutOfMemoryError:
            if not self.build_on_host():
                raise
            log.warning(f"Batches are built on the host, as {self.devices[0]} is short of memory.")
        yield from self._assemble(plan[built:])

    def _assemble(self, plan: list[np.ndarray]) -> Iterator[Any]:
        if not plan:
            return
        count = len(self.devices)
        divided = [self._divide(rows, count) for rows in plan]
        plans = [plan, *map(list, zip(*divided, strict=True))]
        if self.groups is not None:
            plans = [list(map(self.groups.rows_of, each)) for each in plans]
        whole, *shares = plans
        shares += [whole] * (len(self._sources) - count)
        streams = [source(own) for source, own in zip(self._sources, shares, strict=True)]
        for _ in plan:
            yield self._as_batch([next(stream) for stream in streams])

    def _as_batch(self, gathered: list[Any]) -> Any:
        data, count = self.dataset, len(self.devices)
        parts = [_tensor(each, self.layout) for each in gathered[:count]]
        of_labels = "csr" if self.has_sparse_labels else "dense"
        others = [_tensor(each, of_labels) for each in gathered[count:]]
        x = Shards(parts) if self.is_sharded else parts[0]
        y = None if data.stored_targets is None else others.pop(0)
        if data.stored_extras:
            return Batch(x, y, dict(zip(data.stored_extras, others, strict=True)))
        return x if y is None else (x, y)


def _tensor(part: Csr | Tensor, layout: str) -> Tensor:
    return part.as_layout(layout) if isinstance(part, Csr) else part
