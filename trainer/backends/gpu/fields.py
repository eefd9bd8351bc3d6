"""The Triton kernels for rows that are made of fields."""

import triton
import triton.language as tl

from trainer.backends.gpu.common import Tensor, count_below, find_rows, kernel, own_entries


@kernel
def number_cells(
    offsets: Tensor,
    columns: Tensor,
    starts: Tensor,
    cells: Tensor,
    count: Tensor,
    rows: Tensor,
    fields: Tensor,
    CHUNK: tl.constexpr,
) -> None:
    """Give each entry the number of its row and field. Padding comes after all of those."""
    entries = own_entries(CHUNK)
    column = tl.load(columns + entries, entries < count, other=0)
    cell = find_rows(offsets, rows, entries) * fields + count_below(starts, fields - 1, column + 1)
    is_used = entries < tl.load(offsets + rows)
    tl.store(cells + entries, tl.where(is_used, cell, rows * fields), entries < count)


@kernel
def arrange_cells(
    cells: Tensor,
    order: Tensor,
    columns: Tensor,
    values: Tensor,
    new_offsets: Tensor,
    new_columns: Tensor,
    new_values: Tensor,
    count: Tensor,
    rows: Tensor,
    CHUNK: tl.constexpr,
) -> None:
    """Write a matrix with a row for each cell. `order` has sorted the entries by their `cells`."""
    own = own_entries(CHUNK)
    tl.store(new_offsets + own, count_below(cells, count, own), own <= rows)
    is_entry = own < count
    unsorted = tl.load(order + own, is_entry, other=0)
    tl.store(new_columns + own, tl.load(columns + unsorted, is_entry), is_entry)
    tl.store(new_values + own, tl.load(values + unsorted, is_entry), is_entry)


@triton.jit
def _first_vectors(
    own: Tensor, is_row: Tensor, lanes: Tensor, fields: Tensor, width: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the places of some lanes of each row's first vector, and the mask for them."""
    places = own[:, None] * fields * width + lanes[None, :]
    return places, is_row[:, None] & (lanes < width)[None, :]


@kernel
def sum_pairs(
    dense: Tensor,
    out: Tensor,
    scale: Tensor,
    is_total: Tensor,
    rows: Tensor,
    fields: Tensor,
    width: Tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    own = own_entries(ROWS).to(tl.int64)
    over_lanes = tl.full([ROWS], 0.0, tl.float32)
    for first_lane in range(0, width, BLOCK):
        lanes = first_lane + tl.arange(0, BLOCK)
        places, mask = _first_vectors(own, own < rows, lanes, fields, width)
        total = tl.full([ROWS, BLOCK], 0.0, tl.float32)
        pairs = tl.full([ROWS, BLOCK], 0.0, tl.float32)
        for field in range(fields):
            vector = tl.load(dense + places + field * width, mask, other=0.0)
            pairs += total * vector
            total += vector
        tl.store(out + own[:, None] * width + lanes[None, :], scale * pairs, mask & (is_total == 0))
        over_lanes += tl.sum(pairs, 1)
    tl.store(out + own, scale * over_lanes, (own < rows) & (is_total != 0))


@kernel
def add_pair_gradient(
    dense: Tensor,
    upstream: Tensor,
    other: Tensor,
    out: Tensor,
    scale: Tensor,
    is_total: Tensor,
    rows: Tensor,
    fields: Tensor,
    width: Tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    own, lanes = own_entries(ROWS).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    places, mask = _first_vectors(own, own < rows, lanes, fields, width)
    total = tl.full([ROWS, BLOCK], 0.0, tl.float32)
    for field in range(fields):
        total += tl.load(dense + places + field * width, mask, other=0.0)
    in_upstream = tl.where(is_total != 0, own[:, None], own[:, None] * width + lanes[None, :])
    factor = scale * tl.load(upstream + in_upstream, mask, other=0.0)
    for field in range(fields):
        at = places + field * width
        others = total - tl.load(dense + at, mask, other=0.0)
        tl.store(out + at, tl.load(other + at, mask, other=0.0) + factor * others, mask)
