"""Optimizers with `train()` and `eval()`."""

import functools

import pytest
import schedulefree
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from tests.support.data import dataset, ids_of, weights
from tests.support.user_code import Net, SignalAt
from trainer import Callback, SparseLoader, Trainer, load_checkpoint
from trainer.errors import Interrupted
from trainer.tasks import Classification

MAKE = functools.partial(schedulefree.AdamWScheduleFree, lr=0.05)


def fit(folder=None, stop=None, device_ids=(), val=None, **options):
    torch.manual_seed(0)
    model = Net(30, 1)
    options |= {"folder": folder, "callbacks": [SignalAt(stop)], "max_epochs": 2}
    trainer = Trainer(model, Classification(), MAKE, device_ids, **options)
    metrics = trainer.fit(SparseLoader(dataset(), 13), val, resume=folder and "auto")
    return weights(model), metrics


def test_what_is_evaluated_saved_and_left_are_the_evaluation_weights(device, tmp_path):
    torch.manual_seed(0)
    model, batches = Net(30, 1), SparseLoader(dataset(), 13, layout="dense")
    optimizer = MAKE(model.parameters())
    optimizer.train()
    for x, y in [*batches, *batches]:
        optimizer.zero_grad()
        F.binary_cross_entropy_with_logits(model(x)[:, 0], y.float()).backward()
        optimizer.step()
    optimizer.eval()
    loss = Trainer(model, Classification(), device_ids=[]).evaluate(batches)["loss"]

    _, metrics = fit(tmp_path, device_ids=ids_of(device), val=SparseLoader(dataset(), 13))
    saved = load_checkpoint(tmp_path / "checkpoints/last.pt")["model"]
    assert metrics["loss"] == pytest.approx(loss, abs=1e-5)
    for actual in (saved, fit(device_ids=ids_of(device))[0]):
        assert_close(actual, weights(model), atol=1e-5, rtol=1e-4, check_device=False)


def test_neither_saving_nor_resuming_changes_a_bit(tmp_path):
    for step in range(1, 9):
        with pytest.raises(Interrupted):
            fit(tmp_path, step)
    assert_close([fit(tmp_path), fit(eval_every=1)], [fit()] * 2, atol=0, rtol=0)


def test_a_callbacks_change_to_the_evaluation_weights_lasts():
    class Raise(Callback):
        def on_evaluation(self, event):
            if event.epoch == 1:
                event.model.head.bias.data += 100

    model = Net(30, 1)
    trainer = Trainer(model, Classification(), MAKE, [], callbacks=[Raise()], max_epochs=2)
    trainer.fit(SparseLoader(dataset(), 13))
    assert model.head.bias > 10
