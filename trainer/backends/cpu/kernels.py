"""CPU kernels over CSR arrays. None checks bounds: callers pass arrays that have been checked."""

import threading
from typing import Any

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import intrinsic

from trainer.backends.cpu import simd
from trainer.backends.cpu.threads import ENTRY_COST, over_rows
from trainer.utils.jit import kernel

AHEAD = 16  # Table rows requested before they are needed; they lie scattered through memory.

Array = np.ndarray
Arrays = tuple[Array, Array, Array]
Lanes = tuple[bool, ...]
_u64 = np.uint64  # An unsigned index spares numba's test for counting from the end.
ONE, LINE = (True,), (True,) * 16  # The lanes of one number, and of a cache line.


def gather_rows(offsets: Array, columns: Array, values: Array, rows: Array) -> Arrays:
    starts, new_offsets, new_columns, new_values = plan_gather(offsets, rows)
    arrays = starts, columns, values, new_offsets, new_columns, new_values
    over_rows(copy_rows, len(rows), ENTRY_COST * len(new_columns), *arrays)
    return new_offsets, new_columns, new_values


@kernel
def plan_gather(offsets: Array, rows: Array) -> tuple[Array, Array, Array, Array]:
    """Return where the rows start, and their own CSR arrays, with only the offsets filled in."""
    starts = np.empty(len(rows), np.int64)
    new_offsets = np.zeros(len(rows) + 1, np.int64)
    for i, row in enumerate(rows):
        starts[i] = offsets[row]
        new_offsets[i + 1] = new_offsets[i] + offsets[row + 1] - offsets[row]
    count = new_offsets[-1]
    return starts, new_offsets, np.empty(count, np.int32), np.empty(count, np.float32)


@kernel
def copy_rows(
    first: int,
    last: int,
    starts: Array,
    columns: Array,
    values: Array,
    new_offsets: Array,
    new_columns: Array,
    new_values: Array,
) -> None:
    for i in range(first, last):
        later = i + 6
        if later < last:
            length = min(new_offsets[later + 1] - new_offsets[later], 128)
            for at in range(starts[later], starts[later] + length + 15, 16):
                simd.prefetch(columns, at, LINE)
                simd.prefetch(values, at, LINE)
        source, target = starts[i], new_offsets[i]
        length = new_offsets[i + 1] - target
        # Whole lines are quicker, where the next rows will overwrite what is copied too much.
        if target + length + 16 <= new_offsets[last] and source + length + 16 <= len(columns):
            for k in range(0, length, 16):
                simd.store(new_columns, target + k, simd.load(columns, source + k, LINE))
                simd.store(new_values, target + k, simd.load(values, source + k, LINE))
        else:
            for k in range(length):
                new_columns[target + k] = columns[source + k]
                new_values[target + k] = values[source + k]


@kernel
def are_within(indices: Array, size: int) -> bool:
    if not len(indices):
        return True
    low = high = indices[0]
    for i in range(len(indices)):
        low, high = min(low, indices[i]), max(high, indices[i])
    return low >= 0 and high < size


@kernel
def is_valid(offsets: Array, columns: Array, width: int) -> bool:
    """Whether reading these rows stays inside `columns`, and inside a table of `width` rows."""
    bad = offsets[0] != 0 or offsets[-1] != len(columns)
    for i in range(1, len(offsets)):
        bad |= offsets[i] < offsets[i - 1]
    return not bad and are_within(columns, width)


@kernel
def multiply(
    first: int,
    last: int,
    column: int,
    lanes: Lanes,
    offsets: Array,
    columns: Array,
    values: Array,
    table: Array,
    bias: Array,
    out: Array,
) -> None:
    """out = csr @ table + bias, for rows `first` to `last` and one block of columns."""
    width, end = table.shape[1], len(columns) - 1
    for row in range(first, last):
        total = simd.zeros(lanes)
        for k in range(offsets[row], offsets[row + 1]):
            if len(lanes) > 4:
                simd.prefetch(table, columns[_u64(min(k + AHEAD, end))] * width + column, lanes)
            at = columns[_u64(k)] * width + column
            total = total + values[_u64(k)] * simd.load(table, at, lanes)
        simd.store(out, row * width + column, total + simd.load(bias, column, lanes))


