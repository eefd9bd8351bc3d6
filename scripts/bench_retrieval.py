"""task=retrieval beside Omikuji, implicit's ALS and its own full softmax, and its step's time.

    scripts/python --peers scripts/bench_retrieval.py labels
    scripts/python --peers scripts/bench_retrieval.py steps
    scripts/python --peers scripts/bench_retrieval.py bibtex DATA_FOLDER
    scripts/python --peers scripts/bench_retrieval.py movielens FOLDER_WITH_ML_100K_INTER

Everything runs on one thread. To choose settings for labels or movielens, add --part val, which
scores validation rows, and --set KEY=VALUE for ours or --omikuji-c C. ALS is tuned at every run.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
import pandas as pd
import scipy.sparse
import threadpoolctl
import torch
from bench_scores import our_scores, summary
from benchmarks import many_labels, plays
from benchmarks.report import machine, print_table
from benchmarks.score_claims import SEEDS

from trainer import Callback, SparseDataset, SparseLoader, Trainer, load_model
from trainer.models import TwoTower
from trainer.tasks import Retrieval

RETRIEVAL = "task=retrieval", "model=two_tower"
ROWS = {"train": slice(200_000), "val": slice(200_000, 205_000), "test": slice(205_000, 215_000)}


def command(folder: Path, *overrides: str) -> float:
    """Run the trainer into that folder, and return the seconds from its start to its exit."""
    arguments = "-m", "trainer", "device_ids=[]", f"hydra.run.dir={folder}", *overrides
    began = time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - began


def omikuji_row(train: Path, x, y, trees: int, c: float) -> tuple[str, float, float]:
    import omikuji

    settings = omikuji.Model.default_hyper_param()
    settings.n_trees, settings.linear_c = trees, c
    began = time.perf_counter()
    model = omikuji.Model.train_on_data(str(train), settings, n_threads=1)
    seconds, x = time.perf_counter() - began, x.tolil()
    rows = (list(zip(*row, strict=True)) for row in zip(x.rows, x.data, strict=True))
    best = [model.predict(row, top_k=1)[0][0] for row in rows]
    return f"Omikuji, {trees} tree(s)", y[np.arange(len(best)), best].mean(), seconds


def labels(arguments: argparse.Namespace, scratch: Path) -> None:
    """Both sides are timed from the text file to a trained model."""
    x, y = many_labels.documents(ROWS["test"].stop, 100_000)
    train, held = scratch / "train.txt", scratch / "held.txt"
    for path, rows in ((train, ROWS["train"]), (held, ROWS[arguments.part])):
        many_labels.write(path, x[rows], y[rows])
    files = f"data.train={train}", "data.test=null"
    seconds = command(scratch / "run", "experiment=many_labels", *files, *arguments.set)
    command(scratch / "scored", "mode=evaluate", f"checkpoint={scratch}/run", f"data.test={held}")
    metrics = json.loads((scratch / "scored/metrics.json").read_text())["test"]
    results = [("`experiment=many_labels`", metrics["precision_at_1"], seconds)]
    x, y = x[ROWS[arguments.part]], y[ROWS[arguments.part]]
    results += [omikuji_row(train, x, y, trees, arguments.omikuji_c) for trees in arguments.trees]
    rows = [[name, f"{p:.4f}", f"{own:.1f}", f"{seconds / own:.2f}"] for name, p, own in results]
    print_table(["Model", "P@1", "Seconds", "Our time over its"], rows)


class StepTimes(Callback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_step(self, event: object) -> None:
        self.times.append(time.perf_counter())


def steps(arguments: argparse.Namespace, scratch: Path) -> None:
    """Time the default model and task. The sizes take turns, so that all meet the same noise."""
    times: dict[int, list[float]] = {10_000: [], 100_000: [], 1_000_000: []}
    for _, count in itertools.product(range(3), times):
        data, clock = SparseDataset(*many_labels.documents(50_000, count)), StepTimes()
        model = TwoTower(many_labels.WORDS, count)
        run = Trainer(model, Retrieval(), device_ids=[], callbacks=[clock], max_steps=120)
        run.fit(SparseLoader(data, shuffle=True))
        times[count] += np.diff(clock.times[20:]).tolist()
    medians = {count: median(each) for count, each in times.items()}
    rows = [[f"{n:,}", f"{1e3 * t:.2f}", f"{t / medians[10_000]:.2f}"] for n, t in medians.items()]
    print_table(["Labels", "A step, ms", "Over that of 10,000"], rows)


def bibtex(arguments: argparse.Namespace, scratch: Path) -> None:
    files = [f"data.{p}={arguments.data}/bibtex/{p}.txt.gz" for p in ("train", "test")]
    settings = "model.width=256", "model.scale=8", "model.dropout=0.5", "trainer.max_epochs=8"
    run = "data=libsvm", *files, "data.val_fraction=0", *RETRIEVAL, *settings, *arguments.set
    rows = [
        [negatives, summary(our_scores("precision_at_1", *run, f"task.negatives={negatives}"))]
        for negatives in (159, 32)
    ]
    print_table(["Negatives, of 159 labels", "P@1"], rows)


def als_ndcg(train: pd.DataFrame, held: pd.DataFrame, seed: int, *settings: float) -> float:
    from implicit.cpu.als import AlternatingLeastSquares

    seen = scipy.sparse.csr_matrix((np.ones(len(train), np.float32), (train.user, train.item)))
    model = AlternatingLeastSquares(*settings, num_threads=1, random_state=seed)
    model.fit(seen, show_progress=False)
    users = held.user.to_numpy()
    return plays.ndcg(model.recommend(users, seen[users], N=10)[0], held)


def movielens(arguments: argparse.Namespace, scratch: Path) -> None:
    train, held = plays.split(arguments.data, arguments.part)
    train.to_csv(scratch / "train.csv", index=False)
    tuning = plays.split(arguments.data, "val")
    grid = itertools.product((16, 32, 64, 128), (1, 10, 30), (1, 3))
    best = max(grid, key=lambda settings: als_ndcg(*tuning, 0, *settings))
    name = "ALS: {} factors, regularization {}, alpha {}".format(*best)
    rows = [[name, summary([als_ndcg(train, held, seed, *best) for seed in SEEDS])]]

    ours = {
        "The defaults": ["data=table", "data.label=item", "data.roles={user:id}", *RETRIEVAL],
        "`experiment=movielens`": ["experiment=movielens", "data.test=null"],
    }
    seen = plays.seen_items(train, held)
    for number, (name, settings) in enumerate(ours.items()):
        scores = []
        for seed in SEEDS:
            folder, file = scratch / f"{number}-{seed}", f"data.train={scratch}/train.csv"
            command(folder, *settings, file, f"seed={seed}", *arguments.set)
            lists = load_model(folder).top(held[["user"]], k=10, exclude=seen).labels
            scores.append(plays.ndcg(lists, held))
        rows.append([name, summary(scores)])
    print_table(["Model", "NDCG at 10"], rows)


def main() -> None:
    cases = {each.__name__: each for each in (labels, steps, bibtex, movielens)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("case", choices=cases)
    parser.add_argument("data", type=Path, nargs="?")
    parser.add_argument("--part", choices=("val", "test"), default="test")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--trees", type=int, nargs="*", default=[1, 3])
    parser.add_argument("--omikuji-c", type=float, default=1.0)
    arguments = parser.parse_args()
    if arguments.case in ("bibtex", "movielens") and arguments.data is None:
        parser.error(f"{arguments.case} needs the data's folder")
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch, threadpoolctl.threadpool_limits(1):
        os.environ["TRAINER_CACHE"] = f"{scratch}/cache"  # So that our time includes the parsing.
        print(f"{machine()}\n")
        cases[arguments.case](arguments, Path(scratch))


if __name__ == "__main__":
    main()
