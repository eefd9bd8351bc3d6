"""The Triton kernels that read a table for a batch. A program takes a few whole rows of that."""

import triton
import triton.language as tl

from trainer.backends.gpu.common import Tensor, find_rows, kernel, own_block, own_entries


@triton.jit
def _own_rows(
    offsets: Tensor, count: Tensor, rows: Tensor, ROWS: tl.constexpr
) -> tuple[Tensor, Tensor, Tensor]:
    """Return this program's rows, and where their entries start and end, kept within bounds."""
    own = own_entries(ROWS)
    starts = tl.maximum(tl.load(offsets + own, own < rows, other=0), 0)
    ends = tl.minimum(tl.load(offsets + own + 1, own < rows, other=0), count)
    return own, starts, ends


@triton.jit
def _terms(
    columns: Tensor,
    values: Tensor,
    starts: Tensor,
    ends: Tensor,
    table: Tensor,
    lanes: Tensor,
    is_lane: Tensor,
    height: Tensor,
    width: Tensor,
    CHUNK: tl.constexpr,
) -> tuple[Tensor, Tensor]:
    """Return the values of each row's next entries, and those times their rows of the table.

    A column outside the table gives NaN, as to report it the host would have to wait.
    """
    entries = starts[:, None] + tl.arange(0, CHUNK)[None, :]
    is_entry = entries < ends[:, None]
    column = tl.load(columns + entries, is_entry, other=0)
    is_inside = (column >= 0) & (column < height)
    value = tl.where(is_inside, tl.load(values + entries, is_entry, other=0.0), float("nan"))
    places = column.to(tl.int64)[:, :, None] * width + lanes[None, None, :]
    mask = (is_entry & is_inside)[:, :, None] & is_lane[None, None, :]
    return value, value[:, :, None] * tl.load(table + places, mask, other=0.0)


@kernel
def multiply(
    offsets: Tensor,
    columns: Tensor,
    values: Tensor,
    table: Tensor,
    bias: Tensor,
    out: Tensor,
    has_bias: Tensor,
    count: Tensor,
    rows: Tensor,
    height: Tensor,
    width: Tensor,
    ROWS: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    own, starts, ends = _own_rows(offsets, count, rows, ROWS)
    lanes = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.full([ROWS, CHUNK, BLOCK], 0.0, tl.float32)
    for done in range(0, tl.max(ends - starts, 0), CHUNK):
        _, terms = _terms(
            columns, values, starts + done, ends, table, lanes, lanes < width, height, width, CHUNK
        )
        total += terms
    addend = tl.load(bias + lanes, (lanes < width) & (has_bias != 0), other=0.0)
    places, mask = own_block(own, own < rows, width, BLOCK)
    tl.store(out + places, tl.sum(total, 1) + addend[None, :], mask)


@kernel
def pool_pairs(
    offsets: Tensor,
    columns: Tensor,
    values: Tensor,
    table: Tensor,
    pairs: Tensor,
    sums: Tensor,
    scales: Tensor,
    is_mean: Tensor,
    count: Tensor,
    rows: Tensor,
    height: Tensor,
    width: Tensor,
    factors: Tensor,
    ROWS: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Fill the fields of `Pooled`. The grid's second axis is the model's outputs."""
    own, starts, ends = _own_rows(offsets, count, rows, ROWS)
    output, is_lane = tl.program_id(1), tl.arange(0, BLOCK) < factors
    lanes = output * factors + tl.arange(0, BLOCK)
    total = tl.full([ROWS, CHUNK, BLOCK], 0.0, tl.float32)
    squares = tl.full([ROWS, CHUNK, BLOCK], 0.0, tl.float32)
    lengths = tl.full([ROWS, CHUNK], 0.0, tl.float32)
    for done in range(0, tl.max(ends - starts, 0), CHUNK):
        value, terms = _terms(
            columns, values, starts + done, ends, table, lanes, is_lane, height, width, CHUNK
        )
        total += terms
        squares += terms * terms
        lengths += value * value

    row_sums, features = tl.sum(total, 1), tl.sum(lengths, 1)
    scale = tl.where(is_mean != 0, 1 / tl.maximum(features * (features - 1) / 2, 1.0), 1.0)
    twice = tl.sum(row_sums * row_sums - tl.sum(squares, 1), 1)
    is_row, own = own < rows, own.to(tl.int64)
    tl.store(pairs + own * tl.num_programs(1) + output, twice / 2 * scale, is_row)
    tl.store(sums + own[:, None] * width + lanes[None, :], row_sums, is_row[:, None] & is_lane)
    tl.store(scales + own, scale, is_row & (output == 0))


@kernel
def pooled_gradient(
    offsets: Tensor,
    columns: Tensor,
    values: Tensor,
    table: Tensor,
    sums: Tensor,
    scales: Tensor,
    upstream: Tensor,
    new_offsets: Tensor,
    out: Tensor,
    count: Tensor,
    rows: Tensor,
    height: Tensor,
    width: Tensor,
    factors: Tensor,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Write the factors of `pool_pairs`'s gradient, in which each entry has a row of its own."""
    entries = own_entries(CHUNK)
    is_first_block = tl.program_id(1) == 0
    used = tl.minimum(entries, tl.load(offsets + rows))  # Padding stays after the last row.
    tl.store(new_offsets + entries, used, (entries <= count) & is_first_block)

    is_entry = entries < count
    row = find_rows(offsets, rows, entries)
    column = tl.load(columns + entries, is_entry, other=0)
    value = tl.load(values + entries, is_entry, other=0.0)
    in_table, mask = own_block(column, is_entry & (column >= 0) & (column < height), width, BLOCK)
    in_sums, _ = own_block(row, is_entry, width, BLOCK)
    own_term = value[:, None] * tl.load(table + in_table, mask, other=0.0)
    others = tl.load(sums + in_sums, mask, other=0.0) - own_term
    slope = tl.load(upstream + in_sums // factors, mask, other=0.0) * tl.load(scales + row)[:, None]
    places, mask = own_block(entries, is_entry, width, BLOCK)
    tl.store(out + places, slope * others, mask)
