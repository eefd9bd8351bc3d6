"""The parts of a snapshot that are not objects of the loop already."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from trainer.checkpoint.shares import SavedTensor, read_rows
from trainer.errors import CheckpointError
from trainer.parallel.strategies import Strategy
from trainer.placement import randomness
from trainer.shares import BLOCKS, Share, Split, is_distributed, local
from trainer.tables.sharded import state_with_shares

_DIFFERENCES_SHOWN = 3


class Weights:
    """A module's state, refused with the first few differences before anything is changed."""

    def __init__(self, module: nn.Module, what: str = "model") -> None:
        self.module, self.what = module, what

    def state_dict(self) -> dict[str, Any]:
        """A tensor that is divided among the ranks is a `Share` in it."""
        state = state_with_shares(self.module)
        for name, value in state.items():
            if is_distributed(value):
                mesh = value.device_mesh
                split = Split(BLOCKS, len(value), mesh.get_local_rank(), mesh.size())
                state[name] = Share(local(value), split)
        return state

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self.require_fit(saved)
        shares = {name: each for name, each in self.state_dict().items() if type(each) is Share}
        rest: Any = copy.copy(saved)  # It keeps the `_metadata`.
        for name, value in saved.items():
            if name in shares:
                read_rows(rest.pop(name), shares[name].values, shares[name].split.rows)
            elif isinstance(value, SavedTensor):
                rest[name] = value.read()
        if shares:
            self.module.load_state_dict(rest, strict=False)
        else:
            self.module.load_state_dict(rest)

    def require_fit(self, saved: Mapping[str, Any]) -> None:
        old = {name: _shape(value) for name, value in saved.items()}
        new = {
            name: old.get(name, "lazy") if is_lazy(value) else _shape(value)  # It fits any shape.
            for name, value in self.state_dict().items()
        }
        differences = [
            f"{name} was {old.get(name, 'absent')} and is now {new.get(name, 'absent')}"
            for name in old | new
            if old.get(name) != new.get(name)
        ]
        if differences:
            shown = "; ".join(differences[:_DIFFERENCES_SHOWN])
            if len(differences) > _DIFFERENCES_SHOWN:
                shown += f", and {len(differences) - _DIFFERENCES_SHOWN} more"
            raise CheckpointError(
                f"the {self.what} does not fit the checkpoint: {shown}. "
                f"Build the {self.what} as it was saved."
            )


def weights_of(model: nn.Module, task: nn.Module) -> dict[str, Weights]:
    return {"model": Weights(model), "task": Weights(task, "task")}


def _shape(value: Any) -> list[int]:
    return list(getattr(value, "shape", ()))


class RandomState:
    """The generators of every rank."""

    def __init__(self, strategy: Strategy) -> None:
        self.strategy = strategy

    def state_dict(self) -> list[dict[str, Any]]:
        return self.strategy.all_gather_object(randomness.capture(self.strategy.devices))

    def load_state_dict(self, states: list[dict[str, Any]]) -> None:
        if self.strategy.rank < len(states):
            randomness.restore(states[self.strategy.rank], self.strategy.devices)


class OtherRanksBuffers:
    """Those that differ from rank 0's, which are with the weights. Training may depend on them."""

    def __init__(self, strategy: Strategy) -> None:
        self.strategy = strategy

    def state_dict(self) -> dict[int, dict[str, Tensor]]:
        first, *others = self.strategy.all_gather_object(self._own())
        return {
            rank: {name: each for name, each in buffers.items() if _differs(each, first.get(name))}
            for rank, buffers in enumerate(others, start=1)
        }

    def load_state_dict(self, state: Mapping[int, Mapping[str, Tensor]]) -> None:
        own = self._own()
        for name, saved in state.get(self.strategy.rank, {}).items():
            if name in own and own[name].shape == saved.shape:
                own[name].detach().copy_(saved)

    def _own(self) -> dict[str, Tensor]:
        buffers = self.strategy.module.named_buffers()
        return {name: each for name, each in buffers if each.layout == torch.strided}


def _differs(buffer: Tensor, other: Tensor | None) -> bool:
    return other is None or not torch.equal(buffer, other)
