"""Seconds to reach one test loss with logistic regression, beside SGDClassifier and Vowpal Wabbit.

    scripts/python --peers scripts/bench_convergence.py

The goal is 1% above the worst of the contenders' best losses, so that all of them reach it. Each
tries four learning rates and keeps its quickest. Only training is timed, on data that is ready in
its own format; Vowpal Wabbit reads its binary cache, in a second thread.
"""

import functools
import itertools
import math
import tempfile
import time
import timeit
from pathlib import Path

import numpy as np
import torch
from benchmarks.report import machine, print_table
from benchmarks.workload import make_data
from scipy.special import expit
from sklearn.linear_model import SGDClassifier
from sklearn.metrics import log_loss
from vowpalwabbit import Workspace

import trainer

TRAINING_ROWS, MOST_PASSES = 180_000, 3
WIDTHS = 47_236, 1_000_000
EPOCHS = [(1000, 0.1), *itertools.product(WIDTHS, (0.1, 1, 8)), (2**24, 1)]  # Widths and lengths.


def ours(x, y, rate, batch_size):
    """Like the others, it yields the seconds so far and the weights, after each pass."""
    model, marks = trainer.models.Linear(x.shape[1], 1), []

    class Timer(trainer.Callback):
        def on_evaluation(self, event):
            marks.append(
                (time.perf_counter(), model.weight.detach().numpy()[:, 0].copy(), model.bias.item())
            )

    loader = trainer.SparseLoader(trainer.SparseDataset(x, y), batch_size, shuffle=True)
    optimizer = functools.partial(
        trainer.optim.Adagrad, lr=rate, initial_accumulator_value=0.1 / batch_size**2
    )
    task = trainer.tasks.Classification()
    start = time.perf_counter()
    trainer.Trainer(model, task, optimizer, [], callbacks=[Timer()], max_epochs=MOST_PASSES).fit(
        loader
    )
    for moment, weights, bias in marks:
        yield moment - start, weights, bias


def scikit_learn(x, y, rate):
    model = SGDClassifier(
        "log_loss", alpha=1e-7, learning_rate="constant", eta0=rate, random_state=0
    )
    seconds = 0
    for _ in range(MOST_PASSES):
        start = time.perf_counter()
        model.partial_fit(x, y, classes=[0, 1])
        seconds += time.perf_counter() - start
        yield seconds, model.coef_[0], model.intercept_[0]


def write_examples(path, x, y):
    with path.open("w") as file:
        for label, start, end in zip(y, x.indptr, x.indptr[1:], strict=False):
            pairs = map(
                "{}:{:.6g}".format, x.indices[start:end].tolist(), x.data[start:end].tolist()
            )
            file.write(f"{2 * label - 1} | {' '.join(pairs)} {x.shape[1]}:1\n")


def vowpal_wabbit(path, width, rate):
    # Numeric names are not hashed, so the weights can be read back. The last one is the bias.
    options = ["--quiet", "-b", "20", "--noconstant", "--holdout_off", "--loss_function=logistic"]
    options += ["--adaptive", "-l", str(rate), "-d", str(path), "-c"]
    for passes in range(1, MOST_PASSES + 1):
        start = time.perf_counter()
        model = Workspace(arg_list=[*options, f"--passes={passes}"])
        seconds = time.perf_counter() - start
        weights = np.array([model.get_weight(index) for index in range(width + 1)])
        model.finish()
        yield seconds, weights[:-1], weights[-1]


def epoch_seconds(width, length):
    """Of a whole `fit` or `partial_fit` of one shuffled epoch, in the median of nine rounds."""
    x, y = make_data(width, int(TRAINING_ROWS / max(length, 1)), length)
    dataset, task = trainer.SparseDataset(x, y), trainer.tasks.Classification()

    def our_epoch():
        loader = trainer.SparseLoader(dataset, 256, shuffle=True)
        model = trainer.models.Linear(width, 1)
        trainer.Trainer(model, task, device_ids=[], max_epochs=1).fit(loader)

    def their_epoch():
        next(scikit_learn(x, y, rate=0.1))

    rounds = [[timeit.timeit(run, number=1) for run in (our_epoch, their_epoch)] for _ in range(10)]
    our_time, their_time = np.median(rounds[1:], axis=0)  # The first compiles the kernels.
    sizes = f"{width:,}", f"{x.nnz / len(y):.0f}"
    return *sizes, f"{our_time:.3f}", f"{their_time:.3f}", f"{their_time / our_time:.2f}x"


def race(width, folder):
    x, y = make_data(width)
    train, test = (x[:TRAINING_ROWS], y[:TRAINING_ROWS]), (x[TRAINING_ROWS:], y[TRAINING_ROWS:])
    write_examples(path := Path(folder, f"{width}.vw"), *train)
    contenders = {
        "placed-trainer, batch 256": functools.partial(ours, *train, batch_size=256),
        "placed-trainer, batch 4096": functools.partial(ours, *train, batch_size=4096),
        "SGDClassifier": functools.partial(scikit_learn, *train),
        "Vowpal Wabbit": functools.partial(vowpal_wabbit, path, width),
    }
    curves = {name: [] for name in contenders}
    for run in contenders.values():
        next(run(rate=0.1))  # Compiles kernels and fills caches.
    for rate in (0.1, 0.3, 1.0, 3.0):
        for name, run in contenders.items():
            for seconds, weights, bias in run(rate=rate):
                curves[name].append((seconds, log_loss(test[1], expit(test[0] @ weights + bias))))
    goal = 1.01 * max(min(loss for _, loss in curve) for curve in curves.values())
    for name, curve in curves.items():
        quickest = min((seconds for seconds, loss in curve if loss <= goal), default=math.inf)
        yield [
            f"{width:,}",
            name,
            f"{goal:.4f}",
            f"{quickest:.2f}",
            f"{min(loss for _, loss in curve):.4f}",
        ]


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(f"{machine()}\n")
    header = ["Features", "Row length", "placed-trainer, seconds", "SGDClassifier", "Speed-up"]
    print_table(header, [epoch_seconds(width, length) for width, length in EPOCHS])
    with tempfile.TemporaryDirectory() as scratch:
        rows = [row for width in WIDTHS for row in race(width, scratch)]
    print_table(["Features", "Contender", "Goal", "Seconds to the goal", "Best loss"], rows)
