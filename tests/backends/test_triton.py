"""Training with the Triton kernels, their hard cases, and their compilation for real GPUs."""

import functools
import re
import subprocess
import sys
import traceback

import numpy as np
import pytest
import scipy.sparse
import torch
from torch import nn
from torch.testing import assert_close

from tests.backends.test_backends import parts_of
from tests.support.data import dataset, sgd, triton_backend, weights
from tests.support.ranks import on_ranks
from trainer import Callback, SparseLoader, Trainer, models, optim, simulate
from trainer.backends import Product, Rule, StoredRows, check, choice, rules
from trainer.errors import ConfigError, PlacementError, TrainingError
from trainer.optim.lazy import LazyOptimizer
from trainer.placement import tensors_in
from trainer.placement.layouts import Csr
from trainer.tasks import Classification

triton = pytest.importorskip("triton")

OPTIMIZERS = {
    "plain": sgd(weight_decay=0.01),
    "momentum": sgd(momentum=0.9),
    "adagrad": functools.partial(optim.Adagrad, initial_accumulator_value=0.01),
    "adam": functools.partial(optim.Adam, lr=0.01, eps=1e-4),
}
MODELS = {
    "linear": lambda: models.Linear(30, 1),
    "mlp": lambda: models.MLP(30, 2, [20]),
    "fm": lambda: models.FactorizationMachine(30, 1, factors=3, normalise=True),
    "fm of several classes": lambda: models.FactorizationMachine(30, 3, 5, normalise=False),
    "deepfm": lambda: models.DeepFM([10, 0, 5, 15], 1, 4, [8, 8], dropout=0),
    "deepfm of several classes": lambda: models.DeepFM([10, 20], 3, 18, [8], dropout=0),
}


@pytest.fixture(params=["simulated", pytest.param("real", marks=pytest.mark.gpus(1))])
def gpu(request):
    if request.param == "real":
        return torch.device("cuda:0")
    request.getfixturevalue("sim")
    return torch.device("cuda:1")


def train(model, optimizer, ids, backend="triton", resume=None, resident=None, **options):
    torch.manual_seed(0)
    model = MODELS[model]()
    options = {"max_steps": 4} | options
    trainer = Trainer(model, Classification(), optimizer, ids, backend=backend, **options)
    trainer.fit(SparseLoader(dataset(), 20, shuffle=True, resident=resident), resume=resume)
    return weights(model)


@pytest.mark.wide
@pytest.mark.parametrize("rule", OPTIMIZERS)
@pytest.mark.parametrize("model", MODELS)
def test_weights_agree_with_the_cpus(gpu, model, rule):
    actual, expected = (train(model, OPTIMIZERS[rule], ids) for ids in ([gpu.index], []))
    assert_close(actual, expected, atol=1e-5, rtol=0)


WRITTEN_OUT = [{"clip_norm": 0.05}, {"accumulate": 2}, {"accumulate": 2, "clip_norm": 0.05}]


@pytest.mark.wide
@pytest.mark.parametrize("options", [*WRITTEN_OUT, {"resident": False}], ids=str)
@pytest.mark.parametrize("model", ["linear", "fm"])
def test_other_paths_agree_with_the_cpus(gpu, model, options):
    runs = (train(model, OPTIMIZERS["adam"], ids, **options) for ids in ([gpu.index], []))
    assert_close(*runs, atol=1e-5, rtol=0)


@pytest.mark.wide
@pytest.mark.parametrize("model", MODELS)
def test_two_gpus_agree_with_the_cpu(two_gpus, model):
    runs = (train(model, OPTIMIZERS["momentum"], ids, max_steps=3) for ids in ([1, 0], []))
    assert_close(*runs, atol=1e-5, rtol=0)


def train_on_a_rank():
    with simulate(2):
        return train("linear", OPTIMIZERS["momentum"], [1, 0], strategy="ddp", clip_norm=0.05)


@pytest.mark.slow
def test_two_ranks_agree_with_the_cpu():
    expected = train("linear", OPTIMIZERS["momentum"], [], clip_norm=0.05)
    for actual in on_ranks(train_on_a_rank):
        assert_close(actual, expected, atol=1e-5, rtol=0)


class SignRule(Rule):
    def apply(self, weights, grads, state):
        for weight, grad in zip(weights, grads, strict=True):
            weight -= self.lr * (grad.sign() + weight)