@kernel
def sum_rows(first: int, last: int, column: int, lanes: Lanes, matrix: Array, out: Array) -> None:
    """Add up rows `first` to `last` in one block of columns, in groups that limit the rounding."""
    total = simd.zeros(lanes)
    for group in range(first, last, 64):
        subtotal = simd.zeros(lanes)
        for row in range(group, min(group + 64, last)):
            subtotal = subtotal + simd.load(matrix, row * matrix.shape[1] + column, lanes)
        total = total + subtotal
    simd.store(out, column, total)


@intrinsic
def _count_bits(_: Any, word: Any) -> Any:
    return word(word), lambda context, builder, signature, args: builder.ctpop(args[0])


@kernel
def rank_with(columns: Array, bits: Array, summary: Array, before: Array) -> tuple[Array, Array]:
    # A bit for each column orders them with no sort. A bit for each word of those bits lets the
    # scan skip what the batch does not touch.
    one, six, low = _u64(1), _u64(6), _u64(63)
    for k in range(len(columns)):
        bits[_u64(columns[k]) >> six] |= one << (_u64(columns[k]) & low)
    if len(columns) >= 64 * len(summary):  # Looking at every word is then the quicker way.
        summary[:] = ~_u64(0)
    else:
        for k in range(len(columns)):
            summary[_u64(columns[k]) >> _u64(12)] |= one << (_u64(columns[k]) >> six & low)
    distinct, count = np.empty(len(columns), np.int64), 0
    for group in range(len(summary)):
        words, summary[group] = summary[group], 0
        while words:
            word = _u64(group * 64) + _u64(trailing_zeros(words))
            before[word], left = count, bits[word]
            while left:
                distinct[_u64(count)] = (word << six) + _u64(trailing_zeros(left))
                count += 1
                left &= left - one
            words &= words - one
    ranks = np.empty(len(columns), np.int32)
    for k in range(len(columns)):
        word, below = _u64(columns[k]) >> six, (one << (_u64(columns[k]) & low)) - one
        ranks[k] = before[word] + np.int32(_count_bits(bits[word] & below))
    for k in range(count):
        bits[_u64(distinct[k]) >> six] = 0
    return distinct[:count], ranks


class _Scratch(threading.local):
    arrays: tuple[Array, ...] = ()
    width = -1


_scratch = _Scratch()


def rank_columns(columns: Array, width: int) -> tuple[Array, Array]:
    """Return the sorted distinct columns, and each entry's position among them."""
    return rank_with(columns, *ranking_scratch(width))


