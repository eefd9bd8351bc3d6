"""Calibration, and the AUROC within groups, against sums by hand and scikit-learn."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import roc_auc_score

from trainer import load_model
from trainer.tasks.metrics import Calibration, GroupAUROC


def measured(metric, device="cpu", **columns):
    """Feed the rows in three batches, so that groups are parted."""
    parts = [torch.tensor(each, device=device).tensor_split(3) for each in columns.values()]
    for batch in zip(*parts, strict=True):
        metric.update(**dict(zip(columns, batch, strict=True)))
    return metric.compute().item()


def within_groups(scores, targets, group, weight):
    """A soft label is a row of each class."""
    areas, sizes = [], []
    for own in (group == each for each in np.unique(group)):
        yes, no = (weight * targets)[own], (weight * (1 - targets))[own]
        if yes.any() and no.any():
            classes, twice = np.repeat([1, 0], own.sum()), np.tile(scores[own], 2)
            areas.append(roc_auc_score(classes, twice, sample_weight=np.r_[yes, no]))
            sizes.append(weight[own].sum())
    return np.average(areas, weights=sizes)


@pytest.mark.parametrize("kind", ["plain", "weighted", "soft"])
def test_they_agree_with_the_references(device, kind):
    draw = np.random.default_rng(0)
    scores, group = draw.random(300).round(1), draw.integers(-30, 30, 300) * 10**12
    targets = draw.random(300).round(1) if kind == "soft" else draw.binomial(1, scores / 2)
    weight = np.ones(300) if kind == "plain" else draw.integers(4, size=300) / 2
    rows = {"scores": scores, "targets": targets} | ({} if kind == "plain" else {"weight": weight})
    ratio = (weight @ scores) / (weight @ targets)
    assert measured(Calibration(), device, **rows) == pytest.approx(ratio)
    area = within_groups(scores, targets, group, weight)
    assert measured(GroupAUROC(), device, group=group, **rows) == pytest.approx(area)


def test_padding_does_not_count():
    rows = {"scores": [0.2, 0.9, 0.4, 0.1], "targets": [0, -100, 1, -100]}
    assert measured(Calibration(), **rows) == pytest.approx(0.6)
    assert measured(GroupAUROC(), group=[5, 5, 5, 5], **rows) == 1


def test_they_are_undefined_without_the_classes_that_they_need():
    scores = [0.2, 0.9, 0.4]
    assert math.isnan(measured(Calibration(), scores=scores, targets=[0, 0, 0]))
    assert math.isnan(measured(GroupAUROC(), scores=scores, targets=[0, 1, 0], group=[1, 2, 1]))


@pytest.fixture
def log(cli):
    draw = np.random.default_rng(0)
    rows = pd.DataFrame({"user": draw.integers(40, size=600), "x": draw.normal(size=600).round(3)})
    rows["weight"] = draw.integers(1, 4, 600)
    rows["click"] = (rows.x + draw.normal(size=600) > 0.5).astype(int)
    rows.to_csv("log.csv", index=False)
    return rows


TABLE = "data=table", "data.train=log.csv", "data.label=click", "trainer.max_epochs=2"
GROUPED = *TABLE, "data.group=user", "data.batch_size=50"


@pytest.mark.wide
@pytest.mark.parametrize(
    "where",
    [["device_ids=[]"], ["device_ids=[1,0]", "simulate=true", "trainer.micro_batch=9"]],
    ids=["cpu", "gpus"],
)
def test_the_command_reports_them_for_held_out_and_later_rows(cli, log, where):
    more = "data.weight=weight", "data.test=log.csv", "data.val_split=tail"
    run = cli(*GROUPED, *more, "trainer.monitor=group_auroc", *where)
    log["score"] = load_model(run.folder).scores("log.csv").numpy()
    held_out = log[log.user.isin(log.user.unique()[-4:])]
    for part, rows in (("val", held_out), ("test", log)):
        score, click, user, weight = (rows[n].values for n in ("score", "click", "user", "weight"))
        expected = within_groups(score, click, user, weight), (weight @ score) / (weight @ click)
        found = run.metrics[part]["group_auroc"], run.metrics[part]["calibration"]
        assert found == pytest.approx(expected, abs=1e-6)


def test_a_later_file_may_lack_groups(cli, log):
    log.drop(columns="user").to_csv("none.csv", index=False)
    run = cli(*GROUPED, "data.test=none.csv")
    assert "group_auroc" in run.metrics["val"] and "group_auroc" not in run.metrics["test"]

    log.assign(user=log.user.where(log.user < 20)).to_csv("some.csv", index=False)
    log[log.user < 20].to_csv("known.csv", index=False)
    some, known = (
        cli("mode=evaluate", f"checkpoint={run.folder}", f"data.test={name}.csv").metrics["test"]
        for name in ("some", "known")
    )
    assert some["group_auroc"] == pytest.approx(known["group_auroc"])


def test_groups_change_neither_training_nor_what_a_resume_compares(cli, log):
    """So a run from before there was such a metric goes on as it would have."""
    same = "data.val=log.csv", "data.batch_size=50"
    plain, grouped = cli(*TABLE, *same, "data.ignore=[user]"), cli(*TABLE, *same, "data.group=user")
    assert grouped.metrics["val"].keys() - plain.metrics["val"].keys() == {"group_auroc"}
    assert grouped.json("run.json")["data"] == plain.json("run.json")["data"]
    torch.testing.assert_close(grouped.weights(), plain.weights(), rtol=0, atol=0)
