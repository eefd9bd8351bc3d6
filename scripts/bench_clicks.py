"""Test scores on clicks, ratings and queries, beside the usual tools.

    scripts/python --peers scripts/bench_clicks.py DATA_FOLDER [--frappe DIR] [--movielens DIR]

docs/scores.md says what the folders hold. The peers are tuned on the training files.
"""

import argparse
import itertools
import tempfile
import warnings
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
import scipy.sparse
from bench_scores import our_scores, summary
from benchmarks.public_data import prepare
from benchmarks.report import machine, print_table
from benchmarks.score_claims import SEEDS
from benchmarks.unshared_data import prepare_frappe, prepare_movielens
from sklearn.datasets import load_svmlight_file
from sklearn.linear_model import LogisticRegressionCV, RidgeCV
from sklearn.metrics import log_loss, ndcg_score, roc_auc_score, root_mean_squared_error
from sklearn.model_selection import GroupKFold
from sklearn.preprocessing import OneHotEncoder


def frames(folder: Path, **options: object) -> list[pd.DataFrame]:
    return [pd.read_csv(folder / f"{part}.csv", **options) for part in ("train", "test")]


def one_hot(train: pd.DataFrame, test: pd.DataFrame) -> tuple[object, object]:
    encoder = OneHotEncoder(handle_unknown="ignore")
    return encoder.fit_transform(train), encoder.transform(test)


def logistic_regression() -> LogisticRegressionCV:
    strengths = np.logspace(-3, 1, 9)
    return LogisticRegressionCV(Cs=strengths, scoring="neg_log_loss", max_iter=2000)


def table_of_ids(folder: Path, label: str) -> list[str]:
    files = f"data.train={folder}/train.csv", f"data.test={folder}/test.csv"
    return ["data=table", *files, f"data.label={label}", "data.roles={*:id}"]


def criteo(data: Path) -> list[list[str]]:
    parts = frames(data / "criteo_tiny")
    categories = one_hot(*(part.filter(regex="^C") for part in parts))
    counts = (np.log1p(part.filter(regex=r"^I\d").clip(lower=0)).fillna(0) for part in parts)
    x, test_x = map(scipy.sparse.hstack, zip(categories, counts, strict=True))
    model = logistic_regression().fit(x, parts[0].Label)
    theirs = log_loss(parts[1].Label, model.predict_proba(test_x))
    ours = our_scores("loss", "experiment=criteo", f"data_dir={data}")
    peer = "Logistic regression", f"{theirs:.4f}"
    return [["Criteo's sample", "log loss", "`experiment=criteo`", summary(ours), *peer]]


def frappe(folder: Path) -> list[list[str]]:
    train, test = frames(folder)
    x, test_x = one_hot(train.drop(columns="label"), test.drop(columns="label"))
    model = logistic_regression().fit(x, train.label)
    theirs = roc_auc_score(test.label, model.decision_function(test_x))
    rows = []
    for model in ("model=deepfm model.factors=64", "model=deepfm", "model=dcn"):
        settings = *model.split(), "trainer.monitor=auroc"
        ours = our_scores("auroc", *table_of_ids(folder, "label"), *settings)
        peer = "Logistic regression", f"{theirs:.4f}"
        rows.append(["Frappe", "AUROC", f"`{model}`", summary(ours), *peer])
    return rows


def movielens(folder: Path) -> list[list[str]]:
    train, test = frames(folder)
    x, test_x = one_hot(train[["user", "item"]], test[["user", "item"]])
    model = RidgeCV([0.3, 1, 3, 10, 30], cv=5).fit(x, train.rating)
    theirs = root_mean_squared_error(test.rating, model.predict(test_x))
    settings = "model=fm", "model.factors=32", "optimizer.lr=0.03", "optimizer.weight_decay=0.001"
    ours = our_scores("rmse", *table_of_ids(folder, "rating"), "task=regression", *settings)
    return [["MovieLens-100k", "RMSE", "`model=fm`", summary(ours), "Ridge", f"{theirs:.4f}"]]


def lambdarank_ndcg(train: list[np.ndarray], test: list[np.ndarray], **settings: int) -> float:
    """Each part is features, grades and queries, with a query's rows together."""
    (x, y, queries), (test_x, test_y, test_queries) = train, test
    sizes = [len(list(rows)) for _, rows in itertools.groupby(queries)]
    sampling = {"subsample": 0.8, "subsample_freq": 1, "colsample_bytree": 0.8}
    model = lightgbm.LGBMRanker(learning_rate=0.05, n_jobs=1, verbose=-1, **sampling, **settings)
    scores = model.fit(x, y, group=sizes).predict(test_x)
    by_query = (test_queries == query for query in np.unique(test_queries))
    return np.mean([ndcg_score([test_y[rows]], [scores[rows]], k=10) for rows in by_query])


def mq2008(data: Path) -> list[list[str]]:
    def read(name: str) -> list[np.ndarray]:
        x, y, queries = load_svmlight_file(data / "mq2008" / name, query_id=True, n_features=46)
        return [x.toarray(), y, queries]

    def cross_validated(settings: dict[str, int]) -> float:
        folds = (
            [[each[rows] for each in train] for rows in fold]
            for fold in GroupKFold(5).split(*train)
        )
        return np.mean([lambdarank_ndcg(*fold, **settings) for fold in folds])

    train, test = read("train.txt"), read("test.txt")
    sizes = itertools.product((3, 7, 31), (30, 100, 300))
    best = max(({"num_leaves": a, "n_estimators": b} for a, b in sizes), key=cross_validated)
    theirs = [lambdarank_ndcg(train, test, random_state=seed, **best) for seed in SEEDS]
    ours = our_scores("ndcg_at_10", "experiment=mq2008", f"data_dir={data}")
    peer = "LightGBM's LambdaRank", summary(theirs)
    return [["MQ2008", "NDCG at 10", "`experiment=mq2008`", summary(ours), *peer]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--frappe", type=Path, help="with frappe.validation.libfm and .test.libfm")
    parser.add_argument("--movielens", type=Path, help="with ml-100k.inter")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", FutureWarning)
    print(f"{machine()}, LightGBM {lightgbm.__version__}\n")
    with tempfile.TemporaryDirectory() as scratch:
        data = prepare(arguments.data, scratch)
        rows = criteo(data) + mq2008(data)
        if arguments.frappe:
            prepare_frappe(arguments.frappe, data / "own_frappe")
            rows += frappe(data / "own_frappe")
        if arguments.movielens:
            prepare_movielens(arguments.movielens, data / "own_movielens")
            rows += movielens(data / "own_movielens")
    print_table(["Data", "Test metric", "Ours", "Score", "Peer", "Its score"], rows)


if __name__ == "__main__":
    main()
