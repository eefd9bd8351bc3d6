"""What a captured step depends on: its batch, and whatever Python read while it was captured."""

import argparse
import math
import pickle
import random
import types
from collections import deque
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainer.placement.layouts import Csr, PaddedCsr
from trainer.utils import tree

_PLAIN = bool, int, float, str, type(None)
_TORCHS_OWN = vars(nn.Module()).keys() - {"training"}
_SMALL_STATES = np.generic, np.random.Generator, np.random.RandomState, random.Random
Namespace = argparse.Namespace | types.SimpleNamespace
_MOST_ITEMS, _MOST_DEPTH = 64, 4  # Of a container whose items are watched.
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


def _glance(value: Any, depth: int = 0) -> Any:
    """Return something that is equal later on only if the value has not been changed."""
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, Tensor) and not (_is_sparse(value) or value.is_cpu):
        return value.data_ptr(), value.requires_grad
    if isinstance(value, _SMALL_STATES):
        return pickle.dumps(value)
    if isinstance(value, torch.Generator):
        return value.get_state().tolist()
    if isinstance(value, Tensor | np.ndarray) and math.prod(value.shape) <= _MOST_ITEMS:
        return _Same(value) if _is_sparse(value) else value.tolist()
    size = len(value) if isinstance(value, list | tuple | dict | set | deque) else 0
    if size <= _MOST_ITEMS and depth < _MOST_DEPTH:
        children = vars(value) if isinstance(value, Namespace) else tree.children_of(value)
        if children is not None:
            return {key: _glance(child, depth + 1) for key, child in children.items()}
    return _Same(value), size


class _Same:
    """Equals another only for the very same object. It keeps that, or its `id` could be reused."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value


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
