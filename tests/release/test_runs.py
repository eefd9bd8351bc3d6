"""Run folders that the release wrote open, predict the same, and resume to the same weights."""

import shutil

import pytest
from torch.testing import assert_close

from tests.release.cases import CASES, COMMON
from tests.support.command import ROOT, Result
from trainer import load_model

FIXTURES = ROOT / "tests/fixtures/release-0.1.0"
NAMES = [pytest.param(name, marks=[pytest.mark.slow] * (name == "two-ranks")) for name in CASES]


def lay_out(cli, name):
    shutil.copy(FIXTURES / CASES[name].file, cli.home)
    shutil.copytree(FIXTURES / name / "run", cli.home / "run")
    return CASES[name]


def recorded(path):
    return Result(0, "", "", FIXTURES / path)


def as_value(text):
    try:
        return pytest.approx(float(text), abs=1e-5)  # Another CPU rounds differently.
    except ValueError:
        return text


def assert_same_table(actual, expected):
    assert len(actual) == len(expected)
    for row, wanted in zip(actual, expected, strict=True):
        for column, text in wanted.items():
            value = as_value(text)
            assert value == (row[column] if isinstance(value, str) else float(row[column]))


def assert_ends_as_released(run, name):
    expected = recorded(f"{name}/resumed")
    assert_close(run.weights(), expected.weights(), atol=1e-5, rtol=1e-5)
    assert_same_table(run.table("history.csv"), expected.table("history.csv"))
    for part, metrics in expected.metrics.items():
        assert {key: run.metrics[part][key] for key in metrics} == pytest.approx(metrics, abs=1e-5)


@pytest.mark.parametrize("name", CASES)
def test_it_opens_and_predicts_the_same(cli, name):
    case, expected = lay_out(cli, name), recorded(name).table("predictions.csv")
    assert "model/" in cli("mode=inspect", "checkpoint=run").out
    use = "checkpoint=run", f"data.test={case.file}", "device_ids=[]", *case.named_model
    assert_same_table(cli("mode=predict", *use).table("predictions.csv"), expected)

    allowed = [each.partition("=")[2] for each in case.named_model]
    labels = load_model("run", allow=allowed).predict(case.file)
    texts = [",".join(map(str, each)) if isinstance(each, list) else str(each) for each in labels]
    assert texts == [row["prediction"] for row in expected]


@pytest.mark.parametrize("name", NAMES)
def test_it_resumes_to_the_same_weights(cli, name):
    case = lay_out(cli, name)
    run = cli("resume=run", "trainer.max_steps=null", *case.data, *case.named_again, folder="run")
    assert "Resuming after step 9" in run.out
    assert_ends_as_released(run, name)


@pytest.mark.parametrize("name", NAMES)
def test_a_job_that_is_queued_again_after_an_upgrade_goes_on(cli, name):
    case = lay_out(cli, name)
    command = *COMMON, *case.data, *case.arguments, *case.named_again, "trainer.max_steps=null"
    assert_ends_as_released(cli(*command, "resume=auto", "hydra.run.dir=run", folder="run"), name)
