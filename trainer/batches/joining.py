"""Joining the outputs of several shards, or of several batches, into one."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from trainer import tree
from trainer.batches.shards import count_rows
from trainer.errors import DataError


def concatenate(
    outputs: Sequence[Any], device: torch.device, dim: int = 0, rows: Sequence[Any] = ()
) -> Any:
    """Join like-shaped nests of tensors along `dim`. Scalars become a vector, as in torch.

    With the `rows` of each output, lists that have an item for each row are joined too.
    """

    def join(parts: Sequence[Any]) -> Any:
        first = parts[0]
        if all(isinstance(part, Tensor) for part in parts):
            return _join_tensors([part.to(device) for part in parts], dim)
        if any(type(part) is not type(first) for part in parts):
            raise _differing(parts)
        if len(parts) > 1 and rows and _have_an_item_for_each_row(parts, rows):
            return type(first)(join([item]) for item in itertools.chain(*parts))
        if tree.children_of(first) is not None:
            return join_containers(parts)
        if all(_is_same(part, first) for part in parts):
            return first
        if _holds_tensors(first):  # Such as a key-value cache. torch rebuilds it like this.
            return type(first)(map(join, zip(*parts, strict=True)))
        raise _differing(parts)

    def join_containers(parts: Sequence[Any]) -> Any:
        children: list[Any] = [tree.children_of(part) for part in parts]
        if any(each.keys() != children[0].keys() for each in children):
            raise _differing(parts)
        joined = {key: join([each[key] for each in children]) for key in children[0]}
        return tree.rebuild(parts[0], joined)

    return join(outputs)


def _have_an_item_for_each_row(parts: Sequence[Any], rows: Sequence[Any]) -> bool:
    if type(parts[0]) not in (list, tuple) or list(map(len, parts)) != list(rows):
        return False
    # Two rows in each part, and `(x, y)`: the length is a coincidence.
    are_fields = all(count_rows(part) == len(part) for part in parts)
    return len(set(rows)) > 1 or not (are_fields or _all_as_long(parts))


def _all_as_long(parts: Sequence[Any]) -> bool:
    """Whether each part holds only lists with an item for each row, or None."""
    return all(
        item is None or (type(item) in (list, tuple) and len(item) == len(part))
        for part in parts
        for item in part
    )


def _holds_tensors(node: Any) -> bool:
    if not isinstance(node, Iterable) or isinstance(node, str | bytes | range):
        return False
    is_used_up_by_looking = iter(node) is node
    if is_used_up_by_looking or hasattr(node, "shape"):
        return False
    return any(isinstance(leaf, Tensor) for leaf in tree.leaves(list(node)))


def _is_same(one: Any, other: Any) -> bool:
    return one is other or (not _holds_tensors(one) and (one == other) is True)


def _differing(parts: Sequence[Any]) -> DataError:
    return DataError(
        f"the shards' outputs differ in more than their tensors, as in {parts[0]!r:.200} and "
        f"{parts[-1]!r:.200}; return as tensors whatever depends on the rows"
    )


def _join_tensors(parts: list[Tensor], dim: int) -> Tensor:
    if len(parts) == 1:
        return parts[0]
    layout = parts[0].layout
    if layout not in (torch.strided, torch.sparse_coo):
        return torch.cat([part.to_sparse_coo() for part in parts], dim).to_sparse(layout=layout)
    return torch.cat(parts, dim) if parts[0].dim() else torch.stack(parts)
