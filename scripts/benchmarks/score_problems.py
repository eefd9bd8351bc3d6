"""Each shipped experiment as scikit-learn sees it: the same features, and models to choose from.

A function here has its experiment's name, and follows its file in conf/experiment.
"""

import csv
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.datasets import load_svmlight_files
from sklearn.feature_extraction.text import TfidfTransformer, TfidfVectorizer
from sklearn.linear_model import LogisticRegression, Ridge, RidgeClassifier
from sklearn.multiclass import OneVsRestClassifier
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_union
from sklearn.preprocessing import MultiLabelBinarizer, OneHotEncoder, StandardScaler
from sklearn.svm import LinearSVC

from .score_peers import ACCURACY, AUROC, PRECISION_AT_1, RMSE, Problem

ADULT_NUMBERS = [0, 2, 4, 10, 11, 12]


def svmlight(train: Path, test: Path, **options: Any) -> tuple[Any, Any, Any, Any]:
    x, y, test_x, test_y = load_svmlight_files([train, test], **options)
    for matrix in (x, test_x):  # Most of scikit-learn's solvers take only 32-bit indices.
        matrix.indices = matrix.indices.astype("i4")
        matrix.indptr = matrix.indptr.astype("i4")
    return x, y, test_x, test_y


def table(path: Path) -> np.ndarray:
    with path.open(newline="", encoding="utf-8") as file:
        rows = [row for row in csv.reader(file, skipinitialspace=True) if row]
    return np.array(rows, dtype=object)


def linear_classifiers(
    logistic: Sequence[float], svc: Sequence[float], ridge: Sequence[float]
) -> list[BaseEstimator]:
    return [
        *(LogisticRegression(C=c, max_iter=2000) for c in logistic),
        *(LinearSVC(C=c) for c in svc),
        *(RidgeClassifier(alpha=alpha) for alpha in ridge),
    ]


def census_peers() -> dict[str, Sequence[BaseEstimator]]:
    """a9a and adult are two encodings of the same rows, and both experiments use the same MLP."""
    strengths = (0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10)
    # scikit-learn stops early by accuracy, which is noisy, so fixed lengths compete with it.
    fixed = [
        MLPClassifier((64,), alpha=alpha, max_iter=epochs, batch_size=256)
        for alpha in (0.001, 0.01, 0.1, 0.3)
        for epochs in (5, 15, 40)
    ]
    stopped = [
        MLPClassifier((64,), alpha=alpha, learning_rate_init=rate, early_stopping=True)
        for alpha in (0.001, 0.03)
        for rate in (0.001, 0.01)
    ]
    linear = linear_classifiers(strengths, strengths, (1, 10, 100))
    return {"linear": linear, "MLP": fixed + stopped}


def a9a(data: Path) -> Problem:
    parts = svmlight(data / "a9a/a9a", data / "a9a/a9a.t")
    return Problem(*parts, ACCURACY, census_peers(), folds=3)


def news20(data: Path) -> Problem:
    parts = svmlight(data / "news20/news20-multiclass.gz", data / "news20/news20.t.dat")
    linear = linear_classifiers((10, 100, 1000), (0.1, 0.3, 1, 3, 10, 30), (0.03, 0.1, 0.3, 1, 3))
    return Problem(*parts, ACCURACY, {"linear": linear}, TfidfTransformer(sublinear_tf=True))


def bibtex(data: Path) -> Problem:
    x, y, test_x, test_y = svmlight(
        data / "bibtex/train.txt.gz",
        data / "bibtex/test.txt.gz",
        multilabel=True,
        zero_based=True,
        n_features=1836,
        offset=1,  # Skips the line of counts.
        dtype=np.float32,  # Halves the time that the MLP takes.
    )
    labels = MultiLabelBinarizer().fit(y)
    binary = [
        *(LogisticRegression(C=c, solver="liblinear") for c in (0.1, 0.3, 1)),
        *(LinearSVC(C=c) for c in (0.003, 0.01, 0.03)),
    ]
    linear = [
        *(OneVsRestClassifier(model) for model in binary),
        *(RidgeClassifier(alpha=alpha) for alpha in (3, 10, 20, 30, 50, 100)),
    ]
    # As in the experiment, the number of epochs is fixed so that every row can train.
    mlps = [
        MLPClassifier((1024,), alpha=alpha, max_iter=epochs, batch_size=128)
        for alpha in (0.01, 0.1)
        for epochs in (8, 16, 24)
    ]
    parts = x, labels.transform(y), test_x, labels.transform(test_y)
    return Problem(*parts, PRECISION_AT_1, {"linear": linear, "MLP": mlps}, folds=3)


def banking77(data: Path) -> Problem:
    train = table(data / "banking77/train.csv")[1:]
    test = table(data / "banking77/test.csv")[1:]
    features = make_union(
        TfidfVectorizer(ngram_range=(1, 2), min_df=2, sublinear_tf=True),
        TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), min_df=2, sublinear_tf=True),
    )
    linear = linear_classifiers((10, 30, 100), (0.1, 0.3, 0.5, 1, 3), (1, 3))
    return Problem(*train.T, *test.T, ACCURACY, {"linear": linear}, features, folds=3)


def adult(data: Path) -> Problem:
    train = table(data / "adult/adult.data")
    test = table(data / "adult/adult.test.csv")
    one_hot = OneHotEncoder(handle_unknown="ignore")
    features = make_column_transformer((StandardScaler(), ADULT_NUMBERS), remainder=one_hot)
    parts = train[:, :-1], train[:, -1] == ">50K", test[:, :-1], test[:, -1] == ">50K"
    return Problem(*parts, AUROC, census_peers(), features, folds=3)


def abalone(data: Path) -> Problem:
    x, y, test_x, test_y = svmlight(data / "abalone/train.libsvm", data / "abalone/test.libsvm")
    linear = [Ridge(alpha=alpha) for alpha in (0.001, 0.01, 0.1, 0.3, 1, 3, 10)]
    networks = [
        MLPRegressor(
            hidden_layer_sizes=(64, 64),
            alpha=alpha,
            learning_rate_init=rate,
            batch_size=64,
            early_stopping=True,
            n_iter_no_change=20,
        )
        for alpha in (0.0001, 0.01, 0.1, 0.3)
        for rate in (0.001, 0.003, 0.01)
    ]
    # task=regression standardises its targets too.
    mlps = [TransformedTargetRegressor(each, transformer=StandardScaler()) for each in networks]
    return Problem(x.toarray(), y, test_x.toarray(), test_y, RMSE, {"linear": linear, "MLP": mlps})


PROBLEMS = {each.__name__: each for each in (a9a, news20, bibtex, banking77, adult, abalone)}
