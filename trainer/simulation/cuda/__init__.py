"""Stand-ins for `torch.cuda`: devices, streams, generators, and launching Triton's kernels."""