class SignSGD(LazyOptimizer):
    def _rule(self, group, step):
        return SignRule(group["lr"], 0.0)


@pytest.mark.wide
@pytest.mark.parametrize("options", [{}, {"clip_norm": 0.05}], ids=str)
@pytest.mark.parametrize(
    "optimizer",
    [
        functools.partial(kind, lr=0.1)
        for kind in (SignSGD, torch.optim.SparseAdam, torch.optim.AdamW, torch.optim.SGD)
    ],
)
def test_optimizers_with_no_kernel_are_not_misled_by_padding(gpu, optimizer, options):
    runs = (train("linear", optimizer, ids, **options) for ids in ([gpu.index], []))
    assert_close(*runs, atol=1e-5, rtol=0)


def test_a_layers_gather_gives_each_row_once(gpu):
    layer, x = models.Linear(30, 1).to(gpu), next(iter(SparseLoader(dataset(), 20, gpu)))[0]
    with choice.using(triton_backend(), [gpu]):
        assert len(layer.table.gather(Csr.of(x))[1]) == len(x.col_indices().unique()) < 30


def test_embeddings_are_updated_by_the_kernels(gpu):
    def run(ids):
        torch.manual_seed(0)
        model = nn.EmbeddingBag(9, 2, sparse=True)
        batch = torch.randint(8, (30, 3)), torch.randint(2, (30,))
        options = {"backend": "triton", "max_steps": 2}
        Trainer(model, Classification(), OPTIMIZERS["adam"], ids, **options).fit([batch])
        return weights(model)

    assert_close(run([gpu.index]), run([]), atol=1e-5, rtol=0)


def test_a_resume_is_exact(gpu, tmp_path):
    run = functools.partial(train, "mlp", OPTIMIZERS["adam"], [gpu.index])
    run(folder=tmp_path, max_steps=2)
    assert_close(run(folder=tmp_path, resume="auto"), run(), atol=0, rtol=0)


class Counter(Callback):
    def __init__(self, simulation):
        self.simulation, self.seen = simulation, []

    def on_step(self, event):
        self.seen.append((self.simulation.launches, self.simulation.synchronizations))


def second_step(simulation, model, rule, ids, **options):
    """Its launches and waits."""
    counter = Counter(simulation)
    train(model, OPTIMIZERS[rule], ids, callbacks=[counter], max_steps=2, **options)
    return np.diff(counter.seen, axis=0)[0].tolist()


@pytest.mark.wide
@pytest.mark.parametrize("rule", ["adagrad", "adam"])
@pytest.mark.parametrize(
    ("model", "ids", "most"),
    [("linear", [1], 10), ("linear", [1, 0], 30), ("fm", [1], 20), ("deepfm", [1], 45)],
    ids=str,
)
def test_a_step_takes_few_launches(sim, monkeypatch, model, ids, most, rule):
    monkeypatch.setitem(MODELS, "deepfm", lambda: models.DeepFM([10, 5, 15], 1, 4, [8, 8]))
    launches, waits = second_step(sim, model, rule, ids)
    assert most / 2 < launches <= most and waits == 0


@pytest.mark.wide
@pytest.mark.parametrize(
    ("model", "ids", "options"),
    [("mlp", [1], {}), ("fm", [1], {}), ("mlp", [1, 0], {}), ("mlp", [1], {"resident": False})]
    + [("mlp", [1], options) for options in WRITTEN_OUT],
    ids=str,
)
def test_the_host_never_waits_in_a_step(sim, model, ids, options):
    assert second_step(sim, model, "adagrad", ids, **options)[1] == 0


def test_auto_means_torch(sim):
    assert second_step(sim, "linear", "plain", [1], backend="auto")[1] == 1


def test_no_other_gpu_is_touched():
    with simulate(2, allowed=[1]) as simulation:
        train("linear", optim.SGD, [1], max_steps=1)
    assert simulation.contexts == {"cuda:1"}


def test_the_simulation_refuses_a_launch_from_another_gpu(sim):
    from trainer.backends.gpu.update import update_dense

    x = torch.ones(4, device="cuda:1")
    with pytest.raises(PlacementError, match=r"(?s)update_dense runs on .* cuda:0.*sizes \[4\]"):
        update_dense[(1,)](x, (x, x, x, x), 0, (0.0,) * 7, x, 0, 1, 4)


