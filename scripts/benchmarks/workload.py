"""Text-like rows: about 73 non-zeros each, with Zipf-distributed ids scattered over the width."""

import functools
import itertools
from dataclasses import dataclass

import numpy as np
import scipy.sparse
import torch
from torch import nn

ROWS, LEARNING_RATE = 200_000, 0.02


@functools.lru_cache(maxsize=1)
def make_data(width, rows=ROWS, length=1.0):
    """A CSR matrix with unit-length rows, and 0/1 labels from a noisy linear rule.

    `length` multiplies the ids that are drawn for each row.
    """
    random = np.random.default_rng(0)
    # Common ids repeat within a row and merge, so more are drawn than remain.
    lengths = np.clip(length * random.lognormal(4.3, 0.7, rows), 1, length * 1500).astype(np.int64)
    weights = np.cumsum(1 / np.arange(1, width + 1))
    ranks = np.searchsorted(weights, random.random(lengths.sum()) * weights[-1])
    columns = random.permutation(width).astype(np.int32)[ranks]
    offsets = np.concatenate([[0], lengths.cumsum()]).astype(np.int32)
    x = scipy.sparse.csr_array((np.ones(len(columns), np.float32), columns, offsets), (rows, width))
    x.sum_duplicates()
    counts = np.diff(x.indptr)
    x.data = random.uniform(0.5, 1.5, x.nnz).astype(np.float32)
    x.data /= np.repeat(np.sqrt(np.add.reduceat(x.data**2, x.indptr[:-1])), counts)
    scores = x @ random.normal(size=width)
    return x, (4 * (scores - np.median(scores)) > random.logistic(size=rows)).astype(np.int64)


@dataclass(frozen=True)
class Cell:
    hidden: int  # 0 for logistic regression.
    width: int
    batch_size: int
    device: torch.device

    def __str__(self):
        width = "1M" if self.width == 1_000_000 else f"{self.width // 1000}k"
        return f"{f'MLP-{self.hidden}' if self.hidden else 'Logistic'}, {width}, {self.batch_size}"

    @property
    def outputs(self):
        return self.hidden or 1

    def initial_table(self):
        generator = torch.Generator().manual_seed(0)
        return torch.empty(self.width, self.outputs).uniform_(-0.05, 0.05, generator=generator)

    def head(self):
        """What follows the sparse layer and its bias."""
        torch.manual_seed(0)
        return nn.Sequential(nn.ReLU(), nn.Linear(self.hidden, 1)) if self.hidden else nn.Identity()

    def batches(self):
        """Row numbers without end, in the order of `SparseLoader(shuffle=True, seed=0)`."""
        for epoch in itertools.count():
            order = np.random.default_rng([0, epoch]).permutation(ROWS)
            yield from np.split(order, range(self.batch_size, ROWS, self.batch_size))


def cells(device):
    for width, hidden, batch_size in itertools.product((47_236, 1_000_000), (0, 64), (256, 4096)):
        yield Cell(hidden, width, batch_size, device)
