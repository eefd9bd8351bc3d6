"""Test scores of the shipped experiments, and of the defaults, beside scikit-learn.

    scripts/python scripts/bench_scores.py DATA_FOLDER

docs/scores.md says what the folder holds. scikit-learn reads each file by its own means.
"""

import csv
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from benchmarks.public_data import prepare
from benchmarks.report import machine, print_table
from benchmarks.workload import make_data
from sklearn.compose import make_column_transformer
from sklearn.datasets import dump_svmlight_file, load_svmlight_files
from sklearn.feature_extraction.text import TfidfTransformer, TfidfVectorizer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import roc_auc_score, root_mean_squared_error
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MultiLabelBinarizer, OneHotEncoder, StandardScaler

ADULT_NUMBERS = [0, 2, 4, 10, 11, 12]


def logistic(c=1.0):
    return LogisticRegression(C=c, tol=1e-6, max_iter=2000)


def svmlight(*paths, **options):
    x, y, test_x, test_y = load_svmlight_files(paths, **options)
    for matrix in (x, test_x):  # Most of scikit-learn's solvers take only 32-bit indices.
        matrix.indices, matrix.indptr = matrix.indices.astype("i4"), matrix.indptr.astype("i4")
    return x, y, test_x, test_y


def accuracy(model, x, y, test_x, test_y):
    return model.fit(x, y).score(test_x, test_y)


def table(path):
    with path.open(newline="", encoding="utf-8") as file:
        return np.array(
            [row for row in csv.reader(file, skipinitialspace=True) if row], dtype=object
        )


def a9a(data):
    return accuracy(logistic(), *svmlight(data / "a9a/a9a", data / "a9a/a9a.t"))


def news20(data):
    parts = svmlight(data / "news20/news20-multiclass.gz", data / "news20/news20.t.dat")
    return accuracy(make_pipeline(TfidfTransformer(), logistic(10)), *parts)


def bibtex(data):
    paths = data / "bibtex/train.txt.gz", data / "bibtex/test.txt.gz"
    options = {"multilabel": True, "zero_based": True, "n_features": 1836}
    x, y, test_x, test_y = svmlight(*paths, offset=1, **options)  # The offset skips the counts.
    labels = MultiLabelBinarizer().fit(y)
    model = OneVsRestClassifier(logistic(0.1).set_params(solver="liblinear")).fit(
        x, labels.transform(y)
    )
    best = labels.classes_[model.decision_function(test_x).argmax(1)]
    return np.mean([label in truth for label, truth in zip(best, test_y, strict=True)])


def banking77(data):
    train, test = (table(data / f"banking77/{part}.csv")[1:] for part in ("train", "test"))
    return accuracy(make_pipeline(TfidfVectorizer(), logistic(10)), *train.T, *test.T)


def adult(data):
    train, test = table(data / "adult/adult.data"), table(data / "adult/adult.test.csv")
    one_hot = OneHotEncoder(handle_unknown="ignore")
    columns = make_column_transformer((StandardScaler(), ADULT_NUMBERS), remainder=one_hot)
    model = make_pipeline(columns, logistic()).fit(train[:, :-1], train[:, -1])
    return roc_auc_score(test[:, -1], model.decision_function(test[:, :-1]))


def abalone(data):
    x, y, test_x, test_y = svmlight(data / "abalone/train.libsvm", data / "abalone/test.libsvm")
    return root_mean_squared_error(test_y, Ridge().fit(x.toarray(), y).predict(test_x.toarray()))


EXPERIMENTS = {
    a9a: "accuracy",
    news20: "accuracy",
    bibtex: "precision_at_1",
    banking77: "accuracy",
    adult: "auroc",
    abalone: "rmse",
}


def our_score(metric, *overrides):
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "trainer", *overrides, f"hydra.run.dir={folder}"]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return json.loads(Path(folder, "metrics.json").read_text())["test"][metric]


def untuned_files(data):
    (data / "a9a/2000").write_text("".join((data / "a9a/a9a").read_text().splitlines(True)[:2000]))
    x, y = make_data(47_236, rows=60_000)
    for name, rows in {
        "2000": slice(2000),
        "50000": slice(50_000),
        "test": slice(50_000, None),
    }.items():
        dump_svmlight_file(x[rows], y[rows], str(data / f"synthetic.{name}"), zero_based=False)
    return {
        "a9a, first 2,000 rows": ("a9a/2000", "a9a/a9a.t"),
        "a9a, 32,561 rows": ("a9a/a9a", "a9a/a9a.t"),
        "agaricus, 6,513 rows": ("agaricus/agaricus.txt.train", "agaricus/agaricus.txt.test"),
        "news20 raw counts, 2,000 rows": ("news20/news20-multiclass.gz", "news20/news20.t.dat"),
        "Synthetic text-like, 2,000 rows": ("synthetic.2000", "synthetic.test"),
        "Synthetic text-like, 50,000 rows": ("synthetic.50000", "synthetic.test"),
    }


def main(data):
    print(f"{machine()}\n")
    rows = []
    for peer, metric in EXPERIMENTS.items():
        score = our_score(metric, f"experiment={peer.__name__}", f"data_dir={data}")
        rows.append([f"`{peer.__name__}`", metric, f"{score:.4f}", f"{peer(data):.4f}"])
    print_table(["`experiment=`", "Test metric", "placed-trainer", "scikit-learn"], rows)
    rows = []
    for name, (train, test) in untuned_files(data).items():
        score = our_score(
            "accuracy", "data=libsvm", f"data.train={data / train}", f"data.test={data / test}"
        )
        theirs = accuracy(logistic(), *svmlight(data / train, data / test))
        rows.append([name, f"{score:.4f}", f"{theirs:.4f}"])
    print_table(["No tuning flag", "placed-trainer accuracy", "`LogisticRegression()`"], rows)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        main(prepare(sys.argv[1], scratch))
