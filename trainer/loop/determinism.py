"""Asking torch for kernels that give the same bits every time."""

import contextlib
from collections.abc import Iterator

import torch

from trainer.errors import ConfigError


@contextlib.contextmanager
def deterministic_kernels() -> Iterator[None]:
    was_on = torch.are_deterministic_algorithms_enabled()
    only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
    cudnn = torch.backends.cudnn
    cudnn_flags = cudnn.deterministic, cudnn.benchmark
    torch.use_deterministic_algorithms(True)
    cudnn.deterministic, cudnn.benchmark = True, False  # Its timing may choose another kernel.
    try:
        yield
    except RuntimeError as error:
        operator, found, _ = str(error).partition(" does not have a deterministic implementation")
        if not found:
            raise
        raise ConfigError(
            f"trainer.deterministic is true, but torch has no deterministic kernel for {operator}. "
            "Use another layer, or leave the key out."
        ) from error
    finally:
        torch.use_deterministic_algorithms(was_on, warn_only=only_warned)
        cudnn.deterministic, cudnn.benchmark = cudnn_flags
