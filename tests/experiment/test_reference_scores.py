"""Real data, from the folder that TRAINER_TEST_DATA names."""

from statistics import mean

import pytest
from sklearn.datasets import load_svmlight_file
from sklearn.linear_model import LogisticRegression

from scripts.benchmarks.public_data import prepare
from scripts.benchmarks.score_claims import SEEDS, lead
from tests.support.command import ROOT


@pytest.fixture
def a9a(data_dir):
    return "data=libsvm", f"data.train={data_dir}/a9a/a9a", f"data.test={data_dir}/a9a/a9a.t"


@pytest.mark.slow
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


def documented_claims(name):
    """The experiment's rows in the table of results in docs/scores.md, one for each peer."""
    page = (ROOT / "docs/scores.md").read_text()
    table = page[page.index("| `experiment=` | Test metric |") :].partition("\n\n")[0]
    header, _, *rows = (line.strip("| ").split(" | ") for line in table.splitlines())
    return [dict(zip(header, row, strict=True)) for row in rows if row[0] == f"`{name}`"]


def least_lead(claim):
    """The smallest lead over the peer that bears the claim out."""
    recorded, spread = float(claim["Lead"]), float(claim["Spread"])
    return {
        # Another CPU's rounding moves a few test rows, so a narrow lead needs a little room.
        "ahead": min(spread, recorded - spread),
        "level": -spread,
        "behind": recorded - spread,
    }[claim["We are"]]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a9a", "news20", "bibtex", "banking77", "adult", "abalone"])
def test_shipped_experiments(cli, data_dir, name):
    claims = documented_claims(name)
    assert claims, f"docs/scores.md has no result for {name}"
    folder = prepare(data_dir, cli.home / "data")
    arguments = f"experiment={name}", f"data_dir={folder}", "device_ids=[]"
    results = [cli(*arguments, f"seed={seed}").metrics["test"] for seed in SEEDS]
    for claim in claims:
        metric = claim["Test metric"]
        ours = mean(result[metric] for result in results)
        theirs = float(claim["scikit-learn"].split()[0])
        assert lead(metric, ours, theirs) >= least_lead(claim), f"{ours:.4f} contradicts {claim}"


@pytest.mark.parametrize(("name", "metric"), [("criteo", "loss"), ("mq2008", "ndcg_at_10")])
def test_clicks_and_queries_are_near_their_peers(cli, data_dir, name, metric):
    lines = (ROOT / "docs/scores.md").read_text().splitlines()
    [row] = [line for line in lines if f"| `experiment={name}` |" in line]
    theirs = float(row.split(" | ")[-1].split()[0])
    run = cli(f"experiment={name}", f"data_dir={prepare(data_dir, cli.home / 'data')}")
    assert run.metrics["test"][metric] == pytest.approx(theirs, abs=0.01)


@pytest.mark.parametrize("model", ["deepfm", "dcn"])
def test_deep_models_beat_a_constant_on_few_clicks_with_no_tuning(cli, data_dir, model):
    folder = prepare(data_dir, cli.home / "data") / "criteo_tiny"
    files = f"data.train={folder}/train.csv", f"data.test={folder}/test.csv"
    roles = "data.label=Label", "data.roles={Id:ignore,I*:log}", "data.val_fraction=0.3"
    scores = cli("data=table", *files, *roles, f"model={model}").metrics["test"]
    assert scores["loss"] < 0.5047 and scores["auroc"] > 0.65
