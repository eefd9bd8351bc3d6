"""NCCL's rules, with gloo to carry the bytes, and what torch's own engines need beside them."""
