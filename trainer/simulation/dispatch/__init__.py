"""Intercepting torch's functions and operators, and holding them to CUDA's rules of placement."""
