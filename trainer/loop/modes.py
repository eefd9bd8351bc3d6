"""Showing a callback the model in eval mode, without losing the modes that it chooses."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook

from trainer.parallel.module import ModelWithTask


@contextlib.contextmanager
def shown_in_eval_mode(module: ModelWithTask) -> Iterator[None]:
    """Afterwards each part has its mode back, unless it was given another and was not run.

    To draw samples, callbacks set a part's mode, run it, and set the mode that they found.
    """
    modes = {part: part.training for part in module.modules()}
    module.eval()
    ran: set[nn.Module] = set()
    try:
        with _overheard() as calls, register_module_forward_pre_hook(lambda part, _: ran.add(part)):
            yield
    finally:
        for part, mode in modes.items():
            part.training = mode
    for part, mode in calls:
        is_whole = part in (module, module.model, module.task)
        if part in modes and not is_whole and ran.isdisjoint(part.modules()):
            part.train(mode)


@contextlib.contextmanager
def _overheard() -> Iterator[list[tuple[nn.Module, bool]]]:
    """The calls of `train` and `eval`, since `eval()` in eval mode leaves nothing to be seen."""
    original, calls, depth = nn.Module.train, [], 0

    def train(part: Any, mode: bool = True) -> Any:
        nonlocal depth
        if not depth:  # The others are its own calls for its children.
            calls.append((part, mode))
        depth += 1
        try:
            return original(part, mode)
        finally:
            depth -= 1

    nn.Module.train = train  # type: ignore[assignment, method-assign]
    try:
        yield calls
    finally:
        nn.Module.train = original  # type: ignore[method-assign]
