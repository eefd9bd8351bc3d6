"""Turns a failure to trace, convert or load a model into one message that names the layer."""

import contextlib
import re
import traceback
from collections.abc import Iterator
from typing import Any

import torch.fx
from torch import nn

from trainer.errors import ConfigError

_REPAIR = "Write it with operators that ONNX has, and with no branch on a tensor's values."


class Untraceable(Exception):
    """A layer does something that cannot be traced. The message has its own repair."""


@contextlib.contextmanager
def naming_the_layer(root: nn.Module) -> Iterator[dict[str, str]]:
    """Explain an error. Fill the dict with the layers' paths, by the names of their ONNX nodes."""
    paths: dict[str, str] = {}
    try:
        yield paths
    except (OSError, MemoryError):
        raise
    except Exception as error:
        causes: list[BaseException] = [error]
        while (cause := causes[-1].__cause__) is not None:
            causes.append(cause)
        named = [paths[word] for word in re.findall(r"\w+", str(error)) if word in paths]
        path = next(filter(None, [*named, *_paths_in_frames(root, causes)]), "model")
        name = f"the layer {path}" if "." in path else f"the {path}"
        kind = type(root.get_submodule(path)).__name__
        reason = str(causes[-1]).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        repair = "" if isinstance(error, Untraceable) else f" {_REPAIR}"
        raise ConfigError(f"{name} ({kind}) cannot be exported: {reason}.{repair}") from error


def _paths_in_frames(root: nn.Module, causes: list[BaseException]) -> Iterator[str]:
    """Yield the layers that were running, or whose operator was being converted, inmost first."""
    paths = {id(layer): path for path, layer in root.named_modules()}
    frames = [frame for each in causes for frame, _ in traceback.walk_tb(each.__traceback__)]
    for frame in reversed(frames):
        yield paths.get(id(frame.f_locals.get("self")), "")
        node: Any = frame.f_locals.get("node")
        if isinstance(node, torch.fx.Node):
            yield from (path for path, _ in reversed(node.meta.get("nn_module_stack", {}).values()))
