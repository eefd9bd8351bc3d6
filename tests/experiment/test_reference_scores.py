"""Real data, from the folder that TRAINER_TEST_DATA names."""

import pytest
from sklearn.datasets import load_svmlight_file
from sklearn.linear_model import LogisticRegression


@pytest.fixture
def a9a(data_dir):
    return "data=libsvm", f"data.train={data_dir}/a9a/a9a", f"data.test={data_dir}/a9a/a9a.t"


def test_a9a_with_no_tuning_on_every_placement(cli, a9a):
    expected = cli(*a9a, "device_ids=[]").metrics["test"]
    assert expected["accuracy"] >= 0.847 and expected["auroc"] >= 0.90
    for ids in ([1, 0], [1], [2, 0, 1]):
        run = cli(*a9a, f"+device_ids={ids}", "simulate=true")
        assert run.metrics["test"]["loss"] == pytest.approx(expected["loss"], abs=1e-4)
        holders = [
            row["device"] for row in run.json("placement.json")["devices"] if row["parameter_bytes"]
        ]
        assert holders == [f"cuda:{ids[0]}"]


@pytest.mark.parametrize(
    ("train", "test", "rows"),
    [
        ("a9a/a9a", "a9a/a9a.t", 2000),
        ("agaricus/agaricus.txt.train", "agaricus/agaricus.txt.test", None),
    ],
)
def test_defaults_land_near_scikit_learn(cli, data_dir, train, test, rows):
    lines = (data_dir / train).read_text().splitlines(keepends=True)[:rows]
    (cli.home / "train").write_text("".join(lines))
    fitted = LogisticRegression(max_iter=1000).fit(*load_svmlight_file("train", n_features=126))
    expected = fitted.score(*load_svmlight_file(data_dir / test, n_features=126))
    run = cli("data=libsvm", "data.train=train", f"data.test={data_dir / test}")
    assert run.metrics["test"]["accuracy"] > expected - 0.02


@pytest.mark.parametrize(
    ("name", "metric", "target"),
    [
        ("a9a", "accuracy", 0.850),
        ("news20", "accuracy", 0.78),
        ("bibtex", "precision_at_1", 0.64),
        ("banking77", "accuracy", 0.90),
        ("adult", "auroc", 0.905),
        ("abalone", "rmse", 2.10),
    ],
)
def test_shipped_experiments(cli, data_dir, name, metric, target):
    from scripts.benchmarks.public_data import prepare

    folder = prepare(data_dir, cli.home / "data")
    score = cli(f"experiment={name}", f"data_dir={folder}", "device_ids=[]").metrics["test"][metric]
    # Another CPU rounds differently, which can move a few test rows.
    assert score <= target * 1.01 if metric == "rmse" else score >= target * 0.99
