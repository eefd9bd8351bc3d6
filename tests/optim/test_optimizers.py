import contextlib
import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tests.support.data import csr, matrix
from trainer import SparseLinear, optim
from trainer.errors import ConfigError, DataError
from trainer.tables import Deferring

RULES = [
    ("SGD", {}),
    ("SGD", {"momentum": 0.9, "weight_decay": 0.1}),
    ("Adagrad", {}),
    ("Adagrad", {"weight_decay": 0.1, "initial_accumulator_value": 0.3}),
    ("Adam", {"eps": 1e-4}),
    ("Adam", {"weight_decay": 0.1, "betas": (0.5, 0.8)}),
]


def lazy_step(optimizer, table, touched):
    """The reference: torch's dense step, undone in every row that the batch did not hold."""
    before = table.detach().clone(), copy.deepcopy(optimizer.state[table])
    optimizer.step()
    idle = ~touched
    table.data[idle] = before[0][idle]
    for name, value in optimizer.state[table].items():
        if name != "step" and value is not None:
            value[idle] = before[1][name][idle] if name in before[1] else 0


@pytest.mark.parametrize(("name", "options"), RULES)
@pytest.mark.parametrize("outputs", [1, 72])
@pytest.mark.parametrize("deferred", [False, True])
def test_rows_follow_torchs_dense_rule(device, name, options, outputs, deferred):
    torch.manual_seed(0)
    reference = SparseLinear(30, outputs)
    layer = copy.deepcopy(reference).to(device)
    ours = getattr(optim, name)(layer.parameters(), lr=0.05, **options)
    theirs = getattr(torch.optim, name)(reference.parameters(), lr=0.05, **options)
    for seed in range(6):
        x = matrix(5, density=0.15 * (seed != 2), seed=seed)
        ours.zero_grad(), theirs.zero_grad()
        table = layer.table
        with Deferring([table]) if deferred else contextlib.nullcontext():
            for _ in range(1 + seed % 2):  # Sometimes the table is used twice.
                (layer(csr(x, device)) - 1).square().sum().backward()
                (reference(csr(x).to_dense()) - 1).square().sum().backward()
        assert (layer.weight.grad is None) == deferred
        ours.step(deferred={layer.weight: table})
        lazy_step(theirs, reference.weight, torch.from_numpy(np.isin(np.arange(30), x.indices)))
    assert_close(layer.cpu().state_dict(), reference.state_dict(), atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize(("name", "options"), RULES)
def test_sparse_embeddings_with_repeats(device, name, options):
    torch.manual_seed(0)
    reference = nn.Embedding(12, 8)
    table = nn.Embedding.from_pretrained(reference.weight.clone(), False, sparse=True).to(device)
    ours = getattr(optim, name)(table.parameters(), lr=0.05, **options)
    theirs = getattr(torch.optim, name)(reference.parameters(), lr=0.05, **options)
    for _ in range(4):
        ids = torch.randint(12, (9,))
        ours.zero_grad(), theirs.zero_grad()
        table(ids.to(device)).sin().sum().backward(), reference(ids).sin().sum().backward()
        ours.step()
        lazy_step(theirs, reference.weight, torch.isin(torch.arange(12), ids))
    assert_close(table.weight.cpu(), reference.weight, atol=2e-5, rtol=1e-4)


def test_a_gradient_of_single_elements():
    weight = nn.Parameter(torch.ones(3, 4))
    weight.grad = torch.sparse_coo_tensor([[0, 2, 2], [1, 3, 3]], [1.0, 2.0, 3.0], (3, 4))
    optim.SGD([weight], lr=0.1).step()
    assert_close(weight.detach(), 1 - 0.1 * weight.grad.to_dense())


def test_closure_state_dict_and_scheduler():
    def train(pause):
        torch.manual_seed(0)
        layer = SparseLinear(30, 8)
        optimizer = optim.Adam(layer.parameters(), lr=0.1)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        for step in range(4):
            if step == pause:
                saved = optimizer.state_dict(), scheduler.state_dict()
                optimizer = optim.Adam(layer.parameters())
                scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
                optimizer.load_state_dict(saved[0]), scheduler.load_state_dict(saved[1])
            optimizer.zero_grad()
            optimizer.step(lambda step=step: layer(csr(matrix(seed=step))).sin().sum().backward())
            scheduler.step()
        return layer.state_dict()

    assert_close(train(pause=2), train(pause=None), atol=0, rtol=0)


@pytest.mark.parametrize("limit", [0.5, 1000.0])
def test_clipping_equals_dense_and_stays_sparse(device, limit):
    models = [
        nn.Sequential(nn.Embedding(5, 8, sparse=flag), nn.Linear(8, 2)) for flag in (True, False)
    ]
    models[1].load_state_dict(models[0].state_dict())
    for model in models:
        model.to(device)(torch.tensor([1, 1, 3, 1], device=device)).sum().backward()
    norm = optim.clip_grad_norm_(models[0].parameters(), limit)
    assert_close(norm, nn.utils.clip_grad_norm_(models[1].parameters(), limit))
    assert models[0][0].weight.grad.is_sparse
    assert_close(*([p.grad.to_dense() for p in model.parameters()] for model in models))


def test_warmup_then_cosine():
    optimizer = optim.SGD([nn.Parameter(torch.zeros(1))], lr=2.0)
    scheduler, rates = optim.WarmupCosine(optimizer, total_steps=6, warmup_steps=2), []
    for _ in range(7):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step(), scheduler.step()
    assert rates == pytest.approx([1, 2, 2, 1 + 0.5**0.5, 1, 1 - 0.5**0.5, 0])


def test_a_profiler_sees_the_step():
    optimizer = optim.SGD([nn.Parameter(torch.zeros(1))])
    with torch.autograd.profiler.profile() as profile:
        optimizer.step()
    assert "Optimizer.step#SGD.step" in [event.name for event in profile.function_events]


def test_a_gradient_with_a_row_outside_the_table_never_reaches_a_kernel():
    weight = nn.Parameter(torch.ones(3, 8))
    weight.grad = torch.sparse_coo_tensor([[3]], torch.ones(1, 8), (3, 8), check_invariants=False)
    with pytest.raises(DataError, match=r"outside 0\.\.2"):
        optim.SGD([weight]).step()


def test_bad_options_are_named():
    with pytest.raises(ConfigError, match=r"optimizer.lr is -1"):
        optim.SGD([nn.Parameter(torch.zeros(1))], lr=-1)


def test_clipping_takes_a_single_tensor_as_torchs_does():
    weight = nn.Parameter(torch.zeros(2, 2))
    weight.grad = torch.full((2, 2), 3.0)
    assert optim.clip_grad_norm_(weight, 1) == 6
    assert_close(weight.grad, torch.full((2, 2), 0.5))
