"""Triton kernels that add up `factors[i] * dense[sources[i]]` over each run of equal, sorted keys.

In a table's gradient the keys are the table's rows, and one may be in every row of the batch. So
every program takes one chunk of entries, however long the runs are. A first kernel stores each
chunk's tail: the sum for its last key. A second sums within each chunk, and adds earlier tails to a
run that ends there. Nothing is added atomically, so the order of every sum is fixed.
"""

import triton
import triton.language as tl

from trainer.backends.gpu.common import Tensor, find_rows, kernel, own_block, own_entries

_MOST_DOUBLINGS = tl.constexpr(10)


@triton.jit
def _terms(
    source: Tensor,
    factor: Tensor,
    is_wanted: Tensor,
    dense: Tensor,
    height: Tensor,
    width: Tensor,
    BLOCK: tl.constexpr,
) -> Tensor:
    """A source outside `dense` gives NaN, as to report it the host would have to wait."""
    is_inside = (source >= 0) & (source < height)
    places, mask = own_block(source, is_wanted & is_inside, width, BLOCK)
    factor = tl.where(is_wanted, tl.where(is_inside, factor, float("nan")), 0.0)
    return factor[:, None] * tl.load(dense + places, mask, other=0.0)


@triton.jit
def _store_tail(tails: Tensor, terms: Tensor, width: Tensor, BLOCK: tl.constexpr) -> None:
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    places = tl.program_id(0).to(tl.int64) * width + columns
    tl.store(tails + places, tl.sum(terms, 0), columns < width)


@kernel
def start_gradient(
    offsets: Tensor,
    keys: Tensor,
    order: Tensor,
    values: Tensor,
    dense: Tensor,
    sources: Tensor,
    factors: Tensor,
    tails: Tensor,
    count: Tensor,
    rows: Tensor,
    width: Tensor,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Fill `sources`, `factors` and `tails`. `order` has sorted the batch's columns into `keys`."""
    entries = own_entries(CHUNK)
    is_entry = entries < count
    unsorted = tl.load(order + entries, is_entry, other=0)
    source = find_rows(offsets, rows, unsorted)
    factor = tl.load(values + unsorted)
    if tl.program_id(1) == 0:
        tl.store(sources + entries, source, is_entry)
        tl.store(factors + entries, factor, is_entry)

    key = tl.load(keys + entries, is_entry, other=0)
    is_tail = is_entry & (key == tl.max(key, 0))
    _store_tail(tails, _terms(source, factor, is_tail, dense, rows, width, BLOCK), width, BLOCK)


@triton.jit
def _scan(terms: Tensor, keys: Tensor, key: Tensor, count: Tensor, CHUNK: tl.constexpr) -> Tensor:
    """Running sums that start again with each key, made by doubling the distance covered."""
    entries, lanes = own_entries(CHUNK), tl.arange(0, CHUNK)
    for level in tl.static_range(_MOST_DOUBLINGS):
        if (1 << level) < CHUNK:
            is_near = (lanes >= (1 << level)) & (entries < count)
            is_same = is_near & (tl.load(keys + entries - (1 << level), is_near, other=0) == key)
            earlier = tl.broadcast_to(tl.maximum(lanes - (1 << level), 0)[:, None], terms.shape)
            terms += tl.where(is_same[:, None], tl.gather(terms, earlier, 0), 0.0)
    return terms


@triton.jit
def _ends_with(keys: Tensor, chunks: Tensor, key: Tensor, CHUNK: tl.constexpr) -> Tensor:
    last_keys = tl.load(keys + (chunks + 1) * CHUNK - 1, chunks >= 0, other=0)
    return (chunks >= 0) & (last_keys == key)


@triton.jit
def _sum_tails(
    keys: Tensor,
    tails: Tensor,
    key: Tensor,
    is_wanted: Tensor,
    width: Tensor,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> Tensor:
    """The sum for one key over all earlier chunks, of which it reads `CHUNK` at a time."""
    previous = tl.program_id(0) - 1
    reach = 0
    while is_wanted & _ends_with(keys, previous - reach, key, CHUNK):
        reach += CHUNK
    total = tl.full([CHUNK, BLOCK], 0.0, tl.float32)
    for skipped in range(0, reach, CHUNK):
        chunks = previous - skipped - tl.arange(0, CHUNK)
        places, mask = own_block(chunks, _ends_with(keys, chunks, key, CHUNK), width, BLOCK)
        total += tl.load(tails + places, mask, other=0.0)
    return tl.sum(total, 0)


@triton.jit
def sum_runs(
    keys: Tensor,
    sources: Tensor,
    factors: Tensor,
    dense: Tensor,
    tails: Tensor,
    count: Tensor,
    rows: Tensor,
    height: Tensor,
    width: Tensor,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[Tensor, Tensor, Tensor]:
    """The sums of the runs that end in this chunk, with their places among `height` rows, and a
    mask. `dense` has `rows` rows.
    """
    entries = own_entries(CHUNK)
    is_entry, has_next = entries < count, entries + 1 < count
    key = tl.load(keys + entries, is_entry, other=-1)
    is_end = (key != tl.load(keys + entries + 1, has_next, other=-1)) & (key >= 0) & (key < height)

    source = tl.load(sources + entries, is_entry, other=0)
    factor = tl.load(factors + entries, is_entry, other=0.0)
    terms = _terms(source, factor, is_entry, dense, rows, width, BLOCK)
    sums = _scan(terms, keys, key, count, CHUNK)

    first_key = tl.load(keys + tl.program_id(0) * CHUNK)
    is_first = key == first_key
    first_ends = tl.max((is_first & is_end).to(tl.int32), 0) == 1
    earlier = _sum_tails(keys, tails, first_key, first_ends, width, CHUNK, BLOCK)
    sums += tl.where(is_first[:, None], earlier[None, :], 0.0)
    places, mask = own_block(key, is_end, width, BLOCK)
    return sums, places, mask


@kernel
def store_sums(
    keys: Tensor,
    sources: Tensor,
    factors: Tensor,
    dense: Tensor,
    tails: Tensor,
    out: Tensor,
    count: Tensor,
    rows: Tensor,
    height: Tensor,
    width: Tensor,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    sums, places, mask = sum_runs(
        keys, sources, factors, dense, tails, count, rows, height, width, CHUNK, BLOCK
    )
    tl.store(out + places, sums, mask)
