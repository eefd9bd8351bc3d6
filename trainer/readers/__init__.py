"""Files in, datasets out. What a reader learns from the training file goes in the checkpoint."""

from trainer.readers.base import Reader
from trainer.readers.libsvm import LibsvmReader, read_libsvm
from trainer.readers.matrix import MatrixReader
from trainer.readers.table import TableReader

__all__ = ["LibsvmReader", "MatrixReader", "Reader", "TableReader", "read_libsvm"]
