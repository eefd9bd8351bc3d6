"""Splitting a batch by rows among devices or ranks."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from trainer.errors import DataError
from trainer.placement import map_tensors, tensors_in, to_device
from trainer.sparse.tensors import Csr


class Shards(tuple[Tensor, ...]):
    """One tensor already split by rows: a part for each device, in the order of `device_ids`."""

    __slots__ = ()

    def __repr__(self) -> str:
        return f"Shards({', '.join(f'{list(part.shape)} on {part.device}' for part in self)})"


_WHOLE = (Shards, PackedSequence)


def even_sizes(rows: int, parts: int) -> list[int]:
    """13 rows in two parts are 7 and 6."""
    return [rows // parts + (part < rows % parts) for part in range(parts)]


def spans(sizes: Iterable[int]) -> list[slice]:
    edges = [0, *itertools.accumulate(sizes)]
    return list(itertools.starmap(slice, itertools.pairwise(edges)))


def count_rows(batch: Any, dim: int = 0) -> int | None:
    """The length that the batch's tensors agree on, if they do."""
    lengths = {
        int(leaf.batch_sizes[0]) if isinstance(leaf, PackedSequence) else _rows(leaf, dim)
        for leaf in tensors_in(batch, _WHOLE)
    } - {None}
    return lengths.pop() if len(lengths) == 1 else None


def _rows(leaf: Tensor | Shards, dim: int) -> int | None:
    if isinstance(leaf, Shards):
        return sum(part.shape[dim] for part in leaf)
    return leaf.shape[dim] if leaf.dim() else None


def shard_sizes(batch: Any, parts: int, dim: int = 0) -> list[int] | None:
    """The rows that each part gets, or None if nothing in the batch has rows."""
    leaves = tensors_in(batch, _WHOLE)
    if any(isinstance(leaf, PackedSequence) for leaf in leaves):
        raise DataError("a PackedSequence cannot be split by rows; pack it inside the model")
    counts = [rows for leaf in leaves if (rows := _rows(leaf, dim)) is not None]
    if len(set(counts)) > 1:
        raise DataError(
            f"the batch's tensors have {counts} rows, so it cannot be split among devices. "
            "Keep shared tensors in the model as buffers, or use one device."
        )
    given = [[part.shape[dim] for part in leaf] for leaf in leaves if isinstance(leaf, Shards)]
    for sizes in given:
        if len(sizes) != parts or sizes != given[0]:
            raise DataError(
                f"the batch holds Shards with {' and '.join(map(str, given))} rows, but there are "
                f"{parts} device(s); give the loader the same devices as the model"
            )
    return given[0] if given else even_sizes(counts[0], parts) if counts else None


def take_shard(
    batch: Any, sizes: Sequence[int], part: int, device: torch.device, dim: int = 0
) -> Any:
    """One part of the batch. Rows are cut where they lie, and only that part travels."""
    span = spans(sizes)[part]

    def take(leaf: Tensor | Shards) -> Tensor:
        cut = leaf[part] if isinstance(leaf, Shards) else _slice(leaf, span, dim)
        return to_device(cut, device)

    return map_tensors(take, batch, _WHOLE)


def take_whole(batch: Any, device: torch.device) -> Any:
    """The batch on one device. Its tensors need not agree on their rows."""

    def take(leaf: Any) -> Any:
        if isinstance(leaf, Tensor) and leaf.device == device:
            return leaf
        if isinstance(leaf, Shards):
            shard_sizes(leaf, 1)
            leaf = leaf[0]
        return to_device(leaf, device)

    return map_tensors(take, batch, _WHOLE)


def _slice(tensor: Tensor, span: slice, dim: int) -> Tensor:
    length = span.stop - span.start
    if tensor.dim() == 0 or length == tensor.shape[dim]:
        return tensor
    if tensor.layout == torch.strided:
        return tensor.narrow(dim, span.start, length)
    if tensor.layout == torch.sparse_csr and tensor.dim() == 2 and dim == 0:
        offsets, columns, values, width = Csr.of(tensor)
        offsets = offsets[span.start : span.stop + 1]
        entries = slice(*offsets[[0, -1]].tolist())
        cut = Csr(offsets - entries.start, columns[entries], values[entries], width)
        return cut.as_layout("csr")
    rows = torch.arange(span.start, span.stop, device=tensor.device)
    coo = tensor.to_sparse_coo().index_select(dim, rows).coalesce()
    return coo.to_sparse(layout=tensor.layout) if tensor.layout in _UNBLOCKED else coo


_UNBLOCKED = (torch.sparse_csr, torch.sparse_csc)
