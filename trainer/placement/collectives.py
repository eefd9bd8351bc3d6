"""The trainer's own collectives. On one machine, the host's tensors go over `Links`."""

import atexit
import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from trainer.placement.links import Links

_MOST_SUMMED_BYTES = 1 << 20  # Each rank adds up all the others' tensors. Beyond this, a ring wins.
_links: list[Links] = []  # Those of the present job, if it has any.


def link_ranks(hosts: Any, timeout: float | None) -> None:
    """Connect the job's ranks if they are on one machine. All of them have to call this."""
    if not (_links and _links[0].world is dist.group.WORLD):
        _unlink()
        _links.extend(filter(None, [Links.connect(hosts)]))
    for links in _links:
        links.timeout = timeout or dist.constants.default_pg_timeout.total_seconds()


@atexit.register
def _unlink() -> None:
    while _links:
        _links.pop().close()


def _links_for(tensor: Tensor) -> Links | None:
    # While rank 0 runs a callback alone, another group stands in, and refuses every collective.
    is_linked = _links and tensor.is_cpu and _links[0].world is dist.group.WORLD
    return _links[0] if is_linked else None


def _bytes_of(tensor: Tensor) -> memoryview:
    if not tensor.numel():
        return memoryview(bytearray())
    flat = tensor.detach().as_strided([tensor.numel()], [1])  # It is contiguous.
    return flat.view(torch.uint8).numpy().data


def all_gather(tensor: Tensor, group: Any = None) -> list[Tensor]:
    tensor = tensor.resolve_conj().contiguous()
    parts = [torch.empty_like(tensor) for _ in range(dist.get_world_size())]
    if links := _links_for(tensor):
        links.exchange([_bytes_of(tensor)] * len(parts), list(map(_bytes_of, parts)))
        parts[dist.get_rank()].copy_(tensor)
    else:
        dist.all_gather(parts, tensor, group)
    return parts


def all_reduce_sum(tensor: Tensor, group: Any = None) -> None:
    """Sum the tensor over the ranks, in place."""
    if _links_for(tensor) and tensor.nbytes <= _MOST_SUMMED_BYTES:
        tensor.copy_(functools.reduce(torch.Tensor.add_, all_gather(tensor)))
    else:
        dist.all_reduce(tensor, group=group)


def all_reduce_maxima(numbers: Sequence[int], group: Any) -> list[int]:
    box = torch.tensor(numbers, device="cpu")
    if _links_for(box):
        return list(map(max, zip(*map(Tensor.tolist, all_gather(box)), strict=True)))
    dist.all_reduce(box, dist.ReduceOp.MAX, group)
    return box.tolist()


def start_all_to_all(arrived: Tensor, sent: Tensor, received: list[int], counts: list[int]) -> Any:
    """Start `all_to_all_single` on contiguous tensors. Returns what to wait for, if anything."""
    if (links := _links_for(sent)) is None:
        return dist.all_to_all_single(arrived, sent, received, counts, async_op=True)
    outgoing, incoming, rank = sent.split(counts), arrived.split(received), dist.get_rank()
    links.exchange(list(map(_bytes_of, outgoing)), list(map(_bytes_of, incoming)))
    incoming[rank].copy_(outgoing[rank])
    return None
