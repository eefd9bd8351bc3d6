"""The number of threads changes no result, and idle ones sleep while the cores are shared."""

import functools
import os
import subprocess
import sys
import time

import numpy as np
import pytest
import scipy.sparse
import torch
from torch.testing import assert_close

from tests.support.data import weights
from trainer import Callback, SparseDataset, SparseLoader, Trainer, models, optim, tasks
from trainer.backends.cpu import cores as watching
from trainer.backends.cpu import threads
from trainer.backends.cpu.cores import Cores, cores

FIELDS = [300] * 10
MODELS = {
    "deepfm": functools.partial(models.DeepFM, FIELDS, factors=10, hidden=[100, 50]),
    "mlp": functools.partial(models.MLP, sum(FIELDS), hidden=[70, 33, 7], dropout=0.1),
    "linear": functools.partial(models.Linear, sum(FIELDS)),
    "fm": functools.partial(models.FactorizationMachine, sum(FIELDS), factors=2),
    "dcn": functools.partial(models.DCN, FIELDS, factors=5, hidden=[50]),
}


@pytest.fixture(autouse=True)
def _one_thread_afterwards():
    yield
    cores.release()
    torch.set_num_threads(1)


def problem(kind, rows=2503):
    random = np.random.default_rng(0)
    x = scipy.sparse.random_array((rows, sum(FIELDS)), density=0.005, rng=random)
    if kind == "labels":
        labels = scipy.sparse.random_array((rows, 37), density=0.1, rng=random).sign()
        return SparseDataset(x, labels), tasks.Multilabel(), 37
    classes = {"binary": 2, "classes": 37}[kind]
    outputs = 1 if classes == 2 else classes
    return SparseDataset(x, random.integers(classes, size=rows)), tasks.Classification(), outputs


def train(count, model, kind, **options):
    torch.set_num_threads(count)
    torch.manual_seed(0)
    data, task, outputs = problem(kind)
    model = MODELS[model](out_features=outputs)
    trainer = Trainer(model, task, optim.Adam, [], max_epochs=2, **options)
    trainer.fit(SparseLoader(data, 2101, shuffle=True))
    scores = trainer.predict(SparseLoader(data, 700))
    return weights(model), trainer.progress.history, scores.float()


@pytest.mark.wide
@pytest.mark.parametrize(
    ("model", "kind", "options"),
    [
        *((model, "binary", {}) for model in MODELS),
        ("deepfm", "classes", {}),
        ("mlp", "labels", {}),
        ("fm", "labels", {}),
        ("mlp", "binary", {"clip_norm": 0.01}),
    ],
    ids=str,
)
def test_a_bundled_model_trains_to_the_same_bits(monkeypatch, model, kind, options):
    for name in "_GRAIN", "_SLEEPING_GRAIN":  # So that every kernel is divided.
        monkeypatch.setattr(threads, name, 1000)
    expected = train(1, model, kind, **options)
    for count in 2, 3:
        assert_close(train(count, model, kind, **options), expected, atol=0, rtol=0)


def test_the_users_number_of_threads_stands():
    seen = set()

    class Looking(Callback):
        def on_step(self, event):
            seen.add(torch.get_num_threads())

    train(3, "mlp", "binary", callbacks=[Looking()])
    assert seen == {3} and torch.get_num_threads() == 3


def watch_with(monkeypatch, *free_cores):
    """Yields what is made of each of these numbers of free cores, with two threads."""
    samples = [watching._Sample(0, 0)]
    monkeypatch.setattr(watching._Sample, "now", lambda: samples[-1])
    torch.set_num_threads(2)
    own = Cores()
    for free in free_cores:
        samples.append(watching._Sample(samples[-1].clock + 1, samples[-1].spare + free))
        own._next_look = 0
        own.watch()
        yield own.are_shared, own._team is not None
    own.release()
    yield own._team is not None


def test_threads_sleep_only_while_they_lack_cores(monkeypatch):
    found = list(watch_with(monkeypatch, 1.9, 1, 16, 0.5))
    assert found == [(False, False), (True, True), (False, False), (True, True), False]


def test_the_users_wait_policy_stands(monkeypatch):
    monkeypatch.setenv("OMP_WAIT_POLICY", "ACTIVE")
    assert list(watch_with(monkeypatch, 1)) == [(True, False), False]


@pytest.mark.slow
def test_other_programs_are_noticed():
    torch.set_num_threads(max(len(os.sched_getaffinity(0)), 2))
    program = "print(flush=True)\nwhile True: pass"
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        own = Cores()
        time.sleep(0.5)
        own.watch()
        other.kill()
    own.release()
    assert own.are_shared
