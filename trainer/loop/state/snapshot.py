"""Named parts as a checkpoint's content, and back. It does not know what the parts are."""

from collections.abc import Mapping
from typing import Any, Generic, Protocol, TypeVar

# Where format 1 has the parts that it began with. Later ones go under `_LATER`, so that they
# cannot meet a key of the user's `extra`.
_AT_TOP_LEVEL = ("model", "task", "progress", "loader", "random", "fingerprints", "scaler")
_SPREAD = {"optimization": ("step", "optimizer", "scheduler", "initial_options")}
_LATER = "__parts__"
OWN_KEYS = (*_AT_TOP_LEVEL, *_SPREAD["optimization"], "metrics", _LATER)


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


Part = TypeVar("Part", bound=Stateful)


class Snapshot(Generic[Part]):
    """Parts are loaded in the order given. One that a checkpoint lacks starts fresh."""

    def __init__(self, **parts: Part) -> None:
        self.parts = parts

    def capture(self) -> dict[str, Any]:
        """Every rank has to call this, as a part may gather its state from all."""
        content: dict[str, Any] = {}
        for name, part in self.parts.items():
            state = part.state_dict()
            if name in _AT_TOP_LEVEL:
                content[name] = state
            elif name in _SPREAD:
                content |= state
            else:
                content.setdefault(_LATER, {})[name] = state
        return content

    def restore(self, content: Mapping[str, Any]) -> None:
        states = states_in(content)
        for name, part in self.parts.items():
            if name in states:
                part.load_state_dict(states[name])


def states_in(content: Mapping[str, Any]) -> dict[str, Any]:
    """By the name of their part."""
    states = {name: content[name] for name in _AT_TOP_LEVEL if name in content}
    for name, keys in _SPREAD.items():
        if all(key in content for key in keys):
            states[name] = {key: content[key] for key in keys}
    return states | content.get(_LATER, {})
