"""The optimizer that a model gets if none is chosen."""

import copy
import functools
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

from tests.support.data import weights
from tests.support.ranks import on_ranks
from trainer import Callback, SparseLinear, Trainer, models, optim
from trainer.errors import ConfigError
from trainer.tasks import Classification

TOKENS = torch.randint(20, (1280, 12), generator=torch.Generator().manual_seed(0))
ROWS = list(zip(TOKENS, (TOKENS == 3).any(1).long(), strict=True))


class Encoder(nn.Module):
    def __init__(self, is_sparse, width=32):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.head = nn.Embedding(20, width, sparse=is_sparse), nn.Linear(width, 1)
        layer = nn.TransformerEncoderLayer(width, 4, 2 * width, dropout=0, batch_first=True)
        self.layers = nn.TransformerEncoder(layer, 3)

    def forward(self, x):
        return self.head(self.layers(self.words(x)).mean(1))


def fit(model, optimizer=optim.auto, resume=None, **options):
    trainer = Trainer(model, Classification(), optimizer, [], **{"max_steps": 3} | options)
    trainer.fit(DataLoader(ROWS, 32), resume=resume)
    return trainer


def chosen_for(model):
    trainer = Trainer(model, Classification(), device_ids=[], max_steps=1)
    trainer.fit([(torch.ones(2, 8), torch.ones(2).long())])
    return type(trainer.optimizer).__name__, trainer.optimizer.param_groups[-1]["lr"]


def layers(*widths):
    return [nn.Linear(a, b) for a, b in itertools.pairwise(widths)]


def test_the_choice():
    assert chosen_for(models.MLP(8, 1, [4, 4, 4, 4])) == ("Adagrad", 0.1)
    assert chosen_for(nn.Sequential(*layers(8, 4, 1))) == ("Adagrad", 0.1)
    assert chosen_for(nn.Sequential(SparseLinear(8, 4), *layers(4, 4, 1))) == ("Adagrad", 0.1)
    assert chosen_for(nn.Sequential(*layers(8, 4, 4, 1))) == ("Adam", 0.001)
    assert chosen_for(nn.Sequential(*layers(8, 1000, 1000, 1))) == ("Adam", 0.0005)


@pytest.mark.parametrize("is_sparse", [False, True])
def test_a_transformer_learns(is_sparse):
    trainer = fit(Encoder(is_sparse), max_steps=120)
    assert trainer.evaluate(DataLoader(ROWS, 256))["accuracy"] > 0.95


def test_a_table_takes_torchs_adagrad_and_the_rest_torchs_adam():
    model = Encoder(is_sparse=True)
    expected = copy.deepcopy(model)
    expected.words.sparse = False
    table, *rest = expected.parameters()
    both = [torch.optim.Adagrad([table], 0.05, initial_accumulator_value=0.1, eps=1e-4)]
    both += [torch.optim.Adam(rest, 0.002, eps=1e-4)]
    for _, (x, y) in zip(range(3), DataLoader(ROWS, 32), strict=False):
        expected.zero_grad()
        F.binary_cross_entropy_with_logits(expected(x)[:, 0], y.float()).backward()
        for each in both:
            each.step()
    options = {"lr": 0.05, "dense_lr": 0.002, "initial_accumulator_value": 0.1, "eps": 1e-4}
    fit(model, functools.partial(optim.auto, **options))
    assert_close(weights(model), weights(expected), atol=1e-5, rtol=1e-4)


def test_layers_that_are_unfrozen_beside_a_table_take_adam():
    class Unfreeze(Callback):
        def on_step(self, event):
            event.model.requires_grad_(True)

    model = Encoder(is_sparse=True).requires_grad_(False)
    model.words.requires_grad_(True)
    state = fit(model, callbacks=[Unfreeze()]).optimizer.state
    assert "sum" in state[model.words.weight] and "sum" not in state[model.head.weight]


@pytest.mark.parametrize("first", [optim.auto, optim.Adagrad])
def test_a_resume_keeps_the_choice(tmp_path, first):
    fit(Encoder(True), first, folder=tmp_path, max_steps=2)
    resumed = fit(Encoder(True), resume=tmp_path)
    assert_close(weights(resumed.model), weights(fit(Encoder(True), first).model), atol=0, rtol=0)


def rates(**options):
    return [each["lr"] for each in fit(Encoder(True, 128), **options).optimizer.param_groups]


def test_sharding_does_not_change_the_choice():
    found = on_ranks(functools.partial(rates, strategy="ddp", shard="all"))
    assert found == [rates()] * 2 and rates()[1] < 0.001


def test_an_option_that_the_chosen_optimizer_lacks_is_refused():
    with pytest.raises(ConfigError, match="add optimizer=adagrad"):
        fit(Encoder(False), functools.partial(optim.auto, initial_accumulator_value=0.1))
    with pytest.raises(ConfigError, match="gets only Adagrad"):
        fit(nn.Linear(12, 1), functools.partial(optim.auto, dense_lr=0.1))
