"""Whole training steps of a linear model with one output, whose batches hold many of its features.

A step adds its gradient into a dense array, and then sweeps the whole table, eight features at a
time. That is quicker than to keep a list of those that the batch held.
"""

import numpy as np
import torch

from trainer.backends.cpu import simd
from trainer.backends.cpu.kernels import ONE, Array, Arrays, Lanes
from trainer.backends.cpu.losses import LossArrays, loss_and_gradient
from trainer.backends.cpu.narrow_steps import UNUSED, UNUSED_BITS, prefetch_entries
from trainer.backends.cpu.update import PlanArrays, Tensors, unpack, update_lanes, update_row
from trainer.placement.memory import prefer_huge_pages
from trainer.utils.jit import inlined, kernel_without_allocation

_EIGHT = (True,) * 8
_ROWS_AT_ONCE = 16  # So that no row has to wait for its own loss.
# An argument, since a known mask is compiled to masked stores, which are slow on AMD's cores.
_ALL_BITS = -1
_u64, _f32 = np.uint64, np.float32


def train(
    stored: Arrays,
    rows: Array,
    batch_size: int,
    loss: LossArrays,
    weight: PlanArrays,
    bias: PlanArrays,
) -> Array:
    """Train on `rows`, and return each step's summed loss."""
    room = torch.empty(len(weight[1][0]), dtype=torch.float32, device="cpu")
    gradient = prefer_huge_pages(room).fill_(float(UNUSED)).numpy()
    outputs, losses = np.empty(_ROWS_AT_ONCE, np.float32), np.empty(len(weight[0]), np.float32)
    _train(stored, rows, batch_size, loss, weight, bias, gradient, outputs, losses, _ALL_BITS)
    return losses


@kernel_without_allocation
def _train(
    stored: Arrays,
    rows: Array,
    batch_size: int,
    loss: LossArrays,
    weight: PlanArrays,
    bias: PlanArrays,
    gradient: Array,
    outputs: Array,
    losses: Array,
    all_bits: int,
) -> None:
    (settings, tensors), (bias_settings, bias_tensors) = weight, bias
    for step in range(len(settings)):
        first, last = step * batch_size, min((step + 1) * batch_size, len(rows))
        total, bias_gradient = 0.0, _f32(0)
        for start in range(first, last, _ROWS_AT_ONCE):
            count = min(_ROWS_AT_ONCE, last - start)
            for i in range(count):
                prefetch_entries(stored, rows, start + i)
                outputs[i] = _multiply(stored, rows[start + i], tensors[0]) + bias_tensors[0][0, 0]
            for i in range(count):
                total += loss_and_gradient(loss, start + i, outputs[i : i + 1], 1 / (last - first))
            for i in range(count):
                bias_gradient += outputs[i]
                _add_gradient(stored, rows[start + i], outputs[i], gradient)
        losses[step] = total
        _sweep(gradient, all_bits, settings, step, tensors)
        rule, numbers = unpack(bias_settings, step)
        update_row(0, ONE, simd.zeros(ONE) + bias_gradient, rule, numbers, bias_tensors)


@inlined
def _multiply(stored: Arrays, row: int, weights: Array) -> np.float32:
    """Return the row times the weights. Two sums halve the wait for each addition."""
    offsets, columns, values = stored
    k, end, one = _u64(offsets[row]), _u64(offsets[row + 1]), _u64(1)
    even = odd = simd.zeros(ONE)
    while k + one < end:
        even = even + values[k] * simd.load(weights, columns[k], ONE)
        odd = odd + values[k + one] * simd.load(weights, columns[k + one], ONE)
        k += _u64(2)
    if k < end:
        even = even + values[k] * simd.load(weights, columns[k], ONE)
    return simd.first(even + odd)


@inlined
def _add_gradient(stored: Arrays, row: int, upstream: float, gradient: Array) -> None:
    offsets, columns, values = stored
    for k in range(_u64(offsets[row]), _u64(offsets[row + 1])):
        gradient[_u64(columns[k])] += upstream * values[k] + _f32(0)  # -0.0 + 0.0 is 0.0.


@inlined
def _sweep(gradient: Array, all_bits: int, settings: Array, step: int, tensors: Tensors) -> None:
    rule, numbers = unpack(settings, step)
    whole = len(gradient) // 8 * 8
    for at in range(0, whole, 8):
        _update_used(at, _EIGHT, gradient, all_bits, rule, numbers, tensors)
    for at in range(whole, len(gradient)):
        _update_used(at, ONE, gradient, all_bits, rule, numbers, tensors)


@inlined
def _update_used(
    at: int,
    lanes: Lanes,
    gradient: Array,
    all_bits: int,
    rule: int,
    numbers: tuple[float, ...],
    tensors: Tensors,
) -> None:
    grad = simd.load(gradient, at, lanes)
    used = simd.unless_bits(grad, UNUSED_BITS, all_bits)
    update_lanes(at, lanes, used, grad, rule, numbers, tensors)
    simd.store(gradient, at, simd.zeros(lanes) * UNUSED)
