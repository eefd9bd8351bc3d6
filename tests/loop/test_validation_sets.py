"""Several validation sets, and the trial of validation before the first step."""

import collections

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric, Metric

from tests.support.data import dataset, weights, write_libsvm
from tests.support.ranks import on_ranks
from tests.support.user_code import NoisyImages, Record, cnn, images
from trainer import SparseLoader, Trainer, models
from trainer.errors import CheckpointError, ConfigError, DataError
from trainer.tasks import Classification

TRAIN = dataset(60)
SETS = {"news": dataset(21, seed=1), "web": dataset(40, seed=2)}


def loaders(*names):
    return {name: SparseLoader(SETS[name], 8) for name in names or SETS}


def fit(val, task=None, device_ids=(), **options):
    options = {"max_epochs": 4, "device_ids": device_ids, **options}
    trainer = Trainer(models.Linear(30, 1), task or Classification(), **options)
    return trainer, trainer.fit(SparseLoader(TRAIN, 8), val, options.get("folder") and "auto")


def test_each_set_scores_as_it_does_alone_and_any_metric_can_choose():
    trainer, best = fit(loaders(), monitor="web/auroc")
    for name, loader in loaders().items():
        alone = fit(loader)[0].progress.history
        for row, expected in zip(trainer.progress.history, alone, strict=True):
            for metric in ("loss", "rows", "accuracy", "auroc"):
                assert row[f"val_{name}/{metric}"] == expected[f"val_{metric}"]
    assert best["web/auroc"] == max(row["val_web/auroc"] for row in trainer.progress.history)
    assert best["loss"] == pytest.approx((21 * best["news/loss"] + 40 * best["web/loss"]) / 61)
    assert trainer.evaluate(loaders()) == best


def best_on_ranks():
    return fit(loaders(), strategy="ddp")[1]


def test_on_two_gpus(two_gpus):
    assert fit(loaders(), device_ids=[1, 0])[1] == pytest.approx(fit(loaders())[1], abs=1e-5)


def test_on_two_ranks():
    assert on_ranks(best_on_ranks) == [pytest.approx(fit(loaders())[1], abs=1e-5)] * 2


def test_mistakes(tmp_path):
    with pytest.raises(ConfigError, match="Did you mean web/accuracy"):
        fit(loaders(), monitor="accuracy")
    with pytest.raises(ConfigError, match="is named 'a/b'"):
        fit({"a/b": SparseLoader(TRAIN)})
    for wrong in (list(loaders().values()), {"news": None}):
        with pytest.raises(DataError, match="dict by name"):
            fit(wrong)
    fit(loaders(), folder=tmp_path, max_epochs=1)
    with pytest.raises(CheckpointError, match="were news, web but are now news"):
        fit(loaders("news"), folder=tmp_path)
    with pytest.raises(CheckpointError, match="the web validation data has changed"):
        fit(loaders() | {"web": SparseLoader(TRAIN)}, folder=tmp_path)
    assert fit(loaders(), folder=tmp_path)[0].progress.history == fit(loaders())[0].progress.history


def test_from_a_config(cli):
    for name, data in {"train": TRAIN, **SETS}.items():
        write_libsvm(cli.home / name, data.to_scipy(), data.targets)
    job = "data=libsvm", "data.train=train", "trainer.max_epochs=2"
    run = cli(*job, "data.val.news=news", "data.val.web=web", "trainer.monitor=news/accuracy")
    assert cli(*job, "data.val={news:news,web:web}").table("history.csv") == run.table(
        "history.csv"
    )
    assert run.metrics["val"]["web/rows"] == 40 and "val.web" in run.out

    (cli.home / "web").rename(cli.home / "moved")
    resumed = cli(f"resume={run.folder}", "data.val.web=moved", folder=run.folder)
    assert "Warning" not in resumed.err.replace("Warning: The model is no better", "")
    assert cli("mode=evaluate", f"checkpoint={run.folder}", "data.test=moved").metrics["test"][
        "loss"
    ] == pytest.approx(resumed.metrics["val"]["web/loss"])


def test_datasets_from_a_config(cli):
    rows = "tests.support.user_code.images"
    sets = f"data.val={{few:{{_target_:{rows},rows:7}},more:{{_target_:{rows}}}}}"
    model = "model._target_=tests.support.user_code.cnn"
    run = cli("data=torch", f"data.train._target_={rows}", sets, model, "trainer.max_steps=1")
    assert (run.metrics["val"]["few/rows"], run.metrics["val"]["more/rows"]) == (7, 45)


