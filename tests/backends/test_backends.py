"""Every back end against SciPy, and against torch's for the update rules."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from tests.support.data import csr, matrix
from trainer import SparseLinear
from trainer.backends import BACKENDS, Rule, StoredRows, backend_for
from trainer.layouts import Csr
from trainer.optim import lazy
from trainer.optim.base import LazyOptimizer

SEEDS = range(8)


@pytest.fixture(params=BACKENDS, ids=lambda backend: backend.name)
def backend(request):
    return request.param


def case(seed):
    random = np.random.default_rng(seed)
    rows, width = int(random.integers(1, 20)), int(random.choice([1, 30, 4097]))
    x = matrix(rows, width, random.choice([0, 0.01, 0.5]), seed)
    return x, Csr.from_arrays((x.indptr, x.indices, x.data), width), int(random.choice([1, 8]))


def test_gathering_rows(backend):
    for seed in SEEDS:
        x, parts, _ = case(seed)
        rows = np.random.default_rng(seed).integers(x.shape[0], size=seed)
        stored = StoredRows(x.indptr.astype(np.int64), parts.columns, parts.values, parts.width)
        gathered = backend.gather_rows(stored, rows).as_layout("dense")
        np.testing.assert_array_equal(gathered, x.toarray()[rows])


def test_product_gradient_and_compaction(backend):
    for seed in SEEDS:
        x, parts, outputs = case(seed)
        table, upstream = torch.randn(x.shape[1], outputs), torch.randn(x.shape[0], outputs)
        used = np.unique(x.indices)
        backend.check(parts)
        np.testing.assert_allclose(backend.multiply(parts, table), x @ table.numpy(), atol=1e-4)

        gradient = backend.gradient(parts, upstream)
        expected = (x.T @ upstream.numpy())[used]
        np.testing.assert_array_equal(gradient.rows, used)
        np.testing.assert_allclose(backend.multiply_out(gradient), expected, atol=1e-4)

        rows, narrow = backend.compact(parts)
        np.testing.assert_array_equal(rows, used)
        np.testing.assert_array_equal(narrow.as_layout("dense"), x.toarray()[:, used])


def test_summing_repeats(backend):
    rows, values = torch.randint(9, (30,)), torch.randn(30, 8)
    distinct, sums = backend.sum_repeats(rows, values, 9)
    assert distinct.tolist() == sorted(set(rows.tolist()))
    assert_close(sums, torch.zeros(9, 8).index_add(0, rows, values)[distinct])


@pytest.mark.parametrize(
    "kind", [lazy.PlainRule, lazy.MomentumRule, lazy.AdagradRule, lazy.AdamRule]
)
def test_updates_equal_the_rule_on_whole_tensors(backend, kind):
    rule = kind(lr=0.1, weight_decay=0.01, eps=1e-3, beta=0.8, beta2=0.9)
    for seed in SEEDS:
        x, parts, outputs = case(seed)
        upstream = torch.randn(x.shape[0], outputs)
        before = [torch.rand(x.shape[1], outputs) for _ in range(1 + len(rule.state))]
        actual, whole = ([tensor.clone() for tensor in before] for _ in range(2))
        backend.update(rule, backend.gradient(parts, upstream), actual[0], actual[1:])

        dense = torch.from_numpy(x.T @ upstream.numpy())
        rule.apply(whole[:1], [dense], [[tensor] for tensor in whole[1:]])
        is_used = torch.from_numpy(np.isin(np.arange(x.shape[1]), x.indices))[:, None]
        expected = [torch.where(is_used, new, old) for new, old in zip(whole, before, strict=True)]
        assert_close(actual, expected, atol=1e-5, rtol=1e-4)


def test_each_tensor_gets_the_first_back_end_that_takes_it(sim):
    table = torch.ones(3, 2)
    tensors = table, table.double(), table.T, table.to("cuda:1")
    assert [backend_for(each).name for each in tensors] == ["numba", "torch", "torch", "torch"]


def test_a_new_rule_needs_no_kernel():
    class SignRule(Rule):
        def apply(self, weights, grads, state):
            for weight, grad in zip(weights, grads, strict=True):
                weight -= self.lr * grad.sign()

    class SignSGD(LazyOptimizer):
        def _rule(self, group, step):
            return SignRule(group["lr"], 0.0)

    layer, x = SparseLinear(30, 8), matrix(5)
    expected = layer.weight.detach() - 0.5 * torch.from_numpy(np.sign(x.sum(0)))[:, None]
    layer(csr(x)).sum().backward()
    SignSGD(layer.parameters(), lr=0.5).step()
    assert_close(layer.weight.detach(), expected)
