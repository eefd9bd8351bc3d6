"""Every back end against SciPy, and against torch's for the update rules."""

import itertools

import numpy as np
import pytest
import scipy.sparse
import torch
from torch.testing import assert_close

from tests.support.data import csr, matrix, triton_backend
from trainer import SparseLinear
from trainer.backends import (
    NUMBA,
    TORCH,
    Product,
    Rows,
    Rule,
    StoredRows,
    backend_for,
    rules,
    using,
)
from trainer.optim.lazy import LazyOptimizer
from trainer.placement.layouts import Csr

SEEDS = range(24)
OUTPUTS = 1, 3, 8, 32, 41
RULES = rules.PlainRule, rules.MomentumRule, rules.AdagradRule, rules.AdamRule


REAL = pytest.mark.gpus(1)


@pytest.fixture(
    params=[
        "numba on cpu",
        "torch on cpu",
        "triton on simulated",
        pytest.param("torch on real", marks=REAL),
        pytest.param("triton on real", marks=REAL),
    ]
)
def place(request):
    """A back end, and a device for it. The current GPU is another, where there are two."""
    name, _, where = request.param.split()
    if where == "simulated":
        request.getfixturevalue("sim")
    device = torch.device({"cpu": "cpu", "simulated": "cuda:1", "real": "cuda:0"}[where])
    return {"numba": NUMBA, "torch": TORCH}.get(name) or triton_backend(), device


def case(seed, device):
    """Runs of every length, both ways, so that they start and end anywhere in a GPU's chunks."""
    random = np.random.default_rng(seed)
    torch.manual_seed(seed)
    rows, width = int(random.choice([1, 7, 90])), int(random.choice([1, 30, 4097]))
    density = random.choice([0, 0.05, 0.5, 1]) * min(1, 400 / (rows * width))
    x = matrix(rows, width, density, seed).toarray()
    if seed % 2:
        x[:, random.integers(width)] = 1
    x = scipy.sparse.csr_array(x)
    return x, parts_of(x, device, wide=seed % 3 == 0), OUTPUTS[seed % len(OUTPUTS)]


def parts_of(x, device, wide=False):
    kind = torch.int64 if wide else torch.int32
    offsets, columns = (torch.tensor(a, dtype=kind, device=device) for a in (x.indptr, x.indices))
    return Csr(offsets, columns, torch.tensor(x.data, device=device), x.shape[1])


def assert_sums(backend, actual, used, expected):
    """The rows in use, and after them only padding."""
    rows, values = actual.rows.cpu().numpy(), actual.values.cpu().numpy()
    assert actual.is_distinct != backend.pads
    np.testing.assert_array_equal(rows[: len(used)], used)
    np.testing.assert_allclose(values[: len(used)], expected[used], atol=1e-4, rtol=1e-4)
    assert len(rows) == len(used) or backend.pads
    assert (rows[len(used) :] == used[-1:]).all() and not values[len(used) :].any()


def test_gathering_rows(place):
    backend, device = place
    for seed in SEEDS:
        x = case(seed, device)[0]
        rows = np.random.default_rng(seed).integers(x.shape[0], size=[0, 1, 5, 300][seed % 4])
        rows = rows if x.nnz < 50 * x.shape[0] else rows[:3]
        stored = StoredRows(x.indptr.astype(np.int64), *parts_of(x, device)[1:])
        gathered = backend.gather_rows(stored, rows).as_layout("dense")
        np.testing.assert_array_equal(gathered.cpu(), x.toarray()[rows])


@pytest.mark.wide
def test_product_gradient_and_compaction(place):
    backend, device = place
    for seed in SEEDS:
        x, parts, outputs = case(seed, device)
        table, upstream = torch.randn(x.shape[1], outputs), torch.randn(x.shape[0], outputs)
        used = np.unique(x.indices)
        backend.check(parts)
        product = backend.multiply(parts, table.to(device))
        np.testing.assert_allclose(product.cpu(), x @ table.numpy(), atol=1e-4)

        gradient, expected = Product(parts, upstream.to(device)), x.T @ upstream.numpy()
        assert_sums(backend, backend.multiply_out(gradient), used, expected)
        np.testing.assert_allclose(backend.multiply_out_whole(gradient).cpu(), expected, atol=1e-4)

        rows, narrow = backend.compact(parts)
        narrow = narrow.as_layout("dense").cpu().numpy()
        np.testing.assert_array_equal(rows.cpu()[: len(used)], used)
        np.testing.assert_array_equal(narrow[:, : len(used)], x.toarray()[:, used])
        assert narrow.shape[1] == len(rows) and not narrow[:, len(used) :].any()


@pytest.mark.parametrize("shape", [(), (8,), (2, 3)])
def test_summing_repeats(place, shape):
    backend, device = place
    rows, values = torch.randint(9, (100,)) * 2, torch.randn(100, *shape)
    summed = backend.sum_repeats(Rows(rows.to(device), values.to(device), False), 20)
    expected = torch.zeros(20, *shape).index_add(0, rows, values)
    assert_sums(backend, summed, np.unique(rows), expected.numpy())