def classed(classes):
    rows = images()
    rows.classes = classes
    return rows


def test_a_datasets_classes_in_another_order_are_noticed(cli):
    sets = [f"data.{part}._target_={__name__}.classed" for part in ("train", "test")]
    model, orders = "model._target_=tests.support.user_code.cnn", "data.train.classes=[a,b]"
    run = cli("data=torch", *sets, model, orders, "data.test.classes=[a,b]", "trainer.max_steps=1")
    changed = (
        "data.train.classes=[b,a]",
        "data.test.classes=[b,a]",
        "trainer.max_steps=2",
        f"resume={run.folder}",
    )
    assert "classes were ['a', 'b']" in cli.refusal(*changed, *sets, model, folder=run.folder)


class Scripted(Metric):
    def __init__(self, in_update=None, in_compute=None):
        super().__init__()
        self.in_update, self.in_compute = in_update, in_compute
        self.add_state("rows", torch.tensor(0))

    def update(self, scores, targets):
        self.rows += len(targets)
        if self.in_update:
            self.in_update()

    def compute(self):
        return self.in_compute(int(self.rows))


@pytest.mark.parametrize("where", ["in_update", "in_compute"])
def test_a_broken_metric_fails_before_the_first_step(where):
    task, record = Classification(metrics={"m": Scripted(**{where: lambda *_: [][0]})}), Record()
    with pytest.raises(IndexError, match="sanity_batches=0"):
        fit(loaders(), task, callbacks=[record])
    assert not record.events
    with pytest.raises(IndexError):
        fit(loaders(), task, callbacks=[record], sanity_batches=0)
    assert record.events


def test_a_metric_that_needs_more_rows_or_a_trained_model_is_no_failure():
    needs_rows = Scripted(in_compute=lambda rows: list(range(rows))[20])
    assert fit(loaders(), Classification(metrics={"m": needs_rows}))[1]["news/m"] == 20

    record = Record()
    needs_training = Scripted(in_compute=lambda _: 1 / bool(record.events))
    task = Classification(metrics={"m": needs_training})
    assert fit(loaders(), task, callbacks=[record])[1]["news/m"] == 1


class Collecting(Classification):
    def __init__(self):
        super().__init__()
        self.calls, self.seen, self.mean = 0, collections.defaultdict(list), MeanMetric()

    def step(self, model, batch):
        output = super().step(model, batch)
        if not self.training:
            self.calls += 1
            self.seen["counts"].append(output.count)
            self.mean.update(output.loss_sum)
        return output


class Observer(nn.Module):
    """Learns in eval mode too, as quantisation's do."""

    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.ones(()))

    def forward(self, x):
        self.scale.lerp_(x.detach().abs().max(), 0.1)
        return x / self.scale.clone()


class FromFirstBatch(nn.Module):
    """Sets itself up from the first data that it sees, in each of the usual ways."""

    def __init__(self):
        super().__init__()
        self.is_ready, self.shift = False, nn.Parameter(torch.zeros(()))
        self.register_buffer("cache", None, persistent=False)

    def forward(self, x):
        if not self.is_ready:
            self.is_ready, self.cache = True, x.detach().std()
            self.shift.data -= x.detach().mean()
        if not hasattr(self, "late"):
            self.register_buffer("late", x.detach().max(), persistent=False)
        return (x + self.shift) / self.cache + self.late


def test_the_trial_changes_no_result():
    def results(batches):
        torch.manual_seed(0)
        model, task = nn.Sequential(FromFirstBatch(), Observer(), cnn(True, 0.5)), Collecting()
        train = DataLoader(NoisyImages(), 8, shuffle=True)
        val = DataLoader(NoisyImages(), 8, shuffle=True, generator=torch.Generator().manual_seed(1))
        trainer = Trainer(model, task, device_ids=[], max_epochs=2, sanity_batches=batches)
        trainer.fit(train, val)
        return weights(model), trainer.progress.history, task.calls, task.seen, task.mean.compute()

    assert_close(results(2), results(0), atol=0, rtol=0)


def test_a_loader_that_cannot_start_again_loses_no_batch():
    assert fit(iter(list(SparseLoader(SETS["web"], 8))), max_epochs=1)[1]["rows"] == 40
