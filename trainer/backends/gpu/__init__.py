"""Triton kernels for NVIDIA GPUs. Only a run that asks for them imports this."""

from trainer.backends.gpu.backend import TritonBackend

__all__ = ["TritonBackend"]
