"""`trainer.sync_batch_norm`, against torch's own batch norm on one device."""

import gc

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.support.data import sgd, weights
from tests.support.ranks import on_ranks
from trainer import Trainer, tasks
from trainer.errors import ConfigError

X = torch.randn(33, 2, 4, 4, generator=torch.Generator().manual_seed(0)) + 3
Y = torch.arange(33) % 2
BATCHES = [(X[rows], Y[rows]) for rows in (slice(0, 17), slice(17, 30), slice(30, 33))]


def fit(model=None, **options):
    torch.manual_seed(0)
    model = model or nn.Sequential(
        nn.Conv2d(2, 3, 2),
        nn.BatchNorm2d(3, momentum=None),
        nn.Tanh(),
        nn.Flatten(),
        nn.BatchNorm1d(27, affine=False),
        nn.Linear(27, 1),
    )
    options = {"device_ids": [], "max_epochs": 2} | options
    Trainer(model, tasks.Classification(), sgd(), **options).fit(BATCHES)
    return weights(model)


@pytest.mark.parametrize("place", [None, {"1": "cpu"}])
def test_replicas_give_the_weights_and_statistics_of_one_device(two_gpus, place):
    expected = fit()
    synced = fit(device_ids=[1, 0], sync_batch_norm=True, place=place)
    torch.testing.assert_close(synced, expected, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(fit(device_ids=[1, 0])["5.weight"], expected["5.weight"], atol=1e-3)


def _synced():
    return fit(strategy="ddp", sync_batch_norm=True)


@pytest.mark.slow
def test_ranks_do_too_even_if_one_has_no_rows():
    for of_a_rank in on_ranks(_synced):
        torch.testing.assert_close(of_a_rank, fit(), atol=1e-4, rtol=1e-4)


# After an error in a replica's thread, torch 2.11's checkpoint cleans up in the wrong one.
@pytest.mark.filterwarnings("ignore:.*_checkpoint_without_reentrant_generator")
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_batch_norm_is_refused(sim, reentrant):
    class Recomputed(nn.Sequential):
        def forward(self, x):
            return checkpoint(self[1], self[0](x.flatten(1)), use_reentrant=reentrant)

    with pytest.raises(ConfigError, match="activation checkpointing"):
        fit(
            Recomputed(nn.Linear(32, 1), nn.BatchNorm1d(1)), device_ids=[1, 0], sync_batch_norm=True
        )
    gc.collect()


@pytest.mark.parametrize("first_kept", [4, 8])
def test_a_device_may_have_no_rows_for_a_norm(first_kept, sim):
    class Routed(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.head = nn.BatchNorm1d(4), nn.Linear(4, 1)

        def forward(self, x):
            is_kept = x[:, 0] >= first_kept
            return self.head(x.index_put([is_kept], self.norm(x[is_kept])))

    def train(ids):
        torch.manual_seed(0)
        model, x = Routed(), torch.arange(8.0)[:, None] * torch.arange(1, 5)
        options = {"max_steps": 1, "sync_batch_norm": True}
        Trainer(model, tasks.Regression(), sgd(), ids, **options).fit([(x, x[:, 0])])
        return weights(model)

    torch.testing.assert_close(train([0, 1]), train([0]))
