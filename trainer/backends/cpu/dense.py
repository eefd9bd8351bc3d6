"""The bundled models' dense layers on the CPU, whose bits do not depend on the number of threads.

torch divides a sum across rows among its threads. Here a batch is cut into blocks of a fixed size,
each is computed by one thread, and their sums are added in order.
"""

import functools
from collections.abc import Callable

import numpy as np
from torch import Tensor

from trainer.backends.cpu import kernels, simd
from trainer.backends.cpu.kernels import Array, Lanes
from trainer.backends.cpu.threads import column_blocks, multiply_alone, run_tasks, threads_for
from trainer.utils.jit import kernel

_MOST_BLOCKS = 16
_FEWEST_ROWS, _LEAST_WORK = 128, 4_000_000  # In a block, below which BLAS is much slower.
_SPEED_OF_BLAS = 4  # Its multiply-adds in the time of a sparse kernel's one.
_PASS_COST = 16  # What reading or writing a number costs, in BLAS's multiply-adds.


def _blocks(rows: int, work: int) -> list[slice]:
    count = max(min(_MOST_BLOCKS, rows // _FEWEST_ROWS, work // _LEAST_WORK), 1)
    count = 1 << count.bit_length() - 1  # A power of two divides evenly among threads.
    return [slice(rows * each // count, rows * (each + 1) // count) for each in range(count)]


def _run(task: Callable[[int], None], count: int, work: int) -> None:
    run_tasks(task, count, threads_for(work // _SPEED_OF_BLAS))


def _work_of(x: Array, weight: Tensor) -> int:
    return len(x) * (weight.numel() + _PASS_COST * sum(weight.shape))


def sum_rows(matrix: Array) -> Array:
    out = np.empty(matrix.shape[1], np.float32)
    for column, lanes in column_blocks(len(out)):
        kernels.sum_rows(0, len(matrix), column, lanes, matrix, out)
    return out


def linear(x: Array, weight: Tensor, bias: Array | None) -> Array:
    """Compute `x @ weight.T + bias`."""
    out, work = np.empty((len(x), len(weight)), np.float32), _work_of(x, weight)
    blocks, transposed = _blocks(len(x), work), weight.T

    def run(number: int) -> None:
        rows = blocks[number]
        if bias is not None:
            out[rows] = bias
        multiply_alone(x[rows], transposed, out[rows], adds=bias is not None)

    _run(run, len(blocks), work)
    return out


def linear_gradients(
    upstream: Array, x: Array, weight: Tensor, wanted: tuple[bool, ...]
) -> list[Array | None]:
    """Compute those gradients of `linear` that are `wanted`: for `x`, the weight and the bias."""
    work = _work_of(x, weight)
    blocks = _blocks(len(x), work)
    # Each block of the weight's gradient is as large as the weight, so these are fewer.
    sums = _blocks(len(x), min(work, _LEAST_WORK * (len(x) // max(min(weight.shape), 512))))
    for_x = np.empty(x.shape, np.float32) if wanted[0] else None
    for_weight = np.empty((len(sums), *weight.shape), np.float32)
    for_bias = np.empty((len(sums), len(weight)), np.float32)

    def sum_block(number: int) -> None:
        own = upstream[sums[number]]
        if wanted[1]:
            multiply_alone(own.T, x[sums[number]], for_weight[number], adds=False)
        if wanted[2]:
            for_bias[number] = sum_rows(own)

    tasks = [functools.partial(sum_block, number) for number in range(len(sums))]
    if for_x is not None:
        for rows in blocks:
            arrays = upstream[rows], weight, for_x[rows]
            tasks.append(functools.partial(multiply_alone, *arrays, adds=False))
    _run(lambda number: tasks[number](), len(tasks), 2 * work)
    return [
        for_x,
        _total(for_weight) if wanted[1] else None,
        _total(for_bias) if wanted[2] else None,
    ]


def _total(parts: Array) -> Array:
    return parts[0] if len(parts) == 1 else parts.sum(0)


def norm_gradients(
    upstream: Array, x: Array, means: Array, scales: Array, weight: Array
) -> tuple[Array, Array, Array]:
    """Compute a layer norm's gradients for `x`, the weight and the bias."""
    work = 4 * _PASS_COST * x.size
    blocks = _blocks(len(x), work)
    for_x, sums = np.empty_like(x), np.zeros((len(blocks), 2, len(weight)), np.float32)

    def run(number: int) -> None:
        own = (each[blocks[number]] for each in (upstream, x, means, scales, for_x))
        _norm_gradients(*own, weight, *sums[number])

    _run(run, len(blocks), work)
    for_weight, for_bias = _total(sums)
    return for_x, for_weight, for_bias


@functools.partial(kernel, fastmath={"reassoc", "contract"})  # So that its sums are vectorised.
def _norm_gradients(
    upstream: Array,
    x: Array,
    means: Array,
    scales: Array,
    for_x: Array,
    weight: Array,
    for_weight: Array,
    for_bias: Array,
) -> None:
    width = len(weight)
    for row in range(len(x)):
        mean, scale = means[row], scales[row]
        total = aligned = np.float32(0)
        for j in range(width):
            total += upstream[row, j] * weight[j]
            aligned += upstream[row, j] * weight[j] * ((x[row, j] - mean) * scale)
        total, aligned = total / np.float32(width), aligned / np.float32(width)
        for j in range(width):
            normal = (x[row, j] - mean) * scale
            for_x[row, j] = scale * (upstream[row, j] * weight[j] - total - normal * aligned)
        for j in range(width):
            for_weight[j] += upstream[row, j] * ((x[row, j] - mean) * scale)
            for_bias[j] += upstream[row, j]


@kernel
def sum_pairs(
    first: int, last: int, column: int, lanes: Lanes, vectors: Array, scale: float, out: Array
) -> None:
    """Sum the products of all pairs of a row's vectors, lane by lane."""
    _, fields, width = vectors.shape
    for row in range(first, last):
        total, pairs = simd.zeros(lanes), simd.zeros(lanes)
        for field in range(fields):
            vector = simd.load(vectors, (row * fields + field) * width + column, lanes)
            pairs = pairs + total * vector
            total = total + vector
        simd.store(out, row * width + column, scale * pairs)


@kernel
def add_pair_gradient(
    first: int,
    last: int,
    column: int,
    lanes: Lanes,
    vectors: Array,
    scale: float,
    upstream: Array,
    other: Array,
    out: Array,
) -> None:
    """Write the gradient of `sum_pairs`, plus the vectors' `other` one."""
    _, fields, width = vectors.shape
    for row in range(first, last):
        start, total = row * fields * width + column, simd.zeros(lanes)
        for field in range(fields):
            total = total + simd.load(vectors, start + field * width, lanes)
        factor = scale * simd.load(upstream, row * width + column, lanes)
        for field in range(fields):
            at = start + field * width
            others = total - simd.load(vectors, at, lanes)
            simd.store(out, at, simd.load(other, at, lanes) + factor * others)
