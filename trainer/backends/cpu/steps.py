"""Whole training steps of a linear model in one kernel, which calls the single-step kernels."""

import numpy as np

from trainer.backends.cpu import kernels, simd
from trainer.backends.cpu.kernels import ONE, Array, Arrays, Lanes
from trainer.backends.cpu.losses import LossArrays, loss_and_gradient
from trainer.backends.cpu.threads import column_blocks
from trainer.backends.cpu.update import PlanArrays, unpack, update, update_row
from trainer.utils.jit import kernel


def train(
    stored: Arrays,
    rows: Array,
    batch_size: int,
    loss: LossArrays,
    weight: PlanArrays,
    bias: PlanArrays,
) -> Array:
    """Train on `rows`, and return each step's summed loss."""
    height, width = weight[1][0].shape
    blocks = column_blocks(width)
    lanes = blocks[0][1], blocks[-1][1]
    scratch = kernels.ranking_scratch(height)
    return _train(*lanes, stored, rows, batch_size, loss, weight, bias, scratch)


@kernel
def _train(
    block: Lanes,
    last_block: Lanes,
    stored: Arrays,
    rows: Array,
    batch_size: int,
    loss: LossArrays,
    weight: PlanArrays,
    bias: PlanArrays,
    scratch: Arrays,
) -> Array:
    (settings, tensors), (bias_settings, bias_tensors) = weight, bias
    table = tensors[0]
    width = table.shape[1]
    last_column = width - len(last_block)
    losses = np.empty(len(settings), np.float32)
    for step in range(len(settings)):
        first = step * batch_size
        starts, wide, columns, values = kernels.plan_gather(stored[0], rows[first:][:batch_size])
        kernels.copy_rows(0, len(starts), starts, stored[1], stored[2], wide, columns, values)
        offsets, count = wide.astype(np.int32), len(starts)

        outputs = np.empty((count, width), np.float32)
        product = offsets, columns, values, table, bias_tensors[0].ravel(), outputs
        for column in range(0, last_column, len(block)):
            kernels.multiply(0, count, column, block, *product)
        kernels.multiply(0, count, last_column, last_block, *product)

        total, bias_gradient = 0.0, np.zeros(width, np.float32)
        for i in range(count):
            total += loss_and_gradient(loss, first + i, outputs[i], 1 / count)
            for j in range(width):
                bias_gradient[j] += outputs[i, j]
        losses[step] = total

        used, ranks = kernels.rank_with(columns, *scratch)
        gradient = (used, *kernels.transpose(offsets, ranks, values, len(used)), outputs)
        for column in range(0, last_column, len(block)):
            update(0, len(used), column, block, *gradient, settings[step:], tensors)
        update(0, len(used), last_column, last_block, *gradient, settings[step:], tensors)
        rule, numbers = unpack(bias_settings, step)
        for j in range(width):
            update_row(j, ONE, simd.load(bias_gradient, j, ONE), rule, numbers, bias_tensors)
    return losses
