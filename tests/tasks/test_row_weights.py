"""A row of weight 3 is three copies of it, and a soft label is two rows that share a weight."""

import functools

import numpy as np
import pytest
import scipy.sparse
import torch
from sklearn import metrics
from torch.testing import assert_close
from torchmetrics import F1Score, MeanSquaredError

from tests.support.data import matrix, sgd, weights
from tests.support.ranks import on_ranks
from trainer import SparseDataset, SparseLinear, SparseLoader, Trainer, tasks
from trainer.errors import ConfigError, DataError
from trainer.loop.progress import Monitor, Progress
from trainer.models import MLP
from trainer.readers import DatasetLoader

RANDOM = np.random.default_rng(0)
X, WEIGHTS = matrix(40, density=0.4), RANDOM.integers(0, 4, 40)
PROBLEMS = {
    "two classes": (tasks.Classification, RANDOM.integers(0, 2, 40), 1),
    "class weights": (lambda: tasks.Classification([1, 3]), RANDOM.integers(0, 2, 40), 1),
    "four classes": (tasks.Classification, RANDOM.integers(0, 4, 40), 4),
    "label sets": (tasks.Multilabel, scipy.sparse.csr_array(RANDOM.random((40, 6)) < 0.3), 6),
    "values": (tasks.Regression, RANDOM.normal(size=40), 1),
}


def fitted(task, data, outputs=1, device_ids=(), batch_size=1000, lr=0.1, **settings):
    torch.manual_seed(0)
    model = MLP(X.shape[1], outputs, hidden=[5])
    trainer = Trainer(model, task, sgd(lr=lr), list(device_ids), max_epochs=3, **settings)
    trainer.fit(SparseLoader(data, batch_size))
    return trainer


def assert_same(trainer, data, reference, copies):
    assert_close(weights(trainer.model), weights(reference.model))
    found = trainer.evaluate(SparseLoader(data, 7))
    expected = reference.evaluate(SparseLoader(copies))
    assert found | {"rows": 0} == pytest.approx(expected | {"rows": 0}, abs=1e-5)


@pytest.mark.wide
@pytest.mark.parametrize("name", PROBLEMS)
@pytest.mark.parametrize(
    "placement", [{}, {"device_ids": [1, 0]}, {"batch_size": 11, "accumulate": 4}], ids=str
)
def test_a_weight_is_that_many_copies(sim, name, placement):
    make, y, outputs = PROBLEMS[name]
    rows = np.arange(40).repeat(WEIGHTS)
    data, copies = SparseDataset(X, y, extras={"weight": WEIGHTS}), SparseDataset(X[rows], y[rows])
    trainer = fitted(make(), data, outputs, **placement)
    assert_same(trainer, data, fitted(make(), copies, outputs), copies)


def test_weighted_metrics_are_scikit_learns():
    y, weight = PROBLEMS["two classes"][1], np.linspace(0.1, 3, 40)
    data = SparseDataset(X, y, extras={"weight": weight})
    trainer = fitted(tasks.Classification(), data)
    found, scores = trainer.evaluate(SparseLoader(data, 7)), trainer.predict(SparseLoader(data))
    expected = {
        "loss": metrics.log_loss(y, scores, sample_weight=weight),
        "accuracy": metrics.accuracy_score(y, scores > 0.5, sample_weight=weight),
        "auroc": metrics.roc_auc_score(y, scores, sample_weight=weight),
        "calibration": (weight @ scores.numpy()) / (weight @ y),
        "rows": 40,
    }
    assert found == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("class_weights", [None, [1, 3]], ids=str)
def test_a_rate_with_its_impressions_is_the_rows_that_it_sums_up(class_weights):
    clicks, rows = np.arange(40) % 5, np.arange(40).repeat(4)
    data = SparseDataset(X, clicks / 4, extras={"weight": np.full(40, 4)})
    copies = SparseDataset(X[rows], (np.arange(160) % 4 < clicks[rows]).astype(int))
    trainer, reference = (
        fitted(tasks.Classification(class_weights), each) for each in (data, copies)
    )
    assert_same(trainer, data, reference, copies)


