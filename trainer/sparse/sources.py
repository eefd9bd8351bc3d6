"""The three ways in which rows of a dataset reach a device. All give identical batches."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from trainer.placement import device_guard
from trainer.sparse.dataset import SparseDataset, SparseRows
from trainer.sparse.tensors import Csr

Stored = SparseRows | np.ndarray
Pending = Callable[[], Csr | Tensor]  # Call it to take delivery.
Source = Callable[[np.ndarray], Pending]

RESIDENT_SHARE = 0.25  # Of a GPU's free memory. The machine is shared, and the model needs room.


def open_source(
    stored: Stored, dataset: SparseDataset, device: torch.device, resident: bool
) -> Source:
    """A function from the dataset's row numbers to those rows of `stored`, on `device`."""
    if device.type == "cuda" and resident:
        return _Resident(stored if dataset.rows is None else stored[dataset.rows], device)

    def gather(rows: np.ndarray) -> Stored:
        return stored[rows if dataset.rows is None else dataset.rows[rows]]

    if device.type == "cuda":
        send = _Streamed(device)
        return lambda rows: send(gather(rows))
    return lambda rows: lambda: _tensors(gather(rows), lambda tensor: tensor.to(device))


def size_in_bytes(stored: Stored, dataset: SparseDataset) -> int:
    if isinstance(stored, np.ndarray):
        return stored[:1].nbytes * len(dataset)
    return 8 * int(np.diff(stored.offsets)[dataset.stored_rows()].sum())


def _tensors(part: Stored, move: Callable[[Tensor], Tensor]) -> Csr | Tensor:
    if isinstance(part, np.ndarray):
        return move(torch.from_numpy(part))
    arrays = part.offsets.astype(np.int32), part.columns, part.values
    offsets, columns, values = (move(torch.from_numpy(array)) for array in arrays)
    return Csr(offsets, columns, values, part.width)


def _upload(tensor: Tensor, device: torch.device) -> Tensor:
    # Pinning makes a context on the current device, so that must be the target.
    with device_guard(device):
        return tensor.pin_memory().to(device, non_blocking=True)


class _Resident:
    """Keeps the entries on the GPU and gathers there.

    Row lengths stay on the host, so every size is known without asking the GPU.
    """

    def __init__(self, stored: Stored, device: torch.device) -> None:
        self.device = device
        self.offsets: np.ndarray | None = None
        if isinstance(stored, SparseRows):
            self.offsets, self.width = stored.offsets, stored.width
        arrays = [stored.columns, stored.values] if isinstance(stored, SparseRows) else [stored]
        self.arrays = [torch.from_numpy(array).to(device) for array in arrays]

    def __call__(self, rows: np.ndarray) -> Pending:
        return lambda: self._gather(rows)

    def _gather(self, rows: np.ndarray) -> Csr | Tensor:
        if self.offsets is None:
            return self.arrays[0].index_select(0, _upload(torch.from_numpy(rows), self.device))
        starts = self.offsets[rows]
        lengths = self.offsets[rows + 1] - starts
        offsets = np.concatenate([[0], lengths.cumsum()])
        plan = torch.from_numpy(np.concatenate([starts - offsets[:-1], lengths, offsets]))
        shifts, repeats, new_offsets = _upload(plan, self.device).split(
            [len(rows)] * 2 + [len(offsets)]
        )
        entries = torch.arange(int(offsets[-1]), device=self.device)
        entries += shifts.repeat_interleave(repeats, output_size=len(entries))
        columns, values = (array.index_select(0, entries) for array in self.arrays)
        return Csr(new_offsets.int(), columns, values, self.width)


class _Streamed:
    """Copies rows gathered on the host through pinned memory, on a stream of its own."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.stream = torch.cuda.Stream(device)

    def __call__(self, part: Stored) -> Pending:
        with device_guard(self.device), torch.cuda.stream(self.stream):
            sent = _tensors(part, lambda tensor: _upload(tensor, self.device))
            copied = self.stream.record_event()

        def receive() -> Csr | Tensor:
            consumer = torch.cuda.current_stream(self.device)
            consumer.wait_event(copied)
            for tensor in sent[:3] if isinstance(sent, Csr) else [sent]:
                tensor.record_stream(consumer)  # Or the side stream could reuse it while in use.
            return sent

        return receive
