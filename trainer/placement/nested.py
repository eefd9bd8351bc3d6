"""Tensors inside any nesting of sequences, mappings and dataclasses."""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence


def map_tensors(function: Callable[[Any], Any], tree: Any, whole: tuple[type, ...] = ()) -> Any:
    """A copy of `tree` with `function` applied to each tensor, and to each instance of `whole`.

    lightning-utilities' `apply_to_collection` will not do: it deep-copies the tensors of a
    dataclass and cannot rebuild a frozen one.
    """
    if isinstance(tree, (Tensor, *whole)):
        return function(tree)
    if type(tree) in (tuple, list):
        return type(tree)([map_tensors(function, item, whole) for item in tree])
    if isinstance(tree, Mapping):
        items = {key: map_tensors(function, value, whole) for key, value in tree.items()}
        # A copy keeps extra attributes, but of other mappings it would share the store.
        if not isinstance(tree, dict | UserDict):
            return type(tree)(items)  # type: ignore[call-arg]
        result = copy.copy(tree)
        for key, value in items.items():
            result[key] = value
        return result
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        record = copy.copy(tree)
        for field in dataclasses.fields(tree):
            value = map_tensors(function, getattr(tree, field.name), whole)
            object.__setattr__(record, field.name, value)
        return record
    if isinstance(tree, Sequence) and not isinstance(tree, str | bytes | range):
        parts = [map_tensors(function, item, whole) for item in tree]
        return type(tree)(*parts) if hasattr(tree, "_fields") else type(tree)(parts)  # type: ignore[call-arg]
    return tree


def tensors_in(tree: Any, whole: tuple[type, ...] = ()) -> list[Any]:
    found: list[Any] = []

    def note(leaf: Any) -> Any:
        found.append(leaf)
        return leaf

    map_tensors(note, tree, whole)
    return found


def to_device(tree: Any, device: torch.device) -> Any:
    # A copy towards the host must block, or it could be read before it lands.
    non_blocking = device.type == "cuda"
    # A packed sequence moves whole, because its batch sizes have to stay on the CPU.
    return map_tensors(lambda t: t.to(device, non_blocking=non_blocking), tree, (PackedSequence,))