def ranking_scratch(width: int) -> Arrays:
    if _scratch.width < width:
        words = (width // 4096 + 1) * 64
        bits, summary = np.zeros(words, np.uint64), np.zeros(words // 64, np.uint64)
        _scratch.arrays, _scratch.width = (bits, summary, np.empty(words, np.int32)), width
    bits, summary, before = _scratch.arrays
    return bits, summary[: width // 4096 + 1], before


@kernel
def transpose(offsets: Array, ranks: Array, values: Array, count: int) -> Arrays:
    """The CSR arrays of the transpose of a matrix with `count` columns."""
    # Each entry's place is found first, as a store is slow whose address is still being counted.
    starts, places = np.zeros(count + 1, np.int32), np.empty(len(ranks), np.int32)
    for k in range(len(ranks)):
        places[k] = starts[_u64(ranks[k] + 1)]
        starts[_u64(ranks[k] + 1)] = places[k] + 1
    reached = np.int32(0)
    for i in range(count + 1):
        reached += starts[i]
        starts[i] = reached
    for k in range(len(ranks)):
        places[k] += starts[_u64(ranks[k])]
    # A row and its value are stored as one word, which halves the scattered stores.
    pairs, value_bits = np.empty(len(ranks), np.uint64), values.view(np.uint32)
    for row in range(len(offsets) - 1):
        for k in range(_u64(offsets[row]), _u64(offsets[row + 1])):
            pairs[_u64(places[k])] = _u64(row) << _u64(32) | _u64(value_bits[k])
    rows, new_bits = places, np.empty(len(ranks), np.uint32)
    for k in range(len(ranks)):
        rows[k], new_bits[k] = pairs[k] >> _u64(32), pairs[k]
    return starts, rows, new_bits.view(np.float32)


@kernel
def select_part(offsets: Array, columns: Array, values: Array, part: int, parts: int) -> Arrays:
    """Keep one part of the columns. Runs of 16 are dealt out by a hash, to even out the entries."""
    new_offsets = np.zeros(len(offsets), np.int32)
    is_kept = np.empty(len(columns), np.uint8)
    for k in range(len(columns)):
        mixed = np.uint32((np.uint32(columns[k]) >> np.uint32(4)) * np.uint32(2654435761))
        is_kept[k] = np.uint32((mixed >> np.uint32(16)) * np.uint32(parts)) >> np.uint32(16) == part
    room = np.int64(is_kept.sum()) + 1
    new_columns, new_values, count = np.empty(room, np.int32), np.empty(room, np.float32), _u64(0)
    for row in range(len(offsets) - 1):
        for k in range(_u64(offsets[row]), _u64(offsets[row + 1])):
            # With no branch: unless it is kept, the next one overwrites it.
            new_columns[count], new_values[count] = columns[k], values[k]
            count += _u64(is_kept[k])
        new_offsets[row + 1] = count
    return new_offsets, new_columns[:count], new_values[:count]


@kernel
def split_fields(offsets: Array, columns: Array, starts: Array) -> tuple[Array, bool]:
    """Return offsets with a row for each field of each row, and whether the columns were sorted."""
    fields, is_sorted = len(starts) + 1, True
    new_offsets = np.zeros((len(offsets) - 1) * fields + 1, np.int32)
    for row in range(len(offsets) - 1):
        k, end = offsets[row], offsets[row + 1]
        for later in range(k + 1, end):
            is_sorted &= columns[_u64(later - 1)] <= columns[_u64(later)]
        for field in range(fields - 1):
            while k < end and columns[_u64(k)] < starts[field]:
                k += 1
            new_offsets[row * fields + field + 1] = k
        new_offsets[(row + 1) * fields] = end
    return new_offsets, is_sorted


@kernel
def sum_columns(offsets: Array, ranks: Array, values: Array, count: int, factors: Array) -> Array:
    """csr.T @ factors, for a matrix with `count` columns and one factor for each of its rows."""
    sums = np.zeros(count, np.float32)
    for row in range(len(offsets) - 1):
        factor = factors[row]
        for k in range(_u64(offsets[row]), _u64(offsets[row + 1])):
            sums[_u64(ranks[k])] += factor * values[k]
    return sums


@kernel
def deal(offsets: Array, columns: Array, values: Array, ranks: int) -> tuple[Array, Array, Array]:
    """The fields of `Dealt`."""
    rows, divisor = len(offsets) - 1, np.uint32(ranks)
    lengths, starts = np.zeros((ranks, rows), np.int32), np.zeros(ranks, np.int64)
    for row in range(rows):
        for k in range(_u64(offsets[row]), _u64(offsets[row + 1])):
            lengths[np.uint32(columns[k]) % divisor, row] += 1
    for owner in range(1, ranks):
        starts[owner] = starts[owner - 1] + lengths[owner - 1].sum()
    new_columns, new_values = np.empty(len(columns), np.int32), np.empty(len(columns), np.float32)
    for k in range(len(columns)):
        column = np.uint32(columns[k])
        at = _u64(starts[column % divisor])
        starts[column % divisor] += 1
        new_columns[at], new_values[at] = column // divisor, values[k]
    return lengths, new_columns, new_values
