"""Sparse tensors, datasets, loaders and layers."""

from trainer.batches import Shards
from trainer.sparse.dataset import SparseDataset, SparseRows
from trainer.sparse.fields import FieldEmbedding
from trainer.sparse.linear import SparseLinear
from trainer.sparse.loader import SparseLoader
from trainer.sparse.tensors import sparse_tensor

__all__ = [
    "FieldEmbedding",
    "Shards",
    "SparseDataset",
    "SparseLinear",
    "SparseLoader",
    "SparseRows",
    "sparse_tensor",
]
