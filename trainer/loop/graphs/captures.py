"""The two CUDA graphs of a step: its forward and backward passes, and its update.

They are apart so that anything may come between them, such as clipping, or take the second's place,
such as any of torch's optimizers.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from trainer.backends import Product, backend_for
from trainer.loop.graphs.inputs import StaticBatch
from trainer.loop.meter import Loss, LossMeter
from trainer.optim.lazy import LazyOptimizer, Update
from trainer.tables import Table

Gradients = Mapping[Tensor, Tensor | Product]


@contextlib.contextmanager
def _capturing(graph: Any, stream: Any, pool: Any = None) -> Iterator[None]:
    # Other threads may go on using the GPU, as a DataLoader's does to pin memory.
    with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
        yield


class CapturedPasses:
    """Replays the passes over a `StaticBatch`, and leaves their gradients as they would."""

    def __init__(
        self,
        passes: Callable[[], Loss],
        batch: StaticBatch,
        meter: LossMeter,
        parameters: Sequence[Tensor],
        tables: Sequence[Table],
    ) -> None:
        """Capture `passes`, which report to the empty `meter`. Nothing is computed yet."""
        self.batch, self.graph = batch, torch.cuda.CUDAGraph()
        self.stream = torch.cuda.Stream(meter.strategy.device)
        with _capturing(self.graph, self.stream):
            self._loss = passes()
        self._noted = meter.noted()
        self._grads = {parameter: parameter.grad for parameter in parameters}
        self.pending = {table: list(table.pending) for table in tables}

    def replay(self, batch: Any, meter: LossMeter) -> Loss:
        self.batch.fill(batch)
        self.graph.replay()
        for parameter, grad in self._grads.items():
            parameter.grad = grad
        cut = self.batch.without_padding
        for table, products in self.pending.items():
            table.pending = [Product(cut(matrix), upstream) for matrix, upstream in products]

        copies: dict[int, Tensor] = {}

        def kept(value: Any) -> Any:  # The next replay overwrites the graph's own.
            if isinstance(value, Tensor) and id(value) not in copies:
                copies[id(value)] = value.detach().clone()
            return copies.get(id(value), value)

        for name, value in self._noted:
            meter.note(name, kept(value))
        return Loss(*map(kept, self._loss))


class CapturedUpdate:
    """Replays an update of the captured passes' gradients, with the rules of the present step."""

    def __init__(
        self,
        updates: Sequence[Update],
        optimizer: LazyOptimizer,
        fused: Mapping[Tensor, Table],
        passes: CapturedPasses,
    ) -> None:
        self.graph, self.signature = torch.cuda.CUDAGraph(), signature_of(updates)
        self._numbers: list[tuple[float, ...]] = []
        shape = len(updates), len(updates[0].rule.numbers())
        self._on_device = torch.empty(shape, dtype=torch.float32, device=passes.stream.device)
        stored = [
            Update(dataclasses.replace(rule, on_device=numbers), members)
            for (rule, members), numbers in zip(updates, self._on_device, strict=True)
        ]
        for table in fused.values():
            table.pending = list(passes.pending[table])
        with torch.no_grad(), _capturing(self.graph, passes.stream, passes.graph.pool()):
            optimizer.apply(stored, optimizer.take_gradients(fused), fused)

    def replay(self, updates: Sequence[Update]) -> None:
        numbers = [rule.numbers() for rule, _ in updates]
        if numbers != self._numbers:
            on_host = torch.tensor(numbers, dtype=torch.float32, device="cpu").pin_memory()
            self._on_device.copy_(on_host, non_blocking=True)
            self._numbers = numbers
        self.graph.replay()
        weights = [member[0] for _, members in updates for member in members]
        torch.autograd.graph.increment_version(weights)


def signature_of(updates: Sequence[Update]) -> list[Any]:
    """List what a captured update cannot follow: the kinds of rule, and the tensors' addresses."""
    return [
        (type(rule), [tensor.data_ptr() for member in members for tensor in member])
        for rule, members in updates
    ]


def can_capture(updates: Sequence[Update], gradients: Gradients) -> bool:
    """Return whether kernels do it all. torch's operators would keep the rate of one step."""
    for rule, members in updates:
        for weight, *state in members:
            gradient = gradients[weight]
            tensor = gradient.upstream if isinstance(gradient, Product) else gradient
            if tensor.is_sparse or not backend_for(weight, *state, tensor, rule=rule).is_capturable:
                return False
    return bool(updates)
