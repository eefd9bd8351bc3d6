"""NCCL's rules over gloo, and what torch's distributed engines need to run on them."""
