"""Whole training steps of a linear model with one output, whose batches hold few of its features.

During a call, a feature's weight, gradient and state lie side by side in a record. A non-zero
then costs one cache line, and nothing is sorted. Terms are added in the order of the rows.
"""

import numpy as np
import torch

from trainer.backends.cpu import kernels, simd
from trainer.backends.cpu.kernels import LINE, ONE, Array, Arrays
from trainer.backends.cpu.losses import LossArrays, loss_and_gradient
from trainer.backends.cpu.update import PlanArrays, Tensors, unpack, update_row
from trainer.placement.memory import prefer_huge_pages
from trainer.utils.jit import inlined, kernel_without_allocation

WEIGHT, GRADIENT, STATE, STATE2 = range(4)
_FIELDS = 4
UNUSED = np.float32(-0.0)  # The gradient of a feature that the batch has not held so far.
UNUSED_BITS = int(UNUSED.view(np.int32))
_AHEAD, _ROWS_AHEAD = 32, 4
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
    settings, tensors = weight
    lengths = stored[0][rows + 1] - stored[0][rows]
    height = len(tensors[0])
    if 2 * lengths.sum() >= height:
        features = np.arange(height, dtype=np.int32)
    else:  # The cost has to follow the rows, so only their own features get a record.
        offsets, columns, values = kernels.gather_rows(*stored, rows)
        features, ranks = kernels.rank_columns(columns, height)
        features = features.astype(np.int32)
        stored, rows = (offsets, ranks, values), np.arange(len(rows))

    fullest_batch = np.add.reduceat(lengths, np.arange(0, len(rows), batch_size)).max()
    used = np.zeros(min(fullest_batch, height) + _AHEAD + 1, np.int32)
    records = torch.empty(len(features) * _FIELDS, dtype=torch.float32, device="cpu")
    scratch = prefer_huge_pages(records).numpy(), used, np.empty(2, np.float32)
    losses = np.empty(len(settings), np.float32)
    _train(stored, rows, batch_size, loss, weight, bias, features, scratch, losses)
    return losses


@kernel_without_allocation
def _train(
    stored: Arrays,
    rows: Array,
    batch_size: int,
    loss: LossArrays,
    weight: PlanArrays,
    bias: PlanArrays,
    features: Array,
    scratch: Arrays,
    losses: Array,
) -> None:
    (settings, tensors), (bias_settings, bias_tensors) = weight, bias
    records, used, spare = scratch
    output, bias_gradient = spare[:1], spare[1:]
    _fill(records, features, tensors)
    for step in range(len(settings)):
        first, last = step * batch_size, min((step + 1) * batch_size, len(rows))
        total, count, bias_gradient[0] = 0.0, 0, 0
        for i in range(first, last):
            prefetch_entries(stored, rows, i)
            next_row = rows[min(i + 1, len(rows) - 1)]
            output[0] = _multiply(stored, rows[i], next_row, records) + bias_tensors[0][0, 0]
            total += loss_and_gradient(loss, i, output, 1 / (last - first))
            bias_gradient[0] += output[0]
            count = _add_gradient(stored, rows[i], output[0], records, used, count)
        losses[step] = total
        _update(records, used, count, settings, step)
        rule, numbers = unpack(bias_settings, step)
        update_row(0, ONE, simd.load(bias_gradient, 0, ONE), rule, numbers, bias_tensors)
    _write_back(records, features, tensors)


@inlined
def _fill(records: Array, features: Array, tensors: Tensors) -> None:
    for i in range(len(features)):
        at, feature = i * _FIELDS, _u64(features[i])
        records[at + WEIGHT], records[at + GRADIENT] = tensors[0][feature, 0], UNUSED
        records[at + STATE] = tensors[1][feature, 0]
        records[at + STATE2] = tensors[2][feature, 0]


@inlined
def _write_back(records: Array, features: Array, tensors: Tensors) -> None:
    for i in range(len(features)):
        at, feature = i * _FIELDS, _u64(features[i])
        tensors[2][feature, 0] = records[at + STATE2]
        tensors[1][feature, 0] = records[at + STATE]
        tensors[0][feature, 0] = records[at + WEIGHT]  # Last, as it stands in for absent state.


