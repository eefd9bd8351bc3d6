"""A layer's table lasts as long as its weight, and no longer."""

import copy
import weakref

import pytest
import torch
from torch import nn

from tests.support.data import dataset
from trainer import SparseLinear, SparseLoader, Trainer, optim, tasks


def test_a_layer_keeps_one_table_through_training_but_not_its_average():
    data = dataset()
    layer = SparseLinear(data.shape[1], 1)
    table = layer.table
    trainer = Trainer(layer, tasks.Classification(), device_ids=[], max_steps=3, ema_decay=0.9)
    trainer.fit(SparseLoader(data, 16))
    assert layer.table is table and table.average is None


def test_a_copy_has_a_table_of_its_own():
    layer = SparseLinear(3, 2)
    table, twin = layer.table, copy.deepcopy(layer)
    assert twin.table is not table and twin.table.weight is twin.weight


@pytest.mark.parametrize(
    "replace",
    [
        lambda layer: setattr(layer, "weight", nn.Parameter(torch.ones(3, 2))),
        lambda layer: layer.load_state_dict(SparseLinear(3, 2).state_dict(), assign=True),
        lambda layer: layer.to("meta"),
    ],
)
def test_a_replaced_weight_is_freed(replace):
    layer = SparseLinear(3, 2)
    old = weakref.ref(layer.table.weight)
    replace(layer)
    assert old() is None and layer.table.weight is layer.weight


def test_a_step_that_was_cut_short_leaves_no_gradient_for_the_next_fit(monkeypatch):
    def fit(model):
        trainer = Trainer(model, tasks.Classification(), device_ids=[], max_steps=3)
        trainer.fit(SparseLoader(dataset(), 16))
        return model.state_dict()

    def interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    model = nn.Sequential(SparseLinear(30, 4), nn.Linear(4, 1))
    twin = copy.deepcopy(model)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(optim.Adagrad, "take_gradients", interrupt)
        fit(model)
    torch.testing.assert_close(fit(model), fit(twin), atol=0, rtol=0)
