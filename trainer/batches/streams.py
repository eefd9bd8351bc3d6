"""Whether the workers of a loader would each yield the whole of an `IterableDataset`."""

import inspect
from types import CodeType
from typing import Any

from torch.utils.data import ChainDataset, IterableDataset


def shares_rows_among_workers(dataset: Any) -> bool:
    """It cannot without asking which worker it is in, so its methods are searched for that."""
    if isinstance(dataset, ChainDataset):
        return all(map(shares_rows_among_workers, dataset.datasets))
    wrapped = [
        d for d in getattr(dataset, "__dict__", {}).values() if isinstance(d, IterableDataset)
    ]
    methods = [method for _, method in inspect.getmembers_static(type(dataset), inspect.isfunction)]
    return any(map(_asks, methods)) or any(map(shares_rows_among_workers, wrapped))


def _asks(method: Any) -> bool:
    """Itself, or through a function that it calls by name."""
    names = _names(method.__code__)
    helpers = filter(inspect.isfunction, map(method.__globals__.get, names))
    return "get_worker_info" in names.union(*(_names(each.__code__) for each in helpers))


def _names(code: CodeType) -> set[str]:
    inner = [_names(each) for each in code.co_consts if isinstance(each, CodeType)]
    return set(code.co_names).union(*inner)
