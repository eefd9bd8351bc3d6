"""The CPU's kernels, compiled by numba."""

from trainer.backends.cpu.backend import NumbaBackend

__all__ = ["NumbaBackend"]