def test_a_batch_that_weighs_nothing_changes_nothing():
    y, weight = PROBLEMS["two classes"][1], (np.arange(40) < 20).astype(float)
    data = SparseDataset(X, y, extras={"weight": weight})
    found = fitted(tasks.Classification(), data, batch_size=20)
    # Half of the rows count, so the other batch takes both batches' step.
    expected = fitted(tasks.Classification(), SparseDataset(X[:20], y[:20]), lr=0.2)
    assert_close(weights(found.model), weights(expected.model))


HEAVY = SparseDataset(np.ones((101, 1)), [0] * 100 + [1], extras={"weight": [1] * 100 + [100]})


def chance_after(loader, resume=None, **options):
    model = SparseLinear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    options = {"max_epochs": 30, "device_ids": [], **options}
    Trainer(model, tasks.Classification(), sgd(lr=0.02), **options).fit(loader, resume=resume)
    return model.weight.sigmoid().item()


@pytest.mark.parametrize("kind", [SparseLoader, DatasetLoader])
@pytest.mark.parametrize("options", [{}, {"accumulate": 2}], ids=str)
def test_a_heavy_row_does_not_cancel_itself_in_a_small_batch(kind, options):
    assert chance_after(kind(HEAVY, 10, shuffle=True), **options) == pytest.approx(0.5, abs=0.08)


def chances(folder, **options):
    """The last batch has one row. The second run is stopped and resumed."""
    whole = chance_after(SparseLoader(HEAVY, 10, shuffle=True), max_epochs=2, **options)
    chance_after(DatasetLoader(HEAVY, 10, True), folder=folder, max_steps=5, **options)
    return whole, chance_after(DatasetLoader(HEAVY, 10, True), folder, max_epochs=2, **options)


def test_ranks_and_resumes_weigh_rows_alike(tmp_path):
    expected = chances(tmp_path / "alone")
    assert expected[1] == chance_after(DatasetLoader(HEAVY, 10, True), max_epochs=2)
    found = on_ranks(functools.partial(chances, strategy="ddp"), tmp_path / "ranks")
    assert found == [pytest.approx(expected, abs=1e-6)] * 2


def test_a_loss_that_cannot_take_weights_is_refused():
    class Absolute(tasks.Regression):
        def loss_sum(self, outputs, targets):
            return (outputs.flatten() - targets).abs().sum()

    with pytest.raises(ConfigError, match="define loss_terms"):
        fitted(Absolute(), SparseDataset(X, PROBLEMS["values"][1], extras={"weight": WEIGHTS}))


@pytest.mark.parametrize("weight", [-1, np.nan, np.inf])
def test_a_weight_must_be_a_number_from_zero_up(weight):
    with pytest.raises(DataError, match="at 39;"):
        SparseDataset(X, extras={"weight": [1] * 39 + [weight]})


def test_weights_survive_a_loader_that_takes_a_row_at_a_time():
    data = SparseDataset(X, PROBLEMS["two classes"][1], extras={"weight": WEIGHTS}).subset(
        range(5, 40)
    )
    trainer = fitted(tasks.Classification(), data)
    expected = trainer.evaluate(SparseLoader(data))
    assert trainer.evaluate(DatasetLoader(data, 8)) == pytest.approx(expected)


def test_a_metric_that_cannot_take_weights_says_so_in_its_name_and_can_be_monitored():
    data = SparseDataset(X, np.linspace(0, 1, 40), extras={"weight": WEIGHTS})
    task, loader = tasks.Classification(metrics={"own": MeanSquaredError()}), SparseLoader(data)
    best = Trainer(MLP(30, 1), task, device_ids=[], monitor="own", max_epochs=1).fit(loader, loader)
    assert "own_unweighted" in best and "own" not in best


def test_a_metric_for_class_numbers_is_refused_soft_labels():
    data = SparseDataset(X, np.linspace(0, 1, 40))
    task = tasks.Classification(metrics={"f1": F1Score("binary", validate_args=False)})
    with pytest.raises(ConfigError, match="f1 takes class numbers"):
        fitted(task, data).evaluate(SparseLoader(data))


def test_scores_compare_whether_or_not_the_metrics_name_says_unweighted():
    progress, monitor = Progress(), Monitor("own", "max")

    def is_best(**metrics):
        progress.step += 1
        return progress.record({"step": progress.step, **metrics}, monitor, is_regular=True)

    assert is_best(val_own=0.7)
    assert not is_best(val_own_unweighted=0.6)
    assert is_best(val_own_unweighted=0.8)