@inlined
def prefetch_entries(stored: Arrays, rows: Array, i: int) -> None:
    offsets, columns, values = stored
    if i + 2 * _ROWS_AHEAD < len(rows):
        simd.prefetch(offsets, rows[i + 2 * _ROWS_AHEAD], LINE)
        row = rows[i + _ROWS_AHEAD]
        for at in range(offsets[row], min(offsets[row + 1], offsets[row] + 256) + 15, 16):
            simd.prefetch(columns, at, LINE)
            simd.prefetch(values, at, LINE)


@inlined
def _multiply(stored: Arrays, row: int, next_row: int, records: Array) -> np.float32:
    """The row times the weights. Meanwhile the next row's records are fetched."""
    offsets, columns, values = stored
    ahead, end = _u64(offsets[next_row]), _u64(offsets[next_row + 1])
    limit = min(end, _u64(len(columns) - 1))
    total = _f32(0)
    for k in range(_u64(offsets[row]), _u64(offsets[row + 1])):
        simd.prefetch(records, _place(columns[min(ahead, limit)], WEIGHT), ONE)
        ahead += _u64(1)
        total += values[k] * records[_place(columns[k], WEIGHT)]
    for k in range(ahead, end):
        simd.prefetch(records, _place(columns[k], WEIGHT), ONE)
    return total


@inlined
def _add_gradient(
    stored: Arrays, row: int, upstream: float, records: Array, used: Array, count: int
) -> int:
    """Add the row's gradient, and list in `used` the columns that are new. Returns their count."""
    offsets, columns, values = stored
    k, end = offsets[row], offsets[row + 1]
    # Four reads and then four writes, as on many hosts a read waits for every earlier write's
    # address. The columns of a row are distinct, so the order does not matter.
    while k + 4 <= end:
        first = _read_sum(records, columns, values, k, upstream)
        second = _read_sum(records, columns, values, k + 1, upstream)
        third = _read_sum(records, columns, values, k + 2, upstream)
        fourth = _read_sum(records, columns, values, k + 3, upstream)
        count = _write_sum(records, used, count, first)
        count = _write_sum(records, used, count, second)
        count = _write_sum(records, used, count, third)
        count = _write_sum(records, used, count, fourth)
        k += 4
    while k < end:
        count = _write_sum(records, used, count, _read_sum(records, columns, values, k, upstream))
        k += 1
    return count


@inlined
def _read_sum(
    records: Array, columns: Array, values: Array, k: int, upstream: float
) -> tuple[int, bool, float]:
    """The `k`th entry's column, whether that is new, and its gradient with this entry's added."""
    column = columns[_u64(k)]
    so_far = _f32(records[_place(column, GRADIENT)])
    is_new = so_far.view(np.int32) == UNUSED_BITS
    return column, is_new, so_far + upstream * values[_u64(k)] + _f32(0)  # -0.0 + 0.0 is 0.0.


@inlined
def _write_sum(records: Array, used: Array, count: int, read: tuple[int, bool, float]) -> int:
    column, is_new, total = read
    records[_place(column, GRADIENT)] = total
    used[_u64(count)] = column  # With no branch: unless it is new, the next one overwrites it.
    return count + is_new


@inlined
def _update(records: Array, used: Array, count: int, settings: Array, step: int) -> None:
    rule, numbers = unpack(settings, step)
    fields = records[WEIGHT:], records[STATE:], records[STATE2:]
    for i in range(count):
        simd.prefetch(records, _place(used[_u64(i + _AHEAD)], WEIGHT), ONE)
        column = used[_u64(i)]
        gradient = simd.load(records, _place(column, GRADIENT), ONE)
        update_row(_place(column, WEIGHT), ONE, gradient, rule, numbers, fields)
        records[_place(column, GRADIENT)] = UNUSED


@inlined
def _place(column: int, field: int) -> np.uint64:
    return _u64(column) * _u64(_FIELDS) + _u64(field)
