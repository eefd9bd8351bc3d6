"""Test scores of the shipped experiments, and of the defaults, beside scikit-learn.

    scripts/python scripts/bench_scores.py DATA_FOLDER

docs/scores.md says what the folder holds. scikit-learn reads each file by its own means.
The tables go to stdout, and each candidate's cross-validated score to stderr.
"""

import json
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from statistics import mean

import sklearn
from benchmarks.public_data import prepare
from benchmarks.report import machine, print_table
from benchmarks.score_claims import SEEDS, lead, spread, verdict
from benchmarks.score_peers import describe, outputs_on_test_rows, standard_error, tune
from benchmarks.score_problems import PROBLEMS, svmlight
from benchmarks.workload import make_data
from sklearn.datasets import dump_svmlight_file
from sklearn.linear_model import LogisticRegression


def our_scores(metric: str, *overrides: str) -> list[float]:
    """The test score for each seed."""
    seeds = ",".join(map(str, SEEDS))
    with tempfile.TemporaryDirectory() as folder:
        sweep = ["-m", f"seed={seeds}", "device_ids=[]", f"hydra.sweep.dir={folder}"]
        command = [sys.executable, "-m", "trainer", *sweep, *overrides]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        paths = [Path(folder, str(job), "metrics.json") for job in range(len(SEEDS))]
        return [json.loads(path.read_text())["test"][metric] for path in paths]


def summary(scores: Sequence[float]) -> str:
    """The mean, with the range if the seed made a difference."""
    if min(scores) == max(scores):
        return f"{scores[0]:.4f}"
    return f"{mean(scores):.4f} ({min(scores):.4f} to {max(scores):.4f})"


def comparison(metric: str, ours: Sequence[float], theirs: Sequence[float]) -> list[str]:
    return [
        summary(ours),
        summary(theirs),
        f"{lead(metric, mean(ours), mean(theirs)):+.4f}",
        f"{spread(ours, theirs):.4f}",
        verdict(metric, ours, theirs),
    ]


def compare_experiments(data: Path) -> None:
    results, choices, errors = [], [], []
    for name, load in PROBLEMS.items():
        print(f"experiment={name}", file=sys.stderr)
        problem = load(data)
        metric = problem.metric
        ours = our_scores(metric.name, f"experiment={name}", f"data_dir={data}")
        for kind, candidates in problem.peers.items():
            model = tune(problem, candidates)
            outputs = outputs_on_test_rows(problem, model, SEEDS)
            theirs = [metric.function(problem.test_y, each) for each in outputs]
            results.append([f"`{name}`", metric.name, kind, *comparison(metric.name, ours, theirs)])
            choices.append([f"`{name}`", kind, len(candidates), f"`{describe(model)}`"])
            if kind == "linear":
                error = standard_error(problem, outputs[0])
                errors.append([f"`{name}`", f"{len(problem.test_y):,}", f"{error:.4f}"])
    columns = ["placed-trainer", "scikit-learn", "Lead", "Spread", "We are"]
    print_table(["`experiment=`", "Test metric", "Peer", *columns], results)
    print_table(["`experiment=`", "Test rows", "Standard error"], errors)
    print_table(["`experiment=`", "Peer", "Candidates", "Chosen"], choices)


def untuned_files(data: Path) -> dict[str, tuple[str, str]]:
    lines = (data / "a9a/a9a").read_text().splitlines(keepends=True)
    (data / "a9a/2000").write_text("".join(lines[:2000]))
    x, y = make_data(47_236, rows=60_000)
    parts = {"2000": slice(2000), "50000": slice(50_000), "test": slice(50_000, None)}
    for name, rows in parts.items():
        dump_svmlight_file(x[rows], y[rows], str(data / f"synthetic.{name}"), zero_based=False)
    return {
        "a9a, first 2,000 rows": ("a9a/2000", "a9a/a9a.t"),
        "a9a, 32,561 rows": ("a9a/a9a", "a9a/a9a.t"),
        "agaricus, 6,513 rows": ("agaricus/agaricus.txt.train", "agaricus/agaricus.txt.test"),
        "news20 raw counts, 2,000 rows": ("news20/news20-multiclass.gz", "news20/news20.t.dat"),
        "Synthetic text-like, 2,000 rows": ("synthetic.2000", "synthetic.test"),
        "Synthetic text-like, 50,000 rows": ("synthetic.50000", "synthetic.test"),
    }


def compare_defaults(data: Path) -> None:
    results = []
    for name, (train, test) in untuned_files(data).items():
        files = f"data.train={data / train}", f"data.test={data / test}"
        ours = our_scores("accuracy", "data=libsvm", *files)
        x, y, test_x, test_y = svmlight(data / train, data / test)
        # L-BFGS draws no random numbers, so one fit stands for every seed.
        model = LogisticRegression(tol=1e-6, max_iter=2000).fit(x, y)
        results.append([name, *comparison("accuracy", ours, [model.score(test_x, test_y)])])
    columns = ["placed-trainer accuracy", "`LogisticRegression()`", "Lead", "Spread", "We are"]
    print_table(["No tuning flag", *columns], results)


def main(data: Path) -> None:
    # An MLP whose number of epochs is being searched is meant to stop before it converges.
    warnings.filterwarnings("ignore", "Stochastic Optimizer: Maximum iterations")
    print(f"{machine()}, scikit-learn {sklearn.__version__}\n")
    compare_experiments(data)
    compare_defaults(data)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        main(prepare(sys.argv[1], scratch))
