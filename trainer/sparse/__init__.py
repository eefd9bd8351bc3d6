"""Sparse tensors, datasets, loaders and layers."""

from trainer.sparse.dataset import SparseDataset, SparseRows

__all__ = ["SparseDataset", "SparseRows"]
