"""Where CUDA's kernels differ from the CPU's: what they refuse, and what only they compute."""
