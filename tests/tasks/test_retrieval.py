"""The retrieval task and the two-tower model, against dense computations."""

import copy
import functools
import math

import numpy as np
import pytest
import scipy.sparse
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from trainer import SparseDataset, SparseLoader, Trainer, optim
from trainer.errors import ConfigError, DataError
from trainer.models import MLP, TwoTower
from trainer.tables import Table
from trainer.tasks import Retrieval
from trainer.tasks.retrieval import search
from trainer.tasks.retrieval.sampling import Sampler

ROWS, FEATURES = 48, 20


def problem(labels=30, **extras):
    """Rows have up to three labels, and the first has no features."""
    random = np.random.default_rng(0)
    x = random.random((ROWS, FEATURES)) * (random.random((ROWS, FEATURES)) < 0.3)
    x[0] = 0
    rows = np.arange(ROWS).repeat(np.arange(1, ROWS + 1) % 4)
    columns = (random.random(len(rows)) ** 2 * labels).astype(int)
    y = scipy.sparse.csr_array((np.ones(len(rows)), (rows, columns)), shape=(ROWS, labels))
    return SparseDataset(scipy.sparse.csr_array(x), y.sign(), extras=extras)


def tower(labels=30):
    torch.manual_seed(0)
    model = TwoTower(FEATURES, labels, width=8, scale=5)
    torch.nn.init.normal_(model.biases.weight)
    return model


def dense(data):
    return torch.tensor(data.to_scipy().toarray()), torch.tensor(data.targets.toarray())


def logits_by_hand(model, x):
    rows, labels = x @ model.features.weight, model.labels.weight
    lengths = [(each.square().sum(1) + 1e-6).sqrt() for each in (rows, labels)]
    return 5 * rows @ labels.T / torch.outer(*lengths) + model.biases.weight.T


def losses_by_hand(model, x, y):
    shares = y / y.sum(1, keepdim=True).clamp(min=1)
    return F.cross_entropy(logits_by_hand(model, x), shares, reduction="none")


def fitted(data, negatives=8, device_ids=(), **settings):
    model = tower(data.targets.shape[1])
    sgd = functools.partial(optim.SGD, lr=0.05)
    run = Trainer(model, Retrieval(negatives), sgd, list(device_ids), max_epochs=2, **settings)
    run.fit(SparseLoader(data, 16))
    return run


