"""The Triton kernel that builds a batch from a matrix that is kept on the GPU."""

import triton.language as tl

from trainer.backends.gpu.common import Tensor, find_rows, kernel, own_entries


@kernel
def gather_rows(
    plan: Tensor,
    stored_columns: Tensor,
    stored_values: Tensor,
    offsets: Tensor,
    columns: Tensor,
    values: Tensor,
    count: Tensor,
    rows: Tensor,
    CHUNK: tl.constexpr,
) -> None:
    """`plan` has the batch's offsets, and then how much later each row lies in the store."""
    entries = own_entries(CHUNK)
    is_offset = entries <= rows
    tl.store(offsets + entries, tl.load(plan + entries, is_offset).to(tl.int32), is_offset)

    is_entry = entries < count
    shifts = plan + rows + 1
    stored = entries + tl.load(shifts + find_rows(plan, rows, entries), is_entry, other=0)
    tl.store(columns + entries, tl.load(stored_columns + stored, is_entry), is_entry)
    tl.store(values + entries, tl.load(stored_values + stored, is_entry), is_entry)
