"""Files in, datasets out. What a reader learns from the training file goes in the checkpoint."""

from trainer.readers.base import Reader
from trainer.readers.libsvm import LibsvmReader, read_libsvm
from trainer.readers.matrix import MatrixReader
from trainer.readers.synthetic import Synthetic
from trainer.readers.table import TableReader
from trainer.readers.torch_data import DatasetLoader, TorchData

__all__ = [
    "DatasetLoader",
    "LibsvmReader",
    "MatrixReader",
    "Reader",
    "Synthetic",
    "TableReader",
    "TorchData",
    "read_libsvm",
]
