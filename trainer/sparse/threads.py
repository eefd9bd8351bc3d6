"""Sharing a kernel's work among threads. Each result has one writer, so the bits never vary."""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

_BLOCK = 64  # Floats summed at a time: what AVX2's registers hold with room to spare.
_GRAIN = 4_000_000  # Multiply-adds below which waking a thread costs more than it saves.


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One pool for each process, because threads do not survive a fork."""
    return ThreadPoolExecutor(thread_name_prefix="trainer-kernel")


@functools.cache
def _blocks(width: int) -> list[tuple[int, tuple[bool, ...]]]:
    return [(at, (True,) * min(_BLOCK, width - at)) for at in range(0, width, _BLOCK)]


def launch(kernel: Callable[..., None], offsets: np.ndarray, width: int, *arguments: Any) -> None:
    """Call `kernel(first, last, column, lanes, *arguments)` over all segments and column blocks."""

    def run(first: int, last: int) -> None:
        for column, lanes in _blocks(width):
            kernel(first, last, column, lanes, *arguments)

    segments = len(offsets) - 1
    threads = min(torch.get_num_threads(), int(offsets[-1]) * width // _GRAIN)
    if threads <= 1:
        return run(0, segments)
    cuts = [segments * part // threads for part in range(threads + 1)]
    others = _pool(os.getpid()).map(run, cuts[1:-1], cuts[2:])
    try:
        run(0, cuts[1])
    finally:
        list(others)
    return None
