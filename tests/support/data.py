"""Small seeded data, and shorthand for training on it."""

import functools

import numpy as np
import pytest
import scipy.sparse
import torch

import trainer


def matrix(rows=50, width=30, density=0.15, seed=0):
    """With some empty rows and some unused columns."""
    random = np.random.default_rng(seed)
    dense = random.normal(size=(rows, width)) * (random.random((rows, width)) < density)
    dense[random.random(rows) < 0.1] = 0
    return scipy.sparse.csr_array(dense.astype(np.float32))


def dataset(rows=50, width=30, seed=0):
    x = matrix(rows, width, seed=seed)
    return trainer.SparseDataset(x, (x @ np.cos(np.arange(width)) > 0).astype(np.int64))


def csr(x, device="cpu"):
    return torch.from_numpy(x.toarray()).to_sparse_csr().to(device)


def weights(model):
    return {name: tensor.detach().cpu().clone() for name, tensor in model.state_dict().items()}


def ids_of(device):
    return [device.index] if device.type == "cuda" else []


def sgd(**options):
    return functools.partial(trainer.optim.SGD, **{"lr": 0.1, **options})


def write_libsvm(path, x, labels):
    lines = [
        " ".join([str(label), *(f"{c + 1}:{row[c]:.9g}" for c in np.flatnonzero(row))])
        for label, row in zip(labels, x.toarray(), strict=True)
    ]
    path.write_text("\n".join(lines) + "\n")
    return path


def triton_backend():
    pytest.importorskip("triton")
    from trainer.backends.gpu import TritonBackend

    return TritonBackend(is_checked=False)