@pytest.mark.parametrize("weights", [None, np.linspace(0, 2, ROWS)], ids=["plain", "weighted"])
def test_with_as_many_negatives_as_labels_a_step_is_that_of_the_full_softmax(weights):
    data = problem() if weights is None else problem(weight=weights)
    model, expected = tower(), tower()
    sgd = functools.partial(optim.SGD, lr=0.05)
    Trainer(model, Retrieval(30), sgd, [], max_epochs=3).fit(SparseLoader(data, ROWS))
    shares = torch.ones(ROWS) if weights is None else torch.tensor(weights).float()
    optimizer = torch.optim.SGD(expected.parameters(), lr=0.05)
    for _ in range(3):
        optimizer.zero_grad()
        (losses_by_hand(expected, *dense(data)) @ shares / shares.sum()).backward()
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("size", [1, 7, 39])
def test_a_sample_s_weights_make_each_label_count_once_on_average(size):
    sampler, totals = Sampler(np.random.default_rng(0).permutation(1 / np.arange(1, 41)), size), 0
    for step in range(draws := 20_000 // size):
        labels, weights = sampler.draw(3, step)
        assert (np.diff(labels) > 0).all() and size / 2 <= len(labels) <= size
        totals += np.bincount(labels, weights, 40)
    assert totals / draws == pytest.approx(np.ones(40), abs=0.35)
    assert totals.mean() / draws == pytest.approx(1, abs=0.03)


def test_the_sampled_loss_is_near_the_full_one_on_average():
    data, model, task = problem(400), tower(400), Retrieval(150)
    task.check_training_rows(data)
    batch, losses = dense(data), []
    for step in range(200):
        task.set_progress(step, 0)
        losses.append(task.step(model, batch).loss_sum.item() / ROWS)
    assert np.std(losses) > 0.001
    assert np.mean(losses) == pytest.approx(losses_by_hand(model, *batch).mean().item(), abs=0.05)


@pytest.mark.parametrize("labels, block", [(4, 4096), (30, 7), (2500, 1024)])
def test_evaluation_and_prediction_rank_all_labels(labels, block, monkeypatch):
    monkeypatch.setattr(search, "BLOCK", block)
    unseen, weights = np.arange(ROWS) % 3, np.linspace(1, 2, ROWS)
    data, model = problem(labels, unseen_labels=unseen, weight=weights), tower(labels)
    x, y = dense(data)
    model.biases.weight.data += 3 * y.amax(0)[:, None]  # So that some labels are found.
    logits = logits_by_hand(model, x).detach()
    best = logits.argsort(1, descending=True)[:, :10]
    hits, counts = y.gather(1, best).numpy(), y.sum(1).long().numpy() + unseen
    gains = [sum(hit / math.log2(at + 2) for at, hit in enumerate(row)) for row in hits]
    ideals = [sum(1 / math.log2(at + 2) for at in range(min(count, 10))) for count in counts]
    has = counts > 0
    expected = {
        "loss": np.average(losses_by_hand(model, x, y).detach(), weights=weights),
        "rows": ROWS,
        "precision_at_1": np.average(hits[:, 0], weights=weights),
        "recall_at_10": np.average(hits.sum(1)[has] / counts[has], weights=weights[has]),
        "ndcg_at_10": np.average(
            np.array(gains)[has] / np.array(ideals)[has], weights=weights[has]
        ),
    }
    run = Trainer(model, Retrieval(), device_ids=[])
    assert hits.any() and run.evaluate(SparseLoader(data, 20)) == pytest.approx(expected, rel=1e-5)
    ranked = run.predict(SparseLoader(data, 20))
    assert ranked.labels.equal(best)
    torch.testing.assert_close(ranked.scores.float(), logits.softmax(1).gather(1, best))
    torch.testing.assert_close(model(x.to_sparse_csr()), logits)


@pytest.mark.parametrize(
    "settings",
    [
        {"micro_batch": 5},
        {"device_ids": [1, 0]},
        {"device_ids": [1], "place": {"labels": "cpu"}},
        {"device_ids": [1, 0], "place": {"labels": "cpu", "features": "cpu"}},
    ],
    ids=str,
)
def test_devices_and_micro_batches_do_not_change_the_result(two_gpus, settings):
    data = problem()
    plain, other = fitted(data), fitted(data, **settings)
    assert not plain.model.labels.weight.allclose(fitted(data, 9).model.labels.weight, atol=1e-3)
    states = other.model.state_dict(), plain.model.state_dict()
    torch.testing.assert_close(*states, atol=1e-4, rtol=1e-4, check_device=False)
    expected = plain.evaluate(SparseLoader(data, 16))
    assert other.evaluate(SparseLoader(data, 16)) == pytest.approx(expected, rel=1e-4)
    assert other.predict(SparseLoader(data, 16)).labels.equal(
        plain.predict(SparseLoader(data, 16)).labels
    )


def test_it_trains_in_half_precision(device):
    data, ids = problem(), [] if device.type == "cpu" else [device.index]
    runs = fitted(data), fitted(data, device_ids=ids, precision="bf16")
    full, half = (run.evaluate(SparseLoader(data, 16))["loss"] for run in runs)
    assert half == pytest.approx(full, rel=0.05)


def test_every_table_gets_the_fused_update(monkeypatch):
    update, kinds = Table.update, []

    def recorded(table, rule, gradient, state):
        kinds.append(type(gradient).__name__)
        update(table, rule, gradient, state)

    monkeypatch.setattr(Table, "update", recorded)
    fitted(problem())
    assert kinds == ["Product"] * 3 * 6


class LargestResult(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        for each in tree_leaves(result):
            if isinstance(each, torch.Tensor) and each.layout == torch.strided:
                self.elements = max(self.elements, 0 if operator.is_view else each.numel())
        return result


def test_no_tensor_of_a_step_or_an_evaluation_follows_the_number_of_labels():
    labels = 300_000
    run, loader = fitted(problem(labels)), SparseLoader(problem(labels), 16)
    with LargestResult() as largest:
        run.evaluate(loader)
        run.task.step(run.model, next(iter(loader))).loss_sum.backward()
    assert 0 < largest.elements <= 16 * search.BLOCK < labels


def test_a_new_model_starts_at_the_labels_frequencies():
    data, model = problem(), TwoTower(FEATURES, 30)
    still = functools.partial(optim.SGD, lr=0.0)
    Trainer(model, Retrieval(), still, [], max_steps=1).fit(SparseLoader(data))
    counts = dense(data)[1].sum(0) + 0.5
    torch.testing.assert_close(model(torch.zeros(1, FEATURES)).softmax(1)[0], counts / counts.sum())


def test_a_label_s_number_means_a_set_of_one():
    x, numbers, model = dense(problem())[0], torch.arange(ROWS) % 30, tower()
    task = Retrieval(8)
    as_sets = task.step(copy.deepcopy(model), (x, F.one_hot(numbers, 30).float()))
    torch.testing.assert_close(task.step(model, (x, numbers)).loss_sum, as_sets.loss_sum)


@pytest.mark.parametrize(
    "targets, message",
    [
        (torch.ones(2, 29), "a column for each label"),
        (torch.ones(2), "a whole number for each row"),
        (torch.tensor([0, 30]), "run from 0 to 30"),
        (torch.full((2, 30), 0.5), "other values than 1"),
    ],
)
def test_unfit_targets_are_refused(targets, message):
    with pytest.raises(DataError, match=message):
        Retrieval().step(tower(), (torch.ones(2, FEATURES), targets))


def test_unfit_models_and_options_are_refused():
    with pytest.raises(ConfigError, match="Use model=two_tower"):
        Retrieval().step(MLP(FEATURES, 30), dense(problem()))
    with pytest.raises(ConfigError, match=r"task\.negatives is 0"):
        Retrieval(negatives=0)
    with pytest.raises(ConfigError, match=r"model\.scale is 0"):
        TwoTower(3, 3, scale=0)
