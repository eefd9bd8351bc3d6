"""Compiling a kernel with numba."""

from collections.abc import Callable
from typing import Any

import numba

_njit: Any = numba.njit  # Its annotations lack some of its options.


def kernel(function: Callable[..., Any], **options: Any) -> Any:
    try:
        return _njit(function, cache=True, nogil=True, error_model="numpy", **options)
    except RuntimeError:  # numba found no folder that it can write its cache to.
        return _njit(function, nogil=True, error_model="numpy", **options)


def kernel_without_allocation(function: Callable[..., Any]) -> Any:
    """Compile a kernel that makes no array, and so need not count references to its arguments."""
    return kernel(function, _nrt=False)


def inlined(function: Callable[..., Any]) -> Any:
    """Compile a part of a kernel into its caller, at no cost for the call. It makes no array."""
    wrappers = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}  # They take time to compile.
    return _njit(function, forceinline=True, error_model="numpy", _nrt=False, **wrappers)
