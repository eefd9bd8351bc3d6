"""Runs kernels on torch's own threads, with results that do not depend on their number.

A second pool would compete with torch's for the cores. Each result has one writer, and any sum
across rows is made of blocks whose size is fixed.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.backends.cpu.cores import Work, cores, start_team, torch_library

_LANES = 64  # Floats summed at a time: what AVX2's registers hold with room to spare.
_GRAIN = 600_000  # Multiply-adds below which another thread costs more than it saves.
_SLEEPING_GRAIN = 8 * _GRAIN  # On shared cores a thread has to be woken, and to wait for its turn.
TORCH_GRAIN = 32_768  # Elements up to which torch takes one thread for a sum or the like.
ENTRY_COST = 8  # What reaching a row costs, counted in multiply-adds.


def threads_for(work: int) -> int:
    """Return the number of threads that are worth using for so many multiply-adds."""
    if work < 2 * _GRAIN:
        return 1
    cores.watch()
    worthwhile = work // (_SLEEPING_GRAIN if cores.are_shared else _GRAIN)
    return max(min(torch.get_num_threads(), worthwhile), 1) if start_team() else 1


def run_tasks(task: Callable[[int], Any], count: int, threads: int) -> None:
    """Call `task` with each number below `count`. A thread takes the next one when it is free."""
    if min(count, threads) <= 1:
        for number in range(count):
            task(number)
        return
    waiting, errors = iter(range(count)), []

    def work(_: Any) -> None:
        try:
            for number in waiting:
                task(number)
        except BaseException as error:  # It cannot pass through C.
            errors.append(error)

    # Always the whole team, as OpenMP ends the threads that a smaller one leaves out.
    start_team()(Work(work), None, torch.get_num_threads(), 0)
    if errors:
        raise errors[0]


def over_rows(kernel: Callable[..., None], rows: int, work: int, *arguments: Any) -> None:
    """Call `kernel(first, last, *arguments)` on spans that cover the rows."""
    parts = threads_for(work)
    if parts == 1:
        kernel(0, rows, *arguments)
        return

    def run(part: int) -> None:
        kernel(rows * part // parts, rows * (part + 1) // parts, *arguments)

    run_tasks(run, parts, parts)


@functools.cache
def column_blocks(width: int) -> list[tuple[int, tuple[bool, ...]]]:
    return [(at, (True,) * min(_LANES, width - at)) for at in range(0, width, _LANES)]


def over_blocks(
    kernel: Callable[..., None], rows: int, entries: int, width: int, *arguments: Any
) -> None:
    """Call `kernel(first, last, column, lanes, *arguments)` over all rows and blocks of columns."""

    def run(first: int, last: int) -> None:
        for column, lanes in column_blocks(width):
            kernel(first, last, column, lanes, *arguments)

    over_rows(run, rows, entries * (width + ENTRY_COST))


class MklAlone:
    """Keeps MKL to the calling thread, between `start` and `stop`. Both can be autograd's hooks."""

    def start(self, *_: Any) -> None:
        torch.get_num_threads()  # A thread's first call into torch would undo the limit.
        self._before = _limit_mkl()(1)

    def stop(self, *_: Any) -> None:
        _limit_mkl()(self._before)

    __enter__, __exit__ = start, stop


@functools.cache
def _limit_mkl() -> Callable[[int], int]:
    return getattr(torch_library(), "MKL_Set_Num_Threads_Local", lambda threads: 0)


def multiply_alone(
    left: np.ndarray, right: np.ndarray | Tensor, out: np.ndarray, adds: bool
) -> None:
    """Compute `out = left @ right`, or with `adds` add it, on this thread alone."""
    result = torch.from_numpy(out)
    with MklAlone():
        result.addmm_(torch.from_numpy(left), torch.as_tensor(right, device="cpu"), beta=int(adds))
