"""A training step of DeepFM with a million ids, beside DeepCTR-Torch's.

    scripts/python --peers scripts/bench_deepfm.py

Both have 26 fields, 16 factors, two layers of 256 and Adagrad, and take the same rows from memory.
"""

import bisect
import contextlib
import functools
import io
import sys
import time
import types
import warnings
from statistics import median

import numpy as np
import scipy.sparse
import torch
from benchmarks.click_log import CARDINALITIES, CATEGORIES, zipf
from benchmarks.report import machine, print_table

import trainer

IDS, FACTORS, HIDDEN, DROPOUT, LEARNING_RATE = 1_000_000, 16, (256, 256), 0.3, 0.02
ROWS = {256: 25_600, 4096: 81_920}  # For each batch size.
ROUNDS = 3


def field_sizes() -> list[int]:
    """Criteo's, with the largest cut down until there are a million ids in all."""
    most = bisect.bisect_left(range(IDS), IDS, key=lambda n: np.minimum(CARDINALITIES, n).sum())
    return np.minimum(CARDINALITIES, most).tolist()


class Ours:
    def __init__(self, fields: list[int], ids: np.ndarray, y: np.ndarray, batch_size: int) -> None:
        columns = (ids + np.cumsum([0, *fields[:-1]])).ravel()
        offsets = np.arange(0, ids.size + 1, len(fields))
        x = scipy.sparse.csr_array((np.ones(ids.size), columns, offsets), (len(ids), sum(fields)))
        self.loader = trainer.SparseLoader(trainer.SparseDataset(x, y), batch_size, shuffle=True)
        self.model = trainer.models.DeepFM(fields, 1, FACTORS, HIDDEN, DROPOUT)

    def epoch(self) -> None:
        optimizer = functools.partial(trainer.optim.Adagrad, lr=LEARNING_RATE)
        task = trainer.tasks.Classification()
        trainer.Trainer(self.model, task, optimizer, [], max_epochs=1).fit(self.loader)


class DeepCTR:
    """With its penalties off, since they read every row of the tables in each step."""

    is_sparse = False

    def __init__(self, fields: list[int], ids: np.ndarray, y: np.ndarray, batch_size: int) -> None:
        # Importing it would otherwise ask the package index for its latest version.
        utils = sys.modules.setdefault("deepctr_torch.utils", types.ModuleType("utils"))
        utils.check_version = lambda version: None
        from deepctr_torch.inputs import SparseFeat
        from deepctr_torch.models import DeepFM

        columns = [SparseFeat(*each, FACTORS) for each in zip(CATEGORIES, fields, strict=True)]
        settings = {"l2_reg_linear": 0, "l2_reg_embedding": 0, "dnn_dropout": DROPOUT}
        self.model = DeepFM(columns, columns, dnn_hidden_units=HIDDEN, **settings)
        for module in self.model.modules():
            if isinstance(module, torch.nn.Embedding):
                module.sparse = self.is_sparse
        optimizer = torch.optim.Adagrad(self.model.parameters(), LEARNING_RATE)
        self.model.compile(optimizer, "binary_crossentropy")
        self.ids, self.y, self.batch_size = ids, y, batch_size

    def epoch(self) -> None:
        x = dict(zip(CATEGORIES, self.ids.T, strict=True))
        with contextlib.redirect_stdout(io.StringIO()):
            self.model.fit(x, self.y, self.batch_size, verbose=0)


class SparseDeepCTR(DeepCTR):
    """It has no option for sparse gradients, but its tables can be switched to them."""

    is_sparse = True


WAYS = {"placed-trainer": Ours, "DeepCTR-Torch": DeepCTR, "The same, made sparse": SparseDeepCTR}


def make_rows(fields: list[int], rows: int) -> tuple[np.ndarray, np.ndarray]:
    random = np.random.default_rng(0)
    ids = np.stack([zipf(random, size, rows) for size in fields], axis=1)
    return ids, (random.random(rows) < 0.25).astype(np.int64)


def step_times(fields: list[int], batch_size: int) -> list[float]:
    rows = ROWS[batch_size]
    ids, y = make_rows(fields, rows)
    ways = [way(fields, ids, y, batch_size) for way in WAYS.values()]
    times = [[] for _ in ways]
    for _ in range(1 + ROUNDS):  # The first warms up.
        for way, own in zip(ways, times, strict=True):
            start = time.perf_counter()
            way.epoch()
            own.append((time.perf_counter() - start) * batch_size / rows)
    return [median(own[1:]) for own in times]


def main() -> None:
    warnings.filterwarnings("ignore", "Sparse")
    torch.set_num_threads(1)
    fields = field_sizes()
    print(f"{machine()}; {sum(fields):,} ids.\n")
    rows = []
    for batch_size in ROWS:
        ours, *theirs = step_times(fields, batch_size)
        others = (f"{1000 * each:.1f} ({each / ours:.1f}x)" for each in theirs)
        rows.append([batch_size, f"{1000 * ours:.1f}", *others])
    print_table(["Batch", *(f"{name}, ms" for name in WAYS)], rows)


if __name__ == "__main__":
    main()
