"""The modules whose `weight` is a table, and their replicas, which leave it where it is."""

import copy
import functools
from collections.abc import Callable, Iterator, Mapping
from types import MappingProxyType
from typing import Any, Self

import torch
from torch import Tensor, nn

from trainer.placement.layouts import Csr
from trainer.tables.remote import RemoteTable
from trainer.tables.table import ComputedTable, EmbeddingTable, Table
from trainer.tables.traced import TracedTable
from trainer.utils.uncompiled import uncompiled


class TableLayer(nn.Module):
    """The base of a layer that reads `weight` by rows. The trainer treats all of them alike."""

    weight: nn.Parameter
    poolings: Mapping[str, Callable[[Table, Csr], Tensor]] = MappingProxyType({})  # If sharded.
    redraw: Callable[[Any], Any] | None = None  # What the model does after `reset_parameters`.
    _own_table: Table | None = None
    _table_elsewhere: Table | None = None  # In a replica, or under `shard=`.

    @property
    def table(self) -> Table:
        """The layer's rows, wherever they are. It is the same object while `weight` is."""
        if self._table_elsewhere is not None:
            return self._table_elsewhere
        weight = self.weight
        if torch.compiler.is_exporting():
            return TracedTable(weight)
        if self._own_table is not None and self._own_table.weight is weight:
            return self._own_table
        if isinstance(weight, nn.Parameter):
            table = vars(self)["_own_table"] = Table(weight)
            return table
        is_stored = weight.is_leaf or self._has_copied_weight()
        return Table(weight) if is_stored else ComputedTable(weight)

    @uncompiled  # The compiler cannot trace sparse tensors.
    def _multiply(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return self.table.multiply(Csr.of(x), bias)

    def _has_copied_weight(self) -> bool:
        own = vars(self).get("_former_parameters", self._parameters)  # In torch's own replicas.
        return "_is_replica" in vars(self) and "weight" in own

    # The table must neither keep a replaced weight in memory, nor go into a copy of the layer.

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        super().register_parameter(name, param)
        self._release_replaced_weight()

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        super()._apply(*args, **kwargs)
        self._release_replaced_weight()
        return self

    def _release_replaced_weight(self) -> None:
        if self._own_table and self._own_table.weight is not self._parameters.get("weight"):
            self._own_table = None

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in super().__getstate__().items() if key != "_own_table"}


def reads_by_rows(module: nn.Module) -> bool:
    """Whether a replica of this layer can do with just the rows that its shard uses."""
    if module._parameters.get("weight") is None:
        return False
    if type(module) in (nn.Embedding, nn.EmbeddingBag):
        return bool(module.sparse) and module.max_norm is None and module.padding_idx is None
    return isinstance(module, TableLayer)


def is_table_layer(module: nn.Module) -> bool:
    if isinstance(module, nn.Embedding | nn.EmbeddingBag):
        return module.sparse or sharded_table_of(module) is not None
    return isinstance(module, TableLayer)


def sharded_table_of(layer: nn.Module) -> Any:
    """The layer's `ShardedTable`, or None. torch's embeddings can have one too."""
    table = vars(layer).get("_table_elsewhere")
    return table if table is not None and table.is_sharded else None


def tables_in(module: nn.Module) -> dict[Tensor, Table]:
    """Find the module's tables, by their parameters. Layers that are tied count once."""
    tables: dict[Tensor, Table] = {}
    for layer in filter(is_table_layer, module.modules()):
        weight = layer._parameters.get("weight")  # A parametrization would compute `layer.weight`.
        if table := sharded_table_of(layer):
            tables.setdefault(table.weight, table)
        elif weight is not None:
            table = layer.table if isinstance(layer, TableLayer) else EmbeddingTable(weight)
            tables.setdefault(weight, table)
    return tables


def leave_table_behind(original: nn.Module, replica: Any, table: RemoteTable) -> None:
    """Make `replica` fetch from the original's device only the rows that it uses."""
    replica._parameters = _WeightOnDemand(replica._parameters)
    replica._parameters.fetch = table.fetch_whole
    if isinstance(original, TableLayer):
        replica._table_elsewhere = table
    else:
        replica.forward = functools.partial(_embed, original, table)


class _WeightOnDemand(dict[str, Any]):
    """A table's parameters in a replica. Code that asks for the whole weight still gets it."""

    fetch: Callable[[], Tensor]

    def __getitem__(self, name: str) -> Any:
        if name == "weight" and super().__getitem__(name) is None:
            self[name] = self.fetch()
        return super().__getitem__(name)

    def items(self) -> Iterator[tuple[str, Any]]:  # type: ignore[override]
        return ((name, self[name]) for name in self)

    def values(self) -> Iterator[Any]:  # type: ignore[override]
        return (self[name] for name in self)


def _embed(embedding: Any, table: Table, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Run torch's own layer over just the rows in use."""
    rows, positions = input.unique(return_inverse=True)
    narrow = copy.copy(embedding)
    narrow._parameters = {"weight": table.take_rows(rows.long())}
    narrow.sparse = False
    return narrow.forward(positions.to(input.dtype), *args, **kwargs)
