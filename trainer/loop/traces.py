"""Undoing what a trial leaves behind: in buffers, and in a task that counts or collects."""

import collections
import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from trainer.parallel.module import ModelWithTask


@contextlib.contextmanager
def traces_removed(module: ModelWithTask) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for part in module.modules():
            for name, buffer in part.named_buffers(recurse=False, remove_duplicate=False):
                stack.callback(_put_back_buffer, part, name, buffer)
                _restore_at_exit(stack, buffer, set())
        torchs_own = vars(nn.Module()).keys()
        for part in module.task.modules():
            attributes = vars(part)
            stack.callback(_refill, attributes, dict(attributes))
            for name in attributes.keys() - torchs_own:
                _restore_at_exit(stack, attributes[name], set())
        yield


def _restore_at_exit(stack: contextlib.ExitStack, value: Any, seen: set[int]) -> None:
    if id(value) in seen:
        return
    seen.add(id(value))
    if type(value) is Tensor and value.layout == torch.strided:
        stack.callback(_put_back_values, value, value.detach().to("cpu", copy=True))
    elif isinstance(value, list | dict | set | collections.deque):
        stack.callback(_refill, value, copy.copy(value))
        for item in value.values() if isinstance(value, dict) else value:
            _restore_at_exit(stack, item, seen)


def _put_back_buffer(module: nn.Module, name: str, buffer: Tensor) -> None:
    if getattr(module, name, buffer) is not buffer:
        setattr(module, name, buffer)


def _put_back_values(tensor: Tensor, old: Tensor) -> None:
    if tensor.shape != old.shape:
        tensor.data = old.to(tensor.device)
    elif not torch.equal(tensor.detach().cpu(), old):  # Not every tensor can be written to.
        tensor.detach().copy_(old)


def _refill(container: Any, old: Any) -> None:
    container.clear()
    if isinstance(container, dict | set):
        container.update(old)
    else:
        container.extend(old)
