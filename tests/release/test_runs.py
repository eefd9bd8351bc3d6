"""Run folders that the release wrote open, predict the same, and resume to the same weights."""

import shutil
from pathlib import Path

import pytest
import yaml
from torch.testing import assert_close

from tests.release.cases import CASES, COMMON
from tests.support.command import Result
from trainer import load_model

NAMES = [pytest.param(k, marks=[pytest.mark.slow] * case.has_ranks) for k, case in CASES.items()]


def lay_out(cli, name):
    case = CASES[name]
    for file in filter(Path.is_file, case.folder.iterdir()):
        shutil.copy(file, cli.home)
    shutil.copytree(case.folder / name / "run", cli.home / "run")
    return case


def recorded(name, part=""):
    return Result(0, "", "", CASES[name].folder / name / part)


def as_value(text):
    try:
        return pytest.approx(float(text), abs=1e-5, nan_ok=True)  # Another CPU rounds differently.
    except ValueError:
        return text


def assert_same_table(actual, expected):
    assert len(actual) == len(expected)
    for row, wanted in zip(actual, expected, strict=True):
        for column, text in wanted.items():
            value = as_value(text)
            assert value == (row[column] if isinstance(value, str) else float(row[column]))


def assert_has_metrics(actual, expected, tolerance=1e-5):
    """A later release may report more."""
    assert {key: actual[key] for key in expected} == pytest.approx(expected, abs=tolerance)


def assert_ends_as_released(run, name):
    expected = recorded(name, "resumed")
    if not CASES[name].resumes_alike:
        assert_has_metrics(run.metrics["test"], expected.metrics["test"], tolerance=0.05)
        return
    assert_close(run.joined_weights(), expected.joined_weights(), atol=1e-5, rtol=1e-5)
    assert_same_table(run.table("history.csv"), expected.table("history.csv"))
    for part, metrics in expected.metrics.items():
        assert_has_metrics(run.metrics[part], metrics)


@pytest.mark.wide
@pytest.mark.parametrize("name", CASES)
def test_it_opens_and_predicts_the_same(cli, name):
    case, expected = lay_out(cli, name), recorded(name).table("predictions.csv")
    assert "model/" in cli("mode=inspect", "checkpoint=run").out
    use = "checkpoint=run", *case.data[1:], "device_ids=[]", *case.named_to_predict
    assert_same_table(cli("mode=predict", *use).table("predictions.csv"), expected)

    if case.file and "task=ranking" not in case.arguments:
        allowed = [each.partition("=")[2] for each in case.named_to_predict]
        labels = load_model("run", allow=allowed).predict(case.file)
        texts = [",".join(map(str, x)) if isinstance(x, list) else str(x) for x in labels]
        assert texts == [row["prediction"] for row in expected]


@pytest.mark.wide
@pytest.mark.parametrize("name", NAMES)
def test_it_resumes_to_the_same_weights(cli, name):
    case = lay_out(cli, name)
    run = cli("resume=run", "trainer.max_steps=null", *case.data, *case.named_again, folder="run")
    assert "Resuming after step 9" in run.out
    assert_ends_as_released(run, name)


@pytest.mark.wide
@pytest.mark.parametrize("name", NAMES)
def test_a_job_that_is_queued_again_after_an_upgrade_goes_on(cli, name):
    case = lay_out(cli, name)
    kept = [each for each in case.arguments if not each.startswith(("data.rules", "checkpoint"))]
    command = *COMMON, *case.data, *kept, *case.named_again, "trainer.max_steps=null"
    assert_ends_as_released(cli(*command, "resume=auto", "hydra.run.dir=run", folder="run"), name)


@pytest.mark.parametrize("name", ["table", "multilabel-fm", "fields", "libffm", "first-synthetic"])
def test_it_trains_further_from_its_optimizers_state(cli, name):
    case = lay_out(cli, name)
    run = cli("checkpoint=run", *case.data, "optimizer.lr=1e-9", "trainer.max_epochs=1")
    assert "Adagrad goes on from the state" in run.out
    assert_has_metrics(run.metrics["test"], recorded(name, "run").metrics["test"])


@pytest.mark.parametrize("name", ["multilabel-fm", "text"])
def test_its_config_runs_again_with_the_defaults_of_its_time(cli, name):
    case = lay_out(cli, name)
    again = cli("--config-path", "run", *case.data)
    config = yaml.safe_load((again.folder / "config.yaml").read_text())
    is_first = name == "multilabel-fm"
    assert config["data"]["val_split"] == ("random" if is_first else "stratified")
    assert config["model"].get("normalise") is (False if is_first else None)


def test_training_further_keeps_a_split_that_divided_queries(cli):
    case = lay_out(cli, "queries")
    Path("queries.txt.weight").unlink()
    run = cli("checkpoint=run", *case.data, "optimizer.lr=1e-9", "trainer.max_epochs=1")
    assert_has_metrics(run.metrics["val"], recorded("queries", "run").metrics["val"])
