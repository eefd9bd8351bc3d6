"""Files in, datasets out. What a reader learns from the training file goes in the checkpoint."""

from trainer.readers.base import Reader
from trainer.readers.libsvm import LibsvmReader, read_libsvm

__all__ = ["LibsvmReader", "Reader", "read_libsvm"]
