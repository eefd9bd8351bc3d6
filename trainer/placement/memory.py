"""Memory for tensors whose rows are read at random."""

import ctypes
import mmap

from torch import Tensor

_HUGE_PAGE = 2 << 20


def prefer_huge_pages(untouched: Tensor) -> Tensor:
    """Ask Linux for 2 MB pages. With small ones, each scattered row costs a page-table walk."""
    if untouched.is_cpu and untouched.nbytes >= _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -untouched.data_ptr() % mmap.PAGESIZE
        start = ctypes.c_void_p(untouched.data_ptr() + skipped)
        length = ctypes.c_size_t(untouched.nbytes - skipped)
        ctypes.CDLL(None).madvise(start, length, mmap.MADV_HUGEPAGE)
    return untouched
