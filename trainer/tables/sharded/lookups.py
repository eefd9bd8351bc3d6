"""Lookups in which all ranks take part, be it only to answer the others.

A lookup is a round. The ranks first tell one another, on the host, what each wants. A rank that
wants another table, or has finished its batch, answers without asking. So ranks may have no rows,
skip a table, or use tables in different orders. Gradients go back only after the backward pass,
which therefore holds no collective of ours.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from trainer.errors import ConfigError
from trainer.placement.collectives import all_gather, all_reduce_maxima, start_all_to_all
from trainer.placement.devices import CPU

# In a round each rank names a service's number, or else the point at which it waits.
_FIRST_POINT = 2**31
END = 0  # The point after the forward pass.


class Request(NamedTuple):
    counts: list[int]  # The entries that go to each rank.
    rows: int  # Of the batch.
    tensors: tuple[Tensor, ...]  # What its service sends.


class Route(NamedTuple):
    """How many rows of a tensor go to each rank, and how many come from each."""

    sent: list[int]
    received: list[int]

    def reversed(self) -> "Route":
        return Route(self.received, self.sent)

    def send(self, tensor: Tensor) -> Tensor:
        return send_together((self, tensor))[0]


def send_together(*parcels: tuple[Route, Tensor]) -> list[Tensor]:
    """Exchange several tensors among the ranks. All are under way before any is waited for."""
    arrived, works = [], []
    for route, tensor in parcels:
        arrived.append(tensor.new_empty(sum(route.received), *tensor.shape[1:]))
        sent = tensor.detach().contiguous()
        works.append(start_all_to_all(arrived[-1], sent, route.received, route.sent))
    for work in filter(None, works):
        work.wait()
    return arrived


class Service(Protocol):
    """One way of reading one table."""

    @property
    def share(self) -> Tensor: ...

    def answer(
        self, asked: tuple[Tensor, ...], entries: Route, rows: Route
    ) -> tuple[Tensor, Route]:
        """Send `asked`, which may be empty. Returns the answers to all ranks, and their route."""
        ...


class _Lookup(NamedTuple):
    answered: Tensor  # Computed from the share, under autograd.
    arrived: Tensor  # A leaf, from which the model goes on.
    route: Route


class Lookups:
    def __init__(self, hosts: Callable[[], Any]) -> None:
        """`hosts` gives the group for tensors on the host, which changes while a callback runs."""
        self.rank, self.ranks = dist.get_rank(), dist.get_world_size()
        self.services: list[Service] = []  # The same on every rank.
        self._hosts = hosts
        self._made: list[_Lookup] = []
        self._is_serving = self._is_in_backward = False

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        """Surrounds a batch's forward pass. At its end, answer until all ranks have ended."""
        self._made, self._is_serving = [], True
        try:
            yield
            self.meet(END)
        finally:
            self._is_serving = False

    def meet(self, point: int) -> None:
        """In a forward pass, answer the other ranks until all have come to this point."""
        while self._is_serving and self._round(_FIRST_POINT + point, None) is not None:
            pass

    def ask(self, service: Service, request: Request) -> Tensor:
        """Send a request to the owners of its rows, and return their answers in order."""
        if self._is_in_backward:
            raise ConfigError(
                "a sharded table was read during the backward pass, as by activation "
                "checkpointing. Call the table outside the checkpointed function."
            )
        number = self.services.index(service)
        while True:
            served = self._round(number, request)
            if served is not None and served[0] == number:
                return served[1]

    def _round(self, wanted: int, request: Request | None) -> tuple[int, Tensor] | None:
        """Serve the lowest-numbered service that any rank wants. None if all are waiting."""
        nothing = Request([0] * self.ranks, 0, ())
        request = request or nothing
        header = [wanted, torch.is_grad_enabled(), request.rows, *request.counts]
        headers = torch.stack(all_gather(torch.tensor(header, device=CPU), self._hosts())).tolist()
        number = min(each[0] for each in headers)
        if number >= _FIRST_POINT:
            if any(each[0] != number for each in headers):
                raise ConfigError(
                    "the ranks call different blocks of the model, as with experts or dropped "
                    "layers, which FSDP2 cannot follow. Use shard=tables, or call every block."
                )
            return None

        own = request if wanted == number else nothing
        asking = [each if each[0] == number else [0] * len(each) for each in headers]
        entries = Route(own.counts, [each[3 + self.rank] for each in asking])
        rows = Route([own.rows] * self.ranks, [each[2] for each in asking])
        service = self.services[number]
        trains = service.share.requires_grad and any(each[1] for each in asking)
        # A rank that only answers is outside the model's autocast, and all must send one dtype.
        with (
            torch.set_grad_enabled(trains),
            torch.autocast(service.share.device.type, enabled=False),
        ):
            answered, route = service.answer(own.tensors, entries, rows)
        arrived = route.send(answered)
        if trains:
            arrived.requires_grad_().register_hook(self._require_own_backward)
            if self._is_serving:
                self._made.append(_Lookup(answered, arrived, route))
        return number, arrived

    def _require_own_backward(self, gradient: Tensor) -> None:
        if not self._is_in_backward:
            raise ConfigError(
                "only the trainer's own backward pass can reach a sharded table. In a task, use "
                "torch.autograd.grad for just the tensors that you need, and not backward."
            )

    @contextlib.contextmanager
    def sending_gradients(self) -> Iterator[None]:
        """Surrounds a batch's backward pass. After it each share gets the mean over ranks."""
        shares = {service.share: service.share.grad for service in self.services}
        for share in shares:
            share.grad = None
        self._is_in_backward = True
        try:
            yield
        finally:
            self._is_in_backward = False
        for share, earlier in shares.items():
            if share.grad is not None:
                raise ConfigError(
                    "the loss reads a sharded table's weight_share, as a penalty on all of "
                    "model.parameters() does, but that is only this rank's rows. Leave it out, "
                    "and use the optimizer's weight_decay."
                )
            share.grad = earlier
        made, self._made = self._made, []
        if made:
            self._send_back(made)

    def _send_back(self, made: Sequence[_Lookup]) -> None:
        is_used = [int(each.arrived.grad is not None) for each in made]
        is_used = all_reduce_maxima(is_used, self._hosts())
        for (answered, arrived, route), used in zip(made, is_used, strict=True):
            if used:
                own = torch.zeros_like(arrived) if arrived.grad is None else arrived.grad
                answered.backward(route.reversed().send(own).div_(self.ranks))
