import itertools

import pytest
import torch
from torch.testing import assert_close

from tests.support.data import csr, matrix
from trainer.models import MLP, FactorizationMachine


def test_factorization_machine_equals_the_sum_over_pairs(device):
    model, x = FactorizationMachine(9, 2, factors=4, normalise=False), csr(matrix(7, 9, 0.5))
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter)
    dense, vectors = x.to_dense(), model.vectors.weight.view(9, 2, 4)
    expected = dense @ model.linear.weight + model.linear.bias
    for i, j in itertools.combinations(range(9), 2):
        expected = expected + (dense[:, i] * dense[:, j])[:, None] * (vectors[i] * vectors[j]).sum(
            1
        )
    wanted = torch.autograd.grad(expected.sin().sum(), list(model.parameters()))
    model.to(device)
    for batch in (x, dense):
        out = model(batch.to(device))
        grads = torch.autograd.grad(out.sin().sum(), list(model.parameters()))
        assert grads[-1].is_sparse == (batch is x)
        actual = [out.cpu(), *(grad.to_dense().cpu() for grad in grads)]
        assert_close(actual, [expected, *wanted], atol=1e-3, rtol=1e-3)


def test_normalised_it_takes_the_mean_over_the_pairs(device):
    x = csr(matrix(7, 9, 0.5) != 0).float()
    summed, mean = (FactorizationMachine(9, 1, normalise=each) for each in (False, True))
    torch.nn.init.normal_(summed.vectors.weight)
    mean.load_state_dict(summed.state_dict())
    pairs = [max(len([*itertools.combinations(row.nonzero(), 2)]), 1) for row in x.to_dense()]
    for batch in (x, x.to_dense()):
        actual = mean.to(device)(batch.to(device)).cpu()
        assert_close(actual, summed(x) / torch.tensor(pairs)[:, None], atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("hidden", [[8], [8, 5]])
def test_mlp_takes_sparse_and_dense_alike(hidden):
    model, x = MLP(30, 3, hidden, dropout=0.5), csr(matrix())
    assert not torch.equal(model(x), model(x))
    assert_close(model.eval()(x), model(x.to_dense()))


def test_a_factorization_machines_weights_say_whether_it_takes_the_mean():
    summed, mean = FactorizationMachine(9, 1, normalise=False), FactorizationMachine(9, 1)
    plain = FactorizationMachine(9, 1)
    assert plain.normalise and summed.state_dict()._metadata[""] == {"version": 1}  # As in 0.1.0.
    for source in (summed, mean):
        plain.load_state_dict(source.state_dict())
        assert plain.normalise == source.normalise
