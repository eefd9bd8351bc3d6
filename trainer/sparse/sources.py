"""The ways in which rows of a dataset reach a device. All give identical batches."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.backends import StoredRows, backend_for
from trainer.placement import device_guard, map_tensors, tensors_in, to_device
from trainer.placement.devices import CPU, upload
from trainer.placement.layouts import Csr
from trainer.sparse.dataset import SparseDataset, SparseRows

Stored = SparseRows | np.ndarray
Gather = Callable[[np.ndarray], Any]  # From row numbers to a `Csr`, a tensor or a list of texts.
Plan = Sequence[np.ndarray]  # The row numbers of each batch.
Source = Callable[[Plan], Iterator[Any]]  # Yields those rows, as `Gather` returns them.

_ALIGNMENT = 256  # Bytes.
_MOST_BATCHES, _MOST_BYTES = 16, 16 << 20  # Gathered on a GPU at once, to spare launches.
RESIDENT_SHARE = 0.25  # Of a GPU's free memory. The machine is shared, and the model needs room.


def open_source(
    stored: Stored, dataset: SparseDataset, device: torch.device, resident: bool
) -> Source:
    """Return a function that yields rows of `stored` on `device`, by their dataset numbers."""
    is_for_gpu = device.type == "cuda" and not _is_text(stored)
    if is_for_gpu and resident:
        return _Resident(stored if dataset.rows is None else stored[dataset.rows], device)

    gather_stored = _gatherer_on(stored, CPU)

    def gather(rows: np.ndarray) -> Any:
        return gather_stored(rows if dataset.rows is None else dataset.rows[rows])

    if is_for_gpu:
        return _Streamed(gather, device)
    if device == CPU:
        return lambda plan: map(gather, plan)
    return lambda plan: (to_device(gather(rows), device) for rows in plan)


def size_in_bytes(stored: Stored, dataset: SparseDataset) -> int:
    """Return the memory that the dataset's rows of `stored` would take on a GPU."""
    if isinstance(stored, SparseRows):
        return 8 * int(np.diff(stored.offsets)[dataset.stored_rows()].sum())
    return 0 if _is_text(stored) else stored[:1].nbytes * len(dataset)


def _is_text(stored: Stored) -> bool:
    return isinstance(stored, np.ndarray) and stored.dtype == object


def as_stored(matrix: SparseRows, device: torch.device) -> StoredRows:
    columns = torch.from_numpy(matrix.columns).to(device)
    values = torch.from_numpy(matrix.values).to(device)
    return StoredRows(matrix.offsets, columns, values, matrix.width)


def _gatherer_on(stored: Stored, device: torch.device) -> Gather:
    """Put the data on `device`, and return a function that gathers rows there."""
    if isinstance(stored, SparseRows):
        entries = as_stored(stored, device)
        return lambda rows: backend_for(entries.values).gather_rows(entries, rows)
    if _is_text(stored):
        return lambda rows: stored[rows].tolist()
    if device == CPU:
        return lambda rows: torch.from_numpy(stored[rows])
    kept: Tensor = torch.from_numpy(stored).to(device)
    return lambda rows: kept.index_select(0, upload(torch.from_numpy(rows), device))


class _Resident:
    """Keeps the data on a GPU. It gathers several batches there at once, and yields views."""

    def __init__(self, stored: Stored, device: torch.device) -> None:
        self.device, self.gather = device, _gatherer_on(stored, device)
        self.offsets = stored.offsets if isinstance(stored, SparseRows) else None
        size = 8 * len(stored.columns) if isinstance(stored, SparseRows) else stored.nbytes
        self.row_bytes = size / max(len(stored), 1)

    def __call__(self, plan: Plan) -> Iterator[Any]:
        batch_bytes = self.row_bytes * max(map(len, plan), default=0)
        count = min(max(int(_MOST_BYTES // (batch_bytes + 1)), 1), _MOST_BATCHES)
        for first in range(0, len(plan), count):
            yield from self._gather_together(plan[first : first + count])

    def _gather_together(self, plan: Plan) -> Sequence[Any]:
        if len(plan) == 1:
            return [self.gather(plan[0])]
        if self.offsets is None:
            return self._gather_dense(plan)
        whole = self.gather(np.concatenate(plan))
        lengths = [self.offsets[rows + 1] - self.offsets[rows] for rows in plan]
        offsets = [np.concatenate([[0], each.cumsum()], dtype=np.int32) for each in lengths]
        sent = upload(torch.from_numpy(np.concatenate(offsets)), self.device)
        counts = [int(each[-1]) for each in offsets]
        parts = _split(sent, map(len, offsets)), _split(whole.columns, counts)
        batches = zip(*parts, _split(whole.values, counts), strict=True)
        return [Csr(*batch, whole.width) for batch in batches]

    def _gather_dense(self, plan: Plan) -> Sequence[Tensor]:
        """Align each batch as a tensor of its own would be. CUDA's rounding may depend on that."""
        step = _ALIGNMENT // math.gcd(_ALIGNMENT, int(self.row_bytes))
        padded = [np.resize(rows, math.ceil(len(rows) / step) * step) for rows in plan]
        parts = _split(self.gather(np.concatenate(padded)), map(len, padded))
        return [part[: len(rows)] for part, rows in zip(parts, plan, strict=True)]


def _split(tensor: Tensor, sizes: Iterable[int]) -> Sequence[Tensor]:
    """Split into views. Autograd does not take a change to one of these for a change to all."""
    return tensor.unsafe_split_with_sizes(list(sizes))


class _Streamed:
    """Copies rows gathered on the host through pinned memory, on a stream of its own."""

    def __init__(self, gather: Gather, device: torch.device) -> None:
        self.gather, self.device = gather, device
        self.stream = torch.cuda.Stream(device)

    def __call__(self, plan: Plan) -> Iterator[Any]:
        under_way: list[tuple[Any, Any]] = []
        for rows in plan:  # One is sent ahead, so that its copy runs beside the step.
            under_way.append(self._send(rows))
            if len(under_way) > 1:
                yield self._receive(*under_way.pop(0))
        if under_way:
            yield self._receive(*under_way.pop())

    def _send(self, rows: np.ndarray) -> tuple[Any, Any]:
        part = self.gather(rows)
        with device_guard(self.device), torch.cuda.stream(self.stream):
            sent = map_tensors(lambda tensor: upload(tensor, self.device), part)
            return sent, self.stream.record_event()

    def _receive(self, sent: Any, copied: Any) -> Any:
        consumer = torch.cuda.current_stream(self.device)
        consumer.wait_event(copied)
        for tensor in tensors_in(sent):
            tensor.record_stream(consumer)  # Or the side stream could reuse it while in use.
        return sent
