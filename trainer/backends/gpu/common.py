"""What the Triton kernels share: how they are compiled, and how a program finds its entries."""

import inspect
from collections.abc import Callable
from typing import Any, TypeAlias

import triton
import triton.language as tl

Tensor: TypeAlias = tl.tensor
# Loads of whole rows are wider if the compiler knows that these are multiples of 16.
_SPECIALIZED = {"width", "dense", "table", "tails", "out"}


def kernel(function: Callable[..., None]) -> Any:
    """Compile a kernel once for each width, and not again for each size or address of a batch.

    The check before its first use thus runs the very binary that the run goes on to use.
    """
    parameters = inspect.signature(function).parameters.values()
    plain = {each.name for each in parameters if each.annotation is Tensor}
    return triton.jit(function, do_not_specialize=sorted(plain - _SPECIALIZED))


@triton.jit
def count_below(ordered: Tensor, count: Tensor, limits: Tensor) -> Tensor:
    """Count the numbers in a sorted array that are below each limit, by bisection."""
    # Only numbers pass around a `while` loop: with a tensor there, Triton 3.6 can crash.
    halvings = 0
    while count >> halvings > 0:
        halvings += 1
    found, span = tl.full(limits.shape, 0, tl.int32), count + 1
    for _ in range(halvings):
        half = span // 2
        is_below = tl.load(ordered + found + half - 1) < limits
        found = tl.where(is_below, found + half, found)
        span -= half
    return found


@triton.jit
def find_rows(offsets: Tensor, rows: Tensor, entries: Tensor) -> Tensor:
    """Return the row of each entry of a CSR matrix. One after the last row counts to that."""
    return count_below(offsets + 1, rows - 1, entries + 1)


@triton.jit
def own_entries(CHUNK: tl.constexpr) -> Tensor:
    return tl.program_id(0) * CHUNK + tl.arange(0, CHUNK)


@triton.jit
def own_block(
    rows: Tensor, is_wanted: Tensor, width: Tensor, BLOCK: tl.constexpr
) -> tuple[Tensor, Tensor]:
    """The places of this program's columns in some rows of a matrix, and the mask for them."""
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    places = rows.to(tl.int64)[:, None] * width + columns[None, :]
    return places, is_wanted[:, None] & (columns < width)[None, :]
