import copy
import dataclasses
import threading
from collections import UserDict

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tests.support.data import csr, dataset, matrix
from tests.support.user_code import Net
from trainer import (
    DataParallel,
    PlacementError,
    Shards,
    SparseLinear,
    SparseLoader,
    parallelize,
    simulate,
)
from trainer.errors import DataError

G0, G1 = torch.device("cuda:0"), torch.device("cuda:1")


class Probe(nn.Linear):
    def __init__(self, body):
        super().__init__(2, 2)
        self.body = body

    def forward(self, *args, **kwargs):
        return self.body(self, *args, **kwargs)


def gradients(model):
    return {
        name: p.grad if p.grad is None else p.grad.to_dense().cpu()
        for name, p in model.named_parameters()
    }


def assert_like_one_device(model, *inputs, sharded=None):
    twin = copy.deepcopy(model)
    expected, actual = model(*inputs), parallelize(twin, [1, 0])(*(sharded or inputs))
    expected.sin().sum().backward(), actual.sin().sum().backward()
    assert actual.device == G1
    assert_close((actual.cpu(), gradients(twin)), (expected, gradients(model)))
    return twin


@pytest.mark.parametrize("where", ["cpu", "cuda:0", "meta"])
@pytest.mark.parametrize("name", ["0.weight", "1.running_mean"])
def test_a_misplaced_tensor_is_refused_at_construction(two_gpus, where, name):
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)).to(G1)
    model.load_state_dict({name: model.state_dict()[name].to(where)}, strict=False, assign=True)
    wording = "module must have its parameters and buffers on device cuda:1 (device_ids[0])"
    with pytest.raises(PlacementError) as caught:
        DataParallel(model, device_ids=[1, 0])
    assert f"{wording} but found {name!r} on device: {where}" in str(caught.value)


def test_it_never_moves_and_parallelize_does(two_gpus):
    model = nn.Linear(2, 2)
    with pytest.raises(PlacementError):
        DataParallel(model, [1])
    wrapped = parallelize(model, [1, 0])
    assert isinstance(wrapped, nn.DataParallel) and isinstance(wrapped, DataParallel)
    assert (wrapped.device_ids, wrapped.module, model.weight.device) == ([1, 0], model, G1)
    assert parallelize(model).device_ids == list(range(torch.cuda.device_count()))
    with pytest.raises(PlacementError, match="'weight' is on meta"):
        parallelize(nn.Linear(2, 2, device="meta"), [1, 0])


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_without_gpus_only_an_empty_list_means_the_cpu():
    for ids in (None, [0]):
        with pytest.raises(PlacementError, match="no GPU"):
            DataParallel(nn.Linear(2, 2), ids)
    assert parallelize(nn.Linear(2, 2), [])(torch.ones(3, 2)).shape == (3, 2)


def test_replicas_run_at_once_with_the_callers_modes(two_gpus):
    together, seen = threading.Barrier(2, timeout=30), set()

    def body(self, x):
        together.wait()
        devices = x.device, next(self.parameters()).device, torch.zeros(1).cuda().device
        seen.add((*devices, len(x), nn.Linear.forward(self, x).dtype, torch.is_grad_enabled()))
        return x

    with torch.no_grad(), torch.autocast("cuda", torch.bfloat16):
        parallelize(Probe(body), [1, 0])(torch.ones(13, 2))
    assert seen == {(*[G1] * 3, 7, torch.bfloat16, False), (*[G0] * 3, 6, torch.bfloat16, False)}


@pytest.mark.parametrize(
    "layout", [torch.strided, torch.sparse_csr, torch.sparse_coo, torch.sparse_csc]
)
@pytest.mark.parametrize("where", ["cpu", "cuda:0"])
def test_inputs_of_any_layout_from_any_device(two_gpus, layout, where):
    x = csr(matrix(13)).to_dense()
    x = x if layout == torch.strided else x.to_sparse(layout=layout)
    assert_like_one_device(Net(30, 2), x, sharded=[x.to(where)])


@pytest.mark.parametrize("rows", [13, 1])
def test_shards_from_the_loader(two_gpus, rows):
    data = dataset(rows)
    shards, _ = next(iter(SparseLoader(data, 13, [1, 0])))
    twin = assert_like_one_device(Net(30, 2), csr(data.to_scipy()), sharded=[shards])
    assert twin.first.weight.grad.is_sparse


