"""Compiling a kernel with numba."""

from collections.abc import Callable
from typing import Any

import numba


def kernel(function: Callable[..., Any]) -> Any:
    try:
        return numba.njit(function, cache=True, nogil=True, error_model="numpy")
    except RuntimeError:  # numba found no folder that it can write its cache to.
        return numba.njit(function, nogil=True, error_model="numpy")
