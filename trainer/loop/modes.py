"""Showing callbacks the model in eval mode, without losing the modes that they choose."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn

from trainer.parallel.module import ModelWithTask


@contextlib.contextmanager
def shown_in_eval_mode(module: ModelWithTask) -> Iterator[None]:
    """Afterwards each part has its mode back, unless `train` or `eval` was called on that part.

    A call on the whole model does not last, since it is how a callback draws samples.
    """
    modes = {part: part.training for part in module.modules()}
    wholes = module, module.model, module.task
    module.eval()
    original, callers = nn.Module.train, list[nn.Module]()

    # `eval()` on a part changes nothing that could be seen afterwards, so it has to be overheard.
    def train(part: Any, mode: bool = True) -> Any:
        callers.append(part)
        try:
            if part in modes and callers[0] not in wholes:
                modes[part] = mode
            return original(part, mode)
        finally:
            callers.pop()

    nn.Module.train = train  # type: ignore[assignment, method-assign]
    try:
        yield
    finally:
        nn.Module.train = original  # type: ignore[method-assign]
        for part, mode in modes.items():
            part.training = mode