def test_dense_tensors_follow_uneven_shards(two_gpus):
    shards = Shards([torch.zeros(0, 2, device=G1), torch.ones(3, 2, device=G0)])
    out = parallelize(Probe(lambda self, x, y: x * y), [1, 0])(shards, y=torch.arange(3)[:, None])
    assert out[:, 0].tolist() == [0, 1, 2]


def test_mappings_and_dataclasses_are_split_and_joined(two_gpus):
    @dataclasses.dataclass(frozen=True)
    class Batch:
        x: torch.Tensor
        name: str

    rows = torch.arange(13)
    batch = UserDict(a=rows, b=Batch(rows, "kept"), scale=torch.tensor(2), c=csr(matrix(13)))
    out = parallelize(Probe(lambda self, batch: batch), [1, 0])(batch)
    assert out["a"].tolist() == out["b"].x.tolist() == rows.tolist()
    assert (out["b"].name, out["scale"].tolist()) == ("kept", [2, 2])
    assert_close(out["c"].cpu(), batch["c"])


def test_what_cannot_be_split_or_joined_is_refused(sim):
    with pytest.raises(DataError, match=r"\[4, 2\] rows"):
        parallelize(Probe(lambda *_: None), [1, 0])(torch.ones(4), torch.ones(2, 9))
    with pytest.raises(DataError, match="outputs differ"):
        parallelize(Probe(lambda self, x: len(x)), [1, 0])(torch.ones(3))
    with pytest.raises(DataError, match="same devices as the model"):
        parallelize(Probe(lambda self, x: x), [1])(Shards([torch.ones(1), torch.ones(1)]))


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc])
def test_sparse_buffers_replicate(two_gpus, layout):
    model = Probe(lambda self, x: nn.Linear.forward(self, x) @ self.mixer.to_dense())
    model.register_buffer("mixer", torch.tensor([[0.0, 2], [3, 0]]).to_sparse(layout=layout))
    x = torch.randn(5, 2)
    assert_close(model(x), parallelize(model, [1, 0])(x).cpu())


def test_unused_and_frozen_parameters_get_no_gradient(two_gpus):
    model = Probe(lambda self, x: x @ self.weight + self.frozen)
    model.frozen = nn.Parameter(torch.ones(2), requires_grad=False)
    assert assert_like_one_device(model, torch.randn(5, 2)).bias.grad is None


def test_a_parametrized_table(two_gpus):
    layer = nn.utils.parametrize.register_parametrization(
        SparseLinear(30, 8), "weight", nn.Softplus()
    )
    assert_like_one_device(layer, csr(matrix(13)))


def test_a_scripted_module(two_gpus):
    model = parallelize(nn.Sequential(torch.jit.script(nn.Identity()), nn.Linear(2, 2)), [1, 0])
    x = torch.randn(5, 2)
    assert_close(model(x), model.module[1](x.to(G1)))


class Penalised(nn.Module):
    def __init__(self, tied):
        super().__init__()
        self.table = SparseLinear(30, 8)
        self.out = nn.Linear(8, 30)
        if tied:
            self.out.weight = self.table.weight

    def forward(self, x):
        return self.out(self.table(x)) + self.table.weight.square().mean()


@pytest.mark.parametrize("tied", [False, True])
def test_a_replica_that_reads_the_whole_table_gets_it(two_gpus, tied):
    assert_like_one_device(Penalised(tied), csr(matrix(13)))


@pytest.mark.parametrize(
    ("make", "inputs"),
    [
        (lambda: SparseLinear(20_000, 8), csr(matrix(13, 20_000, 0.001))),
        (lambda: nn.Embedding(20_000, 8, sparse=True), torch.arange(39).view(13, 3) % 7),
        (lambda: nn.EmbeddingBag(20_000, 8, sparse=True), torch.arange(39).view(13, 3) % 7),
    ],
)
def test_only_the_rows_in_use_travel(make, inputs):
    with simulate(2) as sim:
        twin = assert_like_one_device(make(), inputs)
        assert twin.weight.grad.is_sparse and 0 < sim.bytes_between_gpus < twin.weight.nbytes / 30


def test_a_replicas_error_comes_back_whole(two_gpus):
    def body(self, x):
        return x / (1 // x.device.index)

    with pytest.raises(ZeroDivisionError) as caught:
        parallelize(Probe(body), [1, 0])(torch.ones(4, 2))
    assert caught.value.__notes__ == ["Raised in the replica on cuda:0."]