@pytest.mark.wide
@pytest.mark.parametrize("kind", RULES)
def test_updates_equal_the_rule_on_whole_tensors(place, kind):
    backend, device = place
    rule = kind(lr=0.1, weight_decay=0.01, eps=1e-3, beta=0.8, beta2=0.9)
    for seed in SEEDS[RULES.index(kind) :: 3]:
        x, parts, outputs = case(seed, device)
        upstream = torch.randn(x.shape[0], outputs)
        dense = torch.from_numpy(x.T @ upstream.numpy())
        before = [torch.rand(x.shape[1], outputs) for _ in range(1 + len(rule.state))]
        whole = [tensor.clone() for tensor in before]
        rule.apply(whole[:1], [dense], [[tensor] for tensor in whole[1:]])
        is_used = torch.from_numpy(np.isin(np.arange(x.shape[1]), x.indices))[:, None]
        expected = [torch.where(is_used, new, old) for new, old in zip(whole, before, strict=True)]

        terms = upstream[x.tocoo().row] * torch.from_numpy(x.data)[:, None]
        repeats = Rows(parts.columns.long(), terms.to(device), is_distinct=False)
        for gradient in Product(parts, upstream.to(device)), repeats:
            actual = [tensor.to(device, copy=True) for tensor in before]
            backend.update(rule, gradient, actual[0], actual[1:])
            assert_close(actual, expected, atol=1e-5, rtol=1e-4, check_device=False)

        actual = [tensor[:40].to(device, copy=True) for tensor in before]
        backend.update_dense(rule, actual[:1], [dense[:40].to(device)], [[t] for t in actual[1:]])
        assert_close(actual, [t[:40] for t in whole], atol=1e-5, rtol=1e-4, check_device=False)


def test_each_tensor_gets_the_back_end_that_takes_it(sim):
    table = torch.ones(3, 2)
    there = table.to("cuda:1")
    tensors = table, table.double(), table.T, there, there.double(), there.T, table.to("cuda:0")

    def names():
        return " ".join(backend_for(each).name for each in tensors)

    with using(triton_backend(), [there.device]):
        assert names() == "numba torch torch triton torch torch torch"
    assert names() == "numba torch torch torch torch torch torch"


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


@pytest.mark.parametrize("seed", SEEDS)
def test_dealing_gives_each_rank_its_columns(place, seed):
    (backend, device), ranks = place, seed % 4 + 1
    x, parts, _ = case(seed, device)
    lengths, columns, values = (each.cpu().numpy() for each in backend.deal(parts, ranks))
    shares = [scipy.sparse.csr_array(x.toarray()[:, rank::ranks]) for rank in range(ranks)]
    np.testing.assert_array_equal(lengths, [np.diff(share.indptr) for share in shares])
    np.testing.assert_array_equal(columns, np.concatenate([share.indices for share in shares]))
    np.testing.assert_array_equal(values, np.concatenate([share.data for share in shares]))


@pytest.mark.wide
@pytest.mark.parametrize("seed", range(8))
def test_splitting_rows_into_fields(place, seed):
    (backend, device), random = place, np.random.default_rng(seed)
    x = case(seed, device)[0]
    if seed % 2:  # A user's rows may have their columns in any order.
        for start, end in itertools.pairwise(x.indptr):
            order = start + random.permutation(end - start)
            x.indices[start:end], x.data[start:end] = x.indices[order], x.data[order]
    starts = np.sort(random.integers(x.shape[1] + 1, size=seed % 5))
    offsets, columns, values, width = backend.split_fields(parts_of(x, device), starts)
    split = scipy.sparse.csr_array(
        (values.cpu(), columns.cpu(), offsets.cpu()), (len(offsets) - 1, width)
    )
    is_in_field = (
        np.searchsorted(starts, range(width), "right") == np.arange(len(starts) + 1)[:, None]
    )
    np.testing.assert_array_equal(
        split.toarray(), (x.toarray()[:, None] * is_in_field).reshape(-1, width)
    )


@pytest.mark.parametrize("is_total", [False, True])
@pytest.mark.parametrize("shape", [(19, 4, 1), (3, 1, 5), (2, 3, 70)])
def test_pairs_equal_a_sum_over_each_pair(place, shape, is_total):
    backend, device = place
    vectors, other = torch.randn(shape, requires_grad=True), torch.randn(shape)
    pairs = itertools.combinations(vectors.unbind(1), 2)
    expected = 0.3 * sum((left * right for left, right in pairs), 0 * vectors[:, 0])
    expected = expected.sum(1, keepdim=True) if is_total else expected
    expected.backward(upstream := torch.randn_like(expected))
    there = vectors.detach().to(device)
    assert_close(backend.sum_pairs(there, 0.3, is_total).cpu(), expected)
    gradient = backend.add_pair_gradient(there, 0.3, upstream.to(device), other.to(device))
    assert_close(gradient.cpu(), vectors.grad + other)


def test_torchs_back_end_sums_a_column_of_every_row_in_short_pieces(monkeypatch):
    longest, embedding_bag = [], torch.nn.functional.embedding_bag

    def record(columns, table, offsets, **options):
        longest.append(int(offsets.diff().max()))
        return embedding_bag(columns, table, offsets, **options)

    monkeypatch.setattr(torch.nn.functional, "embedding_bag", record)
    x = scipy.sparse.hstack([matrix(5120, 6, 0.3), np.ones((5120, 1))], "csr", np.float32)
    upstream = torch.randn(5120, 3)
    gradient = TORCH.multiply_out_whole(Product(parts_of(x, "cpu"), upstream))
    np.testing.assert_allclose(gradient, x.T @ upstream.numpy(), atol=1e-3)
    assert max(longest) <= 256