# Hard cases


def assert_both_ways(x, width, device):
    backend, parts = triton_backend(), parts_of(x, device)
    table, upstream = torch.randn(x.shape[1], width), torch.randn(x.shape[0], width)
    product = backend.multiply(parts, table.to(device))
    gradient = backend.multiply_out_whole(Product(parts, upstream.to(device)))
    exact = x.astype(np.float64)
    np.testing.assert_allclose(product.cpu(), exact @ table.numpy(), atol=2e-3)
    np.testing.assert_allclose(gradient.cpu(), exact.T @ upstream.numpy(), atol=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize(("length", "width"), [(100_000, 1), (2_200, 17)])
@pytest.mark.parametrize("long", ["row", "column"])
def test_a_run_that_spans_more_chunks_than_are_read_at_once(gpu, long, length, width):
    x = np.zeros((3, length), np.float32)
    x[0, :5], x[1], x[2, 7] = 1, np.random.default_rng(0).normal(size=length), 2
    assert_both_ways(scipy.sparse.csr_array(x if long == "row" else x.T), width, gpu)


def test_more_empty_rows_than_entries(gpu):
    x = scipy.sparse.csr_array(([1, 2], ([40, 299], [0, 3])), (600, 4), np.float32)
    assert_both_ways(x, 3, gpu)


def test_a_bad_value_stays_in_its_own_row(gpu):
    x = scipy.sparse.csr_array(np.diag([1, np.inf, 1, 1, 1]).astype(np.float32))
    parts = parts_of(x, gpu)
    parts.columns[3] = 5
    product = triton_backend().multiply(parts, torch.ones(5, 2, device=gpu))
    np.testing.assert_array_equal(product.cpu()[:, 0], [1, np.inf, 1, np.nan, 1])


def test_a_table_past_two_billion_elements(gpu):
    """Of its 8 GiB, a simulated GPU touches only a few pages."""
    height, width = 2**26 + 8, 32
    table = torch.empty(height, width, device=gpu)
    used = [3, height - 1]
    table[used] = 1
    x = scipy.sparse.csr_array(([2, 3], used, [0, 1, 2]), (2, height), np.float32)
    backend, parts = triton_backend(), parts_of(x, gpu)
    backend.update(rules.PlainRule(1, 0), Product(parts, table.new_ones(2, width)), table, [])
    assert table[used].tolist() == [[-1] * width, [-2] * width]
    assert backend.multiply(parts, table).tolist() == [[-2] * width, [-6] * width]


def test_stored_rows_past_two_billion_entries(gpu):
    size = 2**31 + 2
    values = torch.empty(size, device=gpu)
    values[-2:] = 1
    stored = StoredRows(np.array([0, size - 2, size]), values.view(torch.int32), values, 5)
    assert triton_backend().gather_rows(stored, np.array([1])).values.tolist() == [1, 1]


# The check before a run


@pytest.fixture
def unchecked():
    from trainer.backends.gpu import backend

    backend._check_once.cache_clear()


@pytest.mark.wide
@pytest.mark.parametrize(
    ("method", "model", "where"),
    [
        ("multiply", "mlp", "the product at width 20"),
        ("update", "linear", "the adagrad update at width 1"),
        ("update_dense", "linear", "the dense adagrad update"),
        ("logistic_loss", "linear", "the loss"),
        ("pool_pairs", "fm", "the pairs of 3 factors"),
        ("split_fields", "deepfm", "the fields"),
        ("add_pair_gradient", "deepfm", "the pairs"),
    ],
)
def test_kernels_that_differ_stop_the_run(sim, unchecked, monkeypatch, method, model, where):
    kind = type(triton_backend())
    right = getattr(kind, method)

    def wrong(self, *arguments, **options):
        result = right(self, *arguments, **options)
        for tensor in tensors_in(arguments[1:] if result is None else result):
            if tensor.is_floating_point():
                tensor.mul_(1.01)
        return result

    monkeypatch.setattr(kind, method, wrong)
    with pytest.raises(TrainingError, match=rf"cuda:1, in {where}.* trainer.backend=torch"):
        train(model, optim.SGD, [1])


def test_the_check_leaves_the_generators_alone(sim, unchecked):
    before = torch.get_rng_state(), torch.cuda.get_rng_state(1)
    gpu = torch.device("cuda:1")
    choice.backend_named("triton", [gpu]).require_agreement(check.products, gpu, 2)
    assert_close((torch.get_rng_state(), torch.cuda.get_rng_state(1)), before)


def test_without_triton_only_a_gpu_run_is_refused(sim, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    for name in [name for name in sys.modules if name.startswith("trainer.backends.gpu")]:
        monkeypatch.delitem(sys.modules, name)
    train("linear", optim.SGD, [])
    with pytest.raises(ConfigError, match=r"triton.* is not installed.*trainer.backend=torch"):
        train("linear", optim.SGD, [1])


# Compilation


class Target:
    """All that Triton asks of a driver in order to compile."""

    def __init__(self, capability):
        self.capability = capability

    def get_current_device(self):
        return f"sm_{self.capability}"

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return triton.backends.compiler.GPUTarget("cuda", self.capability, 32)


def record_launches(work):
    """The kernels with the very arguments that they get, and whether each is part of a check."""
    launches, kind = [], triton.runtime.JITFunction
    with simulate(1), pytest.MonkeyPatch.context() as patch:
        interpret = kind.run

        def record(kernel, *arguments, **options):
            files = [frame.f_code.co_filename for frame, _ in traceback.walk_stack(None)]
            launches.append(
                (kernel, arguments, options | {"warmup": True}, check.__file__ in files)
            )
            interpret(kernel, *arguments, **options)

        patch.setattr(kind, "run", record)
        work()
    return launches


def compiled_for(capability, launches, monkeypatch, folder):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(folder))
    monkeypatch.setattr(triton.runtime.driver, "_active", Target(capability))
    return [kernel.run(*arguments, **options) for kernel, arguments, options, _ in launches]


def train_each_model():
    for model in "linear", "fm", "deepfm":
        train(model, OPTIMIZERS["adam"], [0], max_steps=6, cuda_graph=True)


@pytest.mark.slow
@pytest.mark.parametrize("capability", [75, 80, 90, 100])
def test_every_kernel_compiles_and_was_checked_as_it_is_run(
    capability, unchecked, monkeypatch, tmp_path
):
    from trainer.backends.gpu import fields, gather, losses, products, sums, update

    launches = record_launches(train_each_model)
    binaries = compiled_for(capability, launches, monkeypatch, tmp_path)
    for assembly in (each.asm for each in set(binaries)):
        assert assembly["cubin"] and f".target sm_{capability}" in assembly["ptx"]
        assert "atom." not in assembly["ptx"]
    checked = {each for each, (*_, is_check) in zip(binaries, launches, strict=True) if is_check}
    assert not [each.name for each in set(binaries) - checked]

    modules = fields, gather, losses, products, sums, update
    defined = [each for module in modules for each in vars(module).values()]
    kernels = {each.fn for each in defined if getattr(each, "do_not_specialize", None)}
    assert {kernel.fn for kernel, *_ in launches} == kernels


def use_every_tile():
    backend, gpu = triton_backend(), torch.device("cuda:0")
    parts = parts_of(scipy.sparse.csr_array(np.ones((1, 1), np.float32)), gpu)
    for width in 1, 5, 16, 33, 64, 128:
        table = torch.ones(1, width, device=gpu)
        gradient = Product(parts, backend.multiply(parts, table))
        backend.multiply_out_whole(gradient)
        backend.update(rules.PlainRule(1, 0), gradient, table, [])
        pooled = backend.pool_pairs(parts, table, 1, True)
        backend.pooled_gradient(parts, table, pooled, pooled.pairs)
        backend.add_pair_gradient(table[None], 1, backend.sum_pairs(table[None], 1, False), table)
    backend.update_dense(rules.PlainRule(1, 0), [table], [table], [])


@pytest.mark.slow
def test_no_width_spills_registers(monkeypatch, tmp_path):
    spills = []
    for binary in set(compiled_for(90, record_launches(use_every_tile), monkeypatch, tmp_path)):
        (file := tmp_path / "kernel.cubin").write_bytes(binary.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        if stack := int(re.search(r"STACK:(\d+)", usage)[1]):
            spills.append((binary.name, stack, binary.src.constants))
    assert not spills
