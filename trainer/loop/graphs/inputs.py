"""What a captured step depends on: its batch, and whatever Python read while it was captured."""

import math
from collections.abc import Sized
from typing import Any

import torch
from torch import Tensor, nn

from trainer.placement.layouts import Csr, PaddedCsr
from trainer.utils import tree

_PLAIN = bool, int, float, str, type(None)
_TORCHS_OWN = vars(nn.Module()).keys() - {"training"}
PROGRESS = "trainer_step", "trainer_epoch"
_ROOM = 1.125  # The capacity for entries, over the most that a batch has had so far.


def _is_sparse(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.layout != torch.strided


def sparse_in(batch: Any) -> list[Tensor]:
    return list(filter(_is_sparse, tree.leaves(batch)))


def describe_batch(batch: Any) -> list[Any]:
    """List what a batch must share with the captured one: all but its tensors' contents."""
    described: list[Any] = []

    def describe(leaf: Any, path: tree.Path) -> None:
        if isinstance(leaf, Tensor):
            strides = None if _is_sparse(leaf) else leaf.stride()
            described.append((path, leaf.shape, strides, leaf.dtype, leaf.layout, leaf.device))
        else:  # An object may hold tensors where they cannot be seen, so it equals no other.
            described.append((path, leaf if isinstance(leaf, _PLAIN) else object()))

    tree.map_leaves(describe, batch)
    return described


def describe_module(module: nn.Module) -> list[Any]:
    """List each part's attributes, and the addresses of its tensors.

    A step that counts, collects or remembers something in Python changes these, and so is never
    captured. Nor is an old graph replayed after a callback has changed them.
    """
    described: list[Any] = []
    for part in module.modules():
        attributes = vars(part)
        names = attributes.keys() - _TORCHS_OWN
        described.append({name: _glance(attributes[name]) for name in names.difference(PROGRESS)})
        described += map(_glance, dict.values(part._parameters))
        described += map(_glance, dict.values(part._buffers))
    return described


def _glance(value: Any) -> Any:
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, Tensor):
        if value.is_cpu and value.numel() == 1:  # A kernel takes it as a number.
            return value.item()
        return id(value) if _is_sparse(value) else (value.data_ptr(), value.requires_grad)
    if isinstance(value, dict | list | tuple) and len(value) <= 64:
        items = value.values() if isinstance(value, dict) else value
        return [each if isinstance(each, _PLAIN) else id(each) for each in items]
    return id(value), len(value) if isinstance(value, Sized) else 0


class StaticBatch:
    """A batch at fixed addresses, into which each new one is copied."""

    def __init__(self, example: Any, most_entries: int) -> None:
        self.capacity = math.ceil(most_entries * _ROOM) + 64
        self.entries = self.capacity  # Of the sparse matrix that it holds now. The rest is padding.
        self.batch = tree.map_leaves(lambda leaf, _: self._room_for(leaf), example)
        self._leaves = list(tree.leaves(self.batch))
        self.fill(example)

    def _room_for(self, leaf: Any) -> Any:
        if not _is_sparse(leaf):
            return torch.empty_like(leaf) if isinstance(leaf, Tensor) else leaf
        offsets = torch.zeros(len(leaf) + 1, dtype=torch.int32, device=leaf.device)
        values = torch.zeros(self.capacity, dtype=leaf.dtype, device=leaf.device)
        return PaddedCsr(Csr(offsets, offsets.new_empty(self.capacity), values, leaf.shape[1]))

    def fill(self, batch: Any) -> None:
        for own, given in zip(self._leaves, tree.leaves(batch), strict=True):
            if isinstance(own, PaddedCsr):
                self._fill_matrix(own.parts, Csr.of(given))
            elif isinstance(own, Tensor):
                own.copy_(given)

    def _fill_matrix(self, own: Csr, given: Csr) -> None:
        count = given.columns.numel()
        torch._foreach_copy_([own.offsets, own.columns[:count]], [given.offsets, given.columns])
        own.values[:count].copy_(given.values)
        if count < self.entries:
            own.columns[count : self.entries].fill_(own.width)
        self.entries = count

    def without_padding(self, matrix: Csr) -> Csr:
        """Cut the padding from this batch's matrix, or from one that a layer has made of it."""
        if matrix.columns.numel() != self.capacity:
            return matrix
        used = slice(self.entries)
        return Csr(matrix.offsets, matrix.columns[used], matrix.values[used], matrix.width)
